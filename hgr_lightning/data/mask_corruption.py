"""Synthetic errors for an R-Net's input masks.

The S-Net has overfitted the labeled images, so its own masks of them contain almost no errors.
"""

from collections.abc import Iterable

import numpy as np

from hgr_lightning.imaging.labels import IGNORE, LabelSet
from hgr_lightning.imaging.masks import count_values


def swap_pairs(mask: np.ndarray, parts: Iterable[int], labels: LabelSet) -> np.ndarray:
    table = np.arange(256, dtype=np.uint8)
    for part in parts:
        table[part], table[labels.flip_lookup_table[part]] = labels.flip_lookup_table[part], part
    return table[mask]


def corrupt_mask(mask: np.ndarray, labels: LabelSet, rng: np.random.Generator) -> np.ndarray:
    """Return `mask` with one error: swapped left and right, a relabeled part, or a part split in two."""
    parts = np.flatnonzero(count_values(mask)[1:IGNORE]) + 1
    if not len(parts) or len(labels) < 3:
        return mask
    paired_parts = parts[labels.flip_lookup_table[parts] != parts]
    if len(paired_parts) and rng.random() < 0.5:
        return swap_pairs(mask, paired_parts if rng.random() < 0.3 else [rng.choice(paired_parts)], labels)
    rows, columns = np.nonzero(mask == rng.choice(parts))
    if rng.random() < 0.5:
        angle = rng.uniform(0, 2 * np.pi)
        projection = rows * np.cos(angle) + columns * np.sin(angle)
        is_beyond = projection >= np.quantile(projection, rng.uniform(0.3, 0.7))
        rows, columns = rows[is_beyond], columns[is_beyond]
    corrupted = mask.copy()
    corrupted[rows, columns] = rng.integers(1, len(labels))
    return corrupted
