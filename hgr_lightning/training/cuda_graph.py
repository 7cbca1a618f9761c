"""The forward and backward pass of a micro-batch as one CUDA graph, which removes the kernel launch overhead."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from hgr_lightning.utils.cuda_capture import capture_graph

Losses = dict[str, Tensor]


class CudaGraphDDPStrategy(DDPStrategy):
    """Data parallelism without the DistributedDataParallel wrapper, whose autograd hooks a replay does not run.

    `CudaGraphRunner` averages the gradients instead.
    """

    def _broadcast_state(self) -> None:
        assert self.model is not None
        for tensor in self.model.state_dict().values():
            contiguous = tensor.contiguous()
            distributed.broadcast(contiguous, 0)
            tensor.copy_(contiguous)

    def configure_ddp(self) -> None:
        self._broadcast_state()

    def on_validation_start(self) -> None:
        # Validate with the BatchNorm statistics of rank 0, which are the ones that are saved.
        self._broadcast_state()


class CudaGraphRunner:
    """Captures `compute_losses` and the backward pass of its "loss" entry, and replays them for each micro-batch."""

    def __init__(
        self,
        compute_losses: Callable[[Sequence[Tensor]], Losses],
        network: nn.Module,
        batch: Sequence[Tensor],
        *,
        accumulation_steps: int,
        world_size: int,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.accumulation_steps, self.world_size, self.scaler = accumulation_steps, world_size, scaler
        self.static_batch = [tensor.clone() for tensor in batch]
        self.flat_gradient: Tensor | None = None
        saved_buffers = [buffer.clone() for buffer in network.buffers()]
        with torch.random.fork_rng([batch[0].device]):
            self.graph, self.static_losses = capture_graph(
                partial(self._run_forward_backward, compute_losses),
                before_capture=partial(self._allocate_gradients, network),
            )
        self.gradients = [(weight, weight.grad) for weight in network.parameters() if weight.grad is not None]
        # Restore the BatchNorm buffers that the warm-up updated, so that resumed and uninterrupted runs match.
        for buffer, saved in zip(network.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved)

    def _allocate_gradients(self, network: nn.Module) -> None:
        """Allocate one flat gradient if the graph must accumulate. Captured without any, it overwrites them."""
        weights = [weight for weight in network.parameters() if weight.grad is not None]
        network.zero_grad()
        if self.accumulation_steps * self.world_size > 1:
            # Offsets are multiples of 4 elements, because the fused optimizers vectorize only aligned tensors.
            sizes = [-(-weight.numel() // 4) * 4 for weight in weights]
            self.flat_gradient = weights[0].new_zeros(sum(sizes))
            for weight, segment in zip(weights, self.flat_gradient.split(sizes), strict=True):
                weight.grad = segment.as_strided(weight.shape, weight.stride())

    def _run_forward_backward(self, compute_losses: Callable[[Sequence[Tensor]], Losses]) -> Losses:
        # With the autocast cache, every replay would use the low-precision weights of the first step.
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            losses = compute_losses(self.static_batch)
        with torch.autocast("cuda", enabled=False):
            loss = losses["loss"] / (self.accumulation_steps * self.world_size)
            # The scaler updates its scale tensor in place, so each replay reads the current value.
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        return {name: value.detach() for name, value in losses.items()}

    def __call__(self, batch: Sequence[Tensor], micro_batch_index: int) -> Losses:
        if self.flat_gradient is not None and micro_batch_index == 0:
            self.flat_gradient.zero_()
        for static, tensor in zip(self.static_batch, batch, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        if self.world_size > 1 and micro_batch_index == self.accumulation_steps - 1:
            assert self.flat_gradient is not None
            distributed.all_reduce(self.flat_gradient)
        return {name: value.clone() for name, value in self.static_losses.items()}

    def attach_gradients(self) -> None:
        """Assign the graph's static gradient tensors, which `zero_grad` removes at every step."""
        for weight, gradient in self.gradients:
            weight.grad = gradient
