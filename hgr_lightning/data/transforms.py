"""Training augmentation."""

import random
from collections.abc import Sequence
from typing import Any

import albumentations
import numpy as np

from hgr_lightning.imaging.geometry import Letterbox, Size, compute_fitted_size, resize_image
from hgr_lightning.imaging.labels import IGNORE, LabelSet
from hgr_lightning.imaging.masks import resize_mask


class LabelAwareHorizontalFlip(albumentations.HorizontalFlip):
    """A horizontal flip that also exchanges left and right classes."""

    def __init__(self, labels: LabelSet, p: float = 0.5) -> None:
        super().__init__(p=p)
        self.labels = labels

    def apply_to_mask(self, mask: np.ndarray, *args: Any, **params: Any) -> np.ndarray:
        return self.labels.flip_lookup_table[mask[:, ::-1]]


class Augmentation:
    """Randomly scales, crops, flips and color-jitters an image, and transforms one or two masks to match."""

    def __init__(self, labels: LabelSet, size: Size, zoom: tuple[float, float], color: float) -> None:
        self.size, self.zoom = size, zoom
        crop = albumentations.RandomCrop(*size, pad_if_needed=True, pad_position="random", fill=0, fill_mask=IGNORE)
        # Applied before the crop, so that the padding stays black as in prediction.
        recolor = [
            albumentations.ColorJitter(0.5 * color, 0.5 * color, 0.5 * color, 0.2 * color, p=0.8),
            albumentations.ToGray(p=0.2 * color),
        ]
        self.pipeline = albumentations.Compose(
            [*(recolor if color else []), crop, LabelAwareHorizontalFlip(labels)], additional_targets={"mask1": "mask"}
        )

    def __call__(
        self, image: np.ndarray, masks: Sequence[np.ndarray], rng: np.random.Generator
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        scaled = compute_fitted_size(image.shape, self.size, rng.uniform(*self.zoom))
        # Without this, albumentations repeats its random numbers in every DataLoader worker and every epoch.
        self.pipeline.set_random_state(rng, random.Random(int(rng.integers(1 << 62))))
        keys = ("mask", "mask1")[: len(masks)]
        resized = {key: resize_mask(mask, scaled) for key, mask in zip(keys, masks, strict=True)}
        result = self.pipeline(image=resize_image(image, scaled), **resized)
        return result["image"], [result[key] for key in keys]

    def apply_letterbox(self, image: np.ndarray, masks: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        box = Letterbox((image.shape[0], image.shape[1]), self.size)
        return box.transform_image(image), [box.transform_mask(mask) for mask in masks]
