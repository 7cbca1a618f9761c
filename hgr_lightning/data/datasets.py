"""Datasets whose examples are pure functions of a global index, so that any step can be reproduced exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from hgr_lightning.data.catalog import MaskReader, Sample
from hgr_lightning.data.mask_corruption import corrupt_mask
from hgr_lightning.data.splits import hash_to_integer
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.data.transforms import Augmentation
from hgr_lightning.imaging.geometry import Letterbox, Size
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.imaging.masks import read_index_mask, resize_mask

# Separate RNG streams for the sample order, each example and each fixed view.
_ORDER, _EXAMPLE, _VIEW = range(3)


@lru_cache(maxsize=8)
def _get_permutation(seed: int, pool: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, pool, epoch]).permutation(length)


class TrainDataset(Dataset):
    """Maps a global example index to (image, target) or, for an R-Net, (image, input mask, target)."""

    def __init__(self, data: TrainingData, augmentation: Augmentation, seed: int) -> None:
        self.data, self.augmentation, self.seed = data, augmentation, seed

    def get_sample_index(self, global_index: int) -> int:
        """Return an example's index into the labeled samples followed by the unlabeled ones."""

        def get_shuffled_index(pool: int, count: int, length: int) -> int:
            epoch, position = divmod(count, length)
            return int(_get_permutation(self.seed, pool, epoch, length)[position])

        labeled, unlabeled, fraction = len(self.data.labeled), len(self.data.unlabeled), self.data.labeled_share
        if fraction is None or not unlabeled:
            return get_shuffled_index(0, global_index, labeled + unlabeled)
        labeled_before = int(global_index * fraction)
        if int((global_index + 1) * fraction) > labeled_before:
            return get_shuffled_index(0, labeled_before, labeled)
        return labeled + get_shuffled_index(1, global_index - labeled_before, unlabeled)

    def _read_sample(self, index: int) -> tuple[np.ndarray, list[np.ndarray]]:
        data = self.data
        if index < len(data.labeled):
            sample = data.labeled[index]
            masks = [read_index_mask(sample.get_mask_path(data.input_masks))] if data.input_masks else []
            masks.append(data.mask_reader(sample))
        else:
            assert data.pseudo_labels is not None
            sample = data.unlabeled[index - len(data.labeled)]
            masks = [read_index_mask(sample.get_mask_path(data.pseudo_labels))]
        return read_image(sample.image), masks

    def __getitem__(self, global_index: int) -> tuple[np.ndarray, ...]:
        index = self.get_sample_index(global_index)
        image, masks = self._read_sample(index)
        rng = np.random.default_rng([self.seed, _EXAMPLE, global_index])
        if self.data.views is None:
            image, masks = self.augmentation(image, masks, rng)
        elif view := int(rng.integers(self.data.views)):
            # Seeded by the id and not the index, so that adding a mask keeps the other images' cached features valid.
            image_seed = hash_to_integer("view", self.data.labeled[index].id)
            image, masks = self.augmentation(image, masks, np.random.default_rng([self.seed, _VIEW, image_seed, view]))
        else:
            image, masks = self.augmentation.apply_letterbox(image, masks)
        if noise := self.data.noise:
            if rng.random() < noise.mask_dropout:
                masks[0] = np.full_like(masks[0], IGNORE)
            else:
                for _ in range(rng.poisson(noise.mask_errors)):
                    masks[0] = corrupt_mask(masks[0], self.data.mask_reader.labels, rng)
        return tuple(np.ascontiguousarray(array) for array in (image, *masks))


@dataclass
class ValidationDataset(Dataset):
    """Maps an index to (network inputs, target at the image's size, is_valid).

    Indices past the end repeat samples with is_valid=False, so that all ranks get the same number of batches.
    """

    samples: Sequence[Sample]
    mask_reader: MaskReader
    size: Size
    input_masks: Path | None

    def __getitem__(self, global_index: int) -> tuple[list[np.ndarray], np.ndarray, bool]:
        sample = self.samples[global_index % len(self.samples)]
        image = read_image(sample.image)
        box = Letterbox((image.shape[0], image.shape[1]), self.size)
        inputs = [box.transform_image(image)]
        if self.input_masks:
            inputs.append(box.transform_mask(read_index_mask(sample.get_mask_path(self.input_masks))))
        return inputs, resize_mask(self.mask_reader(sample), box.image_size), global_index < len(self.samples)
