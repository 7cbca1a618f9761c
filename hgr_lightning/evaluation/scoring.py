"""Scoring of mask files against the ground truth, for both runs and `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hgr_lightning.data.catalog import MaskReader, Sample
from hgr_lightning.errors import raise_if_errors
from hgr_lightning.evaluation.metrics import MetricAccumulator, count_confusion
from hgr_lightning.imaging.images import read_image_size
from hgr_lightning.imaging.masks import check_aspect_ratio, resize_mask
from hgr_lightning.utils.progress import create_progress_bar
from hgr_lightning.utils.threads import collect_errors, map_in_threads


def score_masks(
    samples: Sequence[Sample],
    mask_reader: MaskReader,
    prediction_paths: Mapping[str, Path],
    read_prediction: Callable[[Path], np.ndarray],
) -> MetricAccumulator:
    """Score each sample's prediction, found by its id. Masks of different sizes are compared at the image's size."""

    def compare_masks(sample: Sample) -> np.ndarray:
        path = prediction_paths[sample.id]
        ground_truth, predicted = mask_reader(sample), read_prediction(path)
        if predicted.shape != ground_truth.shape:
            size = read_image_size(Path(sample.image))
            check_aspect_ratio(path, predicted.shape, size)
            check_aspect_ratio(str(sample.mask), ground_truth.shape, size)
            ground_truth, predicted = resize_mask(ground_truth, size), resize_mask(predicted, size)
        return count_confusion(ground_truth, predicted, len(mask_reader.labels))

    accumulator = MetricAccumulator(mask_reader.labels)
    errors: list[str] = []
    confusions = map_in_threads(collect_errors(compare_masks, errors), samples)
    for confusion in create_progress_bar("score", len(samples), confusions):
        if confusion is not None:
            accumulator.add(confusion)
    raise_if_errors("These masks cannot be scored:", sorted(errors))
    return accumulator
