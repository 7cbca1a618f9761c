"""The letterbox transform to a network's input size, and its inverse."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.imaging.masks import resize_mask

Size = tuple[int, int]
# Logits are resized to an image's size in chunks of this many elements, which bounds the memory.
MAX_CHUNK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 26}


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    method = cv2.INTER_AREA if size[0] < image.shape[0] else cv2.INTER_LINEAR
    return cv2.resize(image, size[::-1], interpolation=method)


def compute_fitted_size(image_size: tuple[int, ...], canvas_size: Size, zoom: float = 1.0) -> Size:
    scale = zoom * min(canvas_size[0] / image_size[0], canvas_size[1] / image_size[1])
    return max(1, round(image_size[0] * scale)), max(1, round(image_size[1] * scale))


def _resample_rows(rows: Tensor, length: int, *, align_corners: bool) -> Tensor:
    """Interpolate linearly along the first axis, as torch's and OpenCV's bilinear resizing do."""
    return functional.interpolate(rows.T[None], length, mode="linear", align_corners=align_corners)[0].T


def build_upsampling_matrix(source: int, target: int, device: torch.device) -> Tensor:
    """Return the target × source matrix of corner-aligned linear upsampling along one axis."""
    return _resample_rows(torch.eye(source, device=device), target, align_corners=True)


@lru_cache(maxsize=32)
def _build_inverse_matrix(
    logit_length: int, canvas_length: int, start: int, stop: int, image_length: int, device: torch.device
) -> Tensor:
    """Return the image_length × logit_length matrix that upsamples to the canvas, crops it and resizes the crop."""
    to_canvas = build_upsampling_matrix(logit_length, canvas_length, device)
    return _resample_rows(to_canvas[start:stop], image_length, align_corners=False)


def _find_nonzero_columns(matrix: Tensor) -> slice:
    columns = matrix.any(0).nonzero()
    return slice(int(columns[0]), int(columns[-1]) + 1)


@dataclass(frozen=True)
class Letterbox:
    """The transform that scales an image to fit a canvas and centers it. Sizes are (height, width)."""

    image_size: Size
    canvas_size: Size

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = compute_fitted_size(self.image_size, self.canvas_size)
        top, left = (self.canvas_size[0] - height) // 2, (self.canvas_size[1] - width) // 2
        return slice(top, top + height), slice(left, left + width)

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        canvas = np.zeros((*self.canvas_size, 3), np.uint8)
        canvas[self.window] = resize_image(image, compute_fitted_size(self.image_size, self.canvas_size))
        return canvas

    def transform_mask(self, mask: np.ndarray) -> np.ndarray:
        canvas = np.full(self.canvas_size, IGNORE, np.uint8)
        canvas[self.window] = resize_mask(mask, compute_fitted_size(self.image_size, self.canvas_size))
        return canvas

    def _get_inverse_matrix(self, logits: Tensor, axis: int) -> Tensor:
        window = self.window[axis]
        lengths = logits.shape[1 + axis], self.canvas_size[axis], window.start, window.stop, self.image_size[axis]
        return _build_inverse_matrix(*lengths, logits.device)

    def iter_logit_chunks(self, logits: Tensor) -> Iterator[Tensor]:
        """Resize logits over the canvas to the image, and yield them as classes × rows × width chunks.

        This equals upsampling to the canvas, cropping the window and resizing it to the image's size.
        """
        with torch.autocast(logits.device.type, enabled=False):
            resized_columns = logits.float() @ self._get_inverse_matrix(logits, 1).T
            max_elements = MAX_CHUNK_ELEMENTS.get(logits.device.type, MAX_CHUNK_ELEMENTS["cpu"])
            rows = max(1, max_elements // (len(logits) * self.image_size[1]))
            row_chunks = self._get_inverse_matrix(logits, 0).split(rows)
            for chunk in row_chunks:
                # Each of several chunks depends on only a few logit rows. Finding them synchronizes with a GPU.
                columns = _find_nonzero_columns(chunk) if len(row_chunks) > 1 else slice(None)
                yield chunk[:, columns] @ resized_columns[:, columns]

    def restore_mask(self, logits: Tensor) -> Tensor:
        """Return the uint8 argmax of the logits at the image's size."""
        # Preallocated, because concatenating the chunks would fragment the heap, which can then grow by gigabytes.
        mask, top = torch.empty(self.image_size, dtype=torch.uint8, device=logits.device), 0
        for chunk in self.iter_logit_chunks(logits):
            # On a CPU, `max` finds the indices six times faster than `argmax`.
            mask[top : top + chunk.shape[1]] = chunk.max(0).indices
            top += chunk.shape[1]
        return mask
