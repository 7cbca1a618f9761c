"""The preprocessing and forward pass that every command and phase uses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.geometry import Letterbox
from hgr_lightning.imaging.masks import resize_mask
from hgr_lightning.inference.cuda_graph import CudaGraphForward
from hgr_lightning.models.folding import fold_batch_norm
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.serialization import ModelBundle, load_model
from hgr_lightning.utils.hardware import DTYPES, choose_device, choose_precision, enable_autocast


class PreprocessedInput(NamedTuple):
    """One image's letterbox, and its network inputs: the image and, for an R-Net, the input mask."""

    box: Letterbox
    canvases: tuple[np.ndarray, ...]


class Prediction(NamedTuple):
    box: Letterbox
    logits: Tensor

    def compute_mask(self) -> np.ndarray:
        return self.start_mask_transfer()()

    def start_mask_transfer(self) -> Callable[[], np.ndarray]:
        """Queue the mask's computation and its copy to the host. The returned function waits for both."""
        mask = self.box.restore_mask(self.logits)
        if not mask.is_cuda:
            return mask.cpu().numpy
        host_mask, copied = mask.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(mask.device))

        def wait_for_mask() -> np.ndarray:
            copied.synchronize()
            # The caller may keep any number of masks, so they must not stay in pinned memory.
            return host_mask.numpy().copy()

        return wait_for_mask

    def compute_probabilities(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return classes × height × width probabilities, written to `out` if it is given."""
        out = np.empty((len(self.logits), *self.box.image_size), np.float32) if out is None else out
        top = 0
        for chunk in self.box.iter_logit_chunks(self.logits):
            out[:, top : top + chunk.shape[1]] = chunk.softmax(0).cpu().numpy()
            top += chunk.shape[1]
        return out


class Predictor:
    """Computes logits in batches. It modifies `model`, whose network is folded and moved to the device."""

    kind: ClassVar[str]

    def __init__(
        self,
        model: ModelBundle,
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        batch_size: int = 8,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        cuda_graph: bool = False,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        if not scales or min(scales) <= 0:
            raise UserError(f"scales must be a non-empty sequence of positive numbers, got {scales}.")
        self.labels, self.size, self.network = model.labels, model.size, model.network.eval()
        self.batch_size, self.flip, self.scales = batch_size, flip, tuple(scales)
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        fold_batch_norm(self.network)
        self.network.requires_grad_(False).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.precision != "float32":
            # Converted once, because autocast would convert the weights again for every batch.
            for module in self.network.modules():
                if isinstance(module, nn.Conv2d | nn.Linear):
                    module.to(DTYPES[self.precision])
        use_cuda_graph = cuda_graph and self.device.type == "cuda"
        self._forward = CudaGraphForward(self.network) if use_cuda_graph else self.network
        self._flip_lookup_table = torch.from_numpy(self.labels.flip_lookup_table).to(self.device)

    @classmethod
    def from_pretrained(cls, source: str | Path, **options: object) -> Self:
        """Load a model directory, a Hub id or an SCHP .pth file. `options` are the constructor's keyword arguments."""
        return cls(load_model(source, cls.kind), **options)  # type: ignore[arg-type]

    def preprocess(self, image: np.ndarray, mask: np.ndarray | None = None) -> PreprocessedInput:
        box = Letterbox((image.shape[0], image.shape[1]), self.size)
        return PreprocessedInput(
            box, (box.transform_image(image), *(() if mask is None else (box.transform_mask(mask),)))
        )

    def _copy_to_device(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """Stack uint8 arrays on the device. From pinned memory, the copy does not wait for earlier batches."""
        is_cuda = self.device.type == "cuda"
        stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=torch.uint8, pin_memory=is_cuda)
        np.stack(arrays, out=stacked.numpy())
        return stacked.to(self.device, non_blocking=is_cuda)

    def _resize_batch(self, batch: Sequence[PreprocessedInput], scale: float) -> list[Tensor]:
        images, *masks = zip(*(preprocessed.canvases for preprocessed in batch), strict=True)
        pixels = self._copy_to_device(images)
        size = max(32, round(self.size[0] * scale)), max(32, round(self.size[1] * scale))
        if size != self.size:
            planes = pixels.permute(0, 3, 1, 2).float()
            pixels = functional.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
        return [pixels, *(self._copy_to_device([resize_mask(mask, size) for mask in stack]) for stack in masks)]

    @torch.inference_mode()
    def compute_logits(self, batch: Sequence[PreprocessedInput]) -> Tensor:
        """Return the logits over the canvas, averaged over the scales and, with `flip`, the flipped image."""
        views = []
        with enable_autocast(self.precision, self.device):
            for scale in self.scales:
                images, *masks = self._resize_batch(batch, scale)
                views.append(self._forward(images, *masks).float())
                if self.flip:
                    mirrored = self._forward(images.flip(2), *(self._flip_lookup_table[m.flip(2).int()] for m in masks))
                    views.append(mirrored.flip(3)[:, self._flip_lookup_table[: len(self.labels)].int()].float())
        finest = max(view.shape[-2:] for view in views)
        return torch.stack([upsample(view, finest) for view in views]).mean(0).contiguous()

    def predict_batches[Item](
        self, inputs: Iterable[tuple[Item, PreprocessedInput]]
    ) -> Iterator[tuple[Item, Prediction]]:
        """Predict in batches, and yield each item with its prediction, in order."""
        for batch in batched(inputs, self.batch_size):
            logits = self.compute_logits([preprocessed for _, preprocessed in batch])
            for (item, preprocessed), image_logits in zip(batch, logits, strict=True):
                yield item, Prediction(preprocessed.box, image_logits)
