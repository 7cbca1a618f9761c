"""A network's forward pass as CUDA graphs, one for each input shape that recurs."""

import threading
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hgr_lightning.utils.cuda_capture import capture_graph

# A capture costs about five eager calls, so a shape that is used only a few times stays eager.
MIN_CALLS_FOR_CAPTURE = 4


class _CapturedForward(NamedTuple):
    inputs: list[Tensor]
    graph: torch.cuda.CUDAGraph
    output: Tensor


class CudaGraphForward:
    """Calls an eval-mode `network` on CUDA tensors. Calls are serialized, because the graphs share their memory."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._captured: dict[tuple, _CapturedForward] = {}
        self._call_counts: Counter[tuple] = Counter()
        self._lock, self._last_replay = threading.Lock(), torch.cuda.Event()
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return type(self), (self.network,)

    def __call__(self, *inputs: Tensor) -> Tensor:
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with self._lock, torch.cuda.device(inputs[0].device):
            self._call_counts[key] += 1
            if self._call_counts[key] < MIN_CALLS_FOR_CAPTURE:
                return self.network(*inputs)
            # The previous caller may have used another stream.
            self._last_replay.wait()
            if key not in self._captured:
                static_inputs = [tensor.clone() for tensor in inputs]
                graph, output = capture_graph(lambda: self.network(*static_inputs), memory_pool=self._memory_pool)
                self._captured[key] = _CapturedForward(static_inputs, graph, output)
            captured = self._captured[key]
            for static, tensor in zip(captured.inputs, inputs, strict=True):
                static.copy_(tensor)
            captured.graph.replay()
            output = captured.output.clone()
            self._last_replay.record()
            return output
