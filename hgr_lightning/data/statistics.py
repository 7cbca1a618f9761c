"""Class statistics of the labeled masks."""

from collections.abc import Iterator

import numpy as np

from hgr_lightning.data.splits import partition_by_hash
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.imaging.masks import count_values
from hgr_lightning.utils.threads import map_in_threads

MAX_SAMPLED_MASKS = 500


def _sample_masks(data: TrainingData) -> Iterator[np.ndarray]:
    return map_in_threads(data.mask_reader, partition_by_hash(data.labeled, MAX_SAMPLED_MASKS, "statistics")[0])


def count_class_adjacency(data: TrainingData) -> np.ndarray:
    """Return, for each pair of classes, the number of masks in which they are adjacent."""
    num_classes = len(data.mask_reader.labels)
    counts = np.zeros((num_classes, num_classes))
    for mask in _sample_masks(data):
        is_adjacent = np.zeros((256, 256), bool)
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            is_boundary = first != second
            is_adjacent[first[is_boundary], second[is_boundary]] = True
        counts += (is_adjacent | is_adjacent.T)[:num_classes, :num_classes]
    return counts


def compute_class_weights(data: TrainingData, balance: float) -> np.ndarray:
    """Return each class's relative pixel frequency to the power of -`balance`, which is 1 for the most frequent."""
    num_classes = len(data.mask_reader.labels)
    if not balance:
        return np.ones(num_classes)
    counts = np.sum([count_values(mask) for mask in _sample_masks(data)], axis=0)[:num_classes]
    # A class that is absent from these masks gets the count of the rarest present one.
    counts = np.maximum(counts, counts[counts > 0].min() if counts.any() else 1)
    return (counts / counts.max()) ** -balance
