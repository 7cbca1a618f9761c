"""Ranking of unlabeled images by how much a label would teach."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hgr_lightning.data.catalog import Sample
from hgr_lightning.imaging.masks import read_index_mask
from hgr_lightning.utils.threads import map_in_threads


def compute_disagreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of the foreground pixels of either mask on which the two differ."""
    return int(np.count_nonzero(first != second)) / max(1, int(np.count_nonzero(first | second)))


def rank_by_disagreement(raw: Path, rectified: Path, samples: Sequence[Sample]) -> list[tuple[str, float]]:
    """Return each image's id and the disagreement of its masks in the two directories, largest first."""

    def score_sample(sample: Sample) -> tuple[str, float]:
        return sample.id, compute_disagreement(
            *(read_index_mask(sample.get_mask_path(masks)) for masks in (raw, rectified))
        )

    return sorted(map_in_threads(score_sample, samples), key=lambda row: -row[1])
