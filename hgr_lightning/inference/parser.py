"""The Python API of a trained S-Net."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from hgr_lightning.errors import raise_if_errors
from hgr_lightning.imaging.images import ImageSource, find_images, read_image
from hgr_lightning.imaging.overlays import render_overlay
from hgr_lightning.inference.predictor import Prediction, Predictor
from hgr_lightning.utils.threads import map_in_threads


class Parser(Predictor):
    """Predicts a class id for each pixel of an image. Create one with `Parser.from_pretrained`.

    An image must be a path, a PIL image, or a uint8 height × width × RGB array.

    Args:
        model: The S-Net. Its network is folded and moved to the device.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "bf16", "float16" or "float32".
        batch_size: The number of images in one forward pass.
        flip: Whether to average the logits with those of the horizontally flipped image.
        scales: The input scales to average the logits over.
        cuda_graph: Whether to capture the forward pass of each recurring batch shape on a GPU.

    Attributes:
        labels: The label set. `labels.names` has the class names in id order.
    """

    kind = "snet"

    def _predict_images(self, images: Sequence[ImageSource]) -> Iterator[Prediction]:
        inputs = map_in_threads(lambda image: self.preprocess(read_image(image)), images, 2 * self.batch_size)
        return (result for _, result in self.predict_batches(enumerate(inputs)))

    @overload
    def __call__(self, images: ImageSource) -> np.ndarray: ...

    @overload
    def __call__(self, images: list[ImageSource] | tuple[ImageSource, ...]) -> list[np.ndarray]: ...

    def __call__(
        self, images: ImageSource | Sequence[ImageSource]
    ) -> np.ndarray | list[np.ndarray] | dict[str, np.ndarray]:
        """Return a uint8 height × width mask of class ids; a list for a list; or a dict by id for a directory."""
        if isinstance(images, list | tuple):
            return [result.compute_mask() for result in self._predict_images(images)]
        if isinstance(images, str | Path) and Path(images).is_dir():
            errors: list[str] = []
            found = find_images(Path(images), errors)
            raise_if_errors(f"Cannot parse {images}:", errors)
            return dict(zip(found, self(list[ImageSource](found.values())), strict=True))
        return next(self._predict_images([images])).compute_mask()  # type: ignore[list-item]

    def probabilities(self, image: ImageSource) -> np.ndarray:
        """Return the class probabilities as a float32 classes × height × width array."""
        return next(self._predict_images([image])).compute_probabilities()

    def overlay(self, image: ImageSource) -> np.ndarray:
        """Return the upright RGB image with each class tinted in its color."""
        pixels = read_image(image)
        return render_overlay(pixels, self(pixels), self.labels)
