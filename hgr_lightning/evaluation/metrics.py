"""Metrics from confusion matrices. Rows are true classes, and an extra last column counts ignored predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hgr_lightning.imaging.labels import LabelSet

SWAPPED_FRACTION = 0.5
SPLIT_FRACTION = 0.2
BOOTSTRAP_SAMPLE_COUNT = 1000
_CHUNK_PIXELS = 1 << 22


def describe_absent_classes(metrics: dict[str, Any]) -> list[str]:
    """Return a note on the classes that `metrics` leaves out, if there are any."""
    absent = ", ".join(name for name, iou in metrics["iou"].items() if iou is None)
    return [f"These classes are in no ground-truth mask, so no class mean includes them: {absent}."] if absent else []


def count_confusion(ground_truth: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Return a classes × (classes + 1) matrix. Ignored targets are skipped, and ignored predictions are errors."""
    pairs = (ground_truth.astype(np.uint16) << 8 | np.minimum(predicted, num_classes)).ravel()
    # bincount converts its input to 64 bits, so a large image is counted in chunks.
    starts = range(0, len(pairs), _CHUNK_PIXELS)
    counts = np.sum([np.bincount(pairs[i : i + _CHUNK_PIXELS], minlength=1 << 16) for i in starts], axis=0)
    return counts.reshape(256, 256)[:num_classes, : num_classes + 1].copy()


def _compute_marginals(confusion: np.ndarray) -> np.ndarray:
    """Return the correct, true and predicted pixel counts of each class."""
    return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)[: len(confusion)]])


def _compute_percentage(part: Any, whole: Any) -> Any:
    return 100 * part / np.maximum(whole, 1)


def _compute_class_mean(values: np.ndarray, is_present: np.ndarray) -> float:
    return float(values[is_present].sum() / max(is_present.sum(), 1))


def _compute_mean_iou(marginals: np.ndarray) -> float:
    correct, true, predicted = marginals
    return _compute_class_mean(_compute_percentage(correct, true + predicted - correct), true > 0)


def compute_metrics(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Return metrics in percent. A class that is absent from the ground truth has IoU None, and is in no mean."""
    marginals = _compute_marginals(confusion)
    correct, true, predicted = marginals
    is_present = true > 0
    iou = _compute_percentage(correct, true + predicted - correct)
    precision = _compute_class_mean(_compute_percentage(correct, predicted), is_present)
    recall = _compute_class_mean(_compute_percentage(correct, true), is_present)
    return {
        "miou": _compute_mean_iou(marginals),
        "pixel_accuracy": float(_compute_percentage(correct.sum(), true.sum())),
        "foreground_accuracy": float(_compute_percentage(correct[1:].sum(), true[1:].sum())),
        "mean_accuracy": recall,
        "mean_precision": precision,
        "mean_f1": _compute_class_mean(_compute_percentage(2 * correct, true + predicted), is_present),
        "f1_of_means": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        "iou": {name: float(iou[index]) if is_present[index] else None for index, name in enumerate(names)},
    }


class MetricAccumulator:
    """Accumulates a data set's metrics from one confusion matrix for each image."""

    def __init__(self, labels: LabelSet) -> None:
        self.labels = labels
        self.confusion = np.zeros((len(labels), len(labels) + 1), np.int64)
        self.image_marginals: list[np.ndarray] = []
        self.parts = self.split_parts = self.sided_parts = self.swapped_parts = 0

    def add(self, confusion: np.ndarray) -> None:
        self.confusion += confusion
        self.image_marginals.append(_compute_marginals(confusion).astype(np.int32))
        parts = np.flatnonzero(confusion[1:].sum(1)) + 1
        fractions = confusion[parts] / confusion[parts].sum(1, keepdims=True)
        self.parts += len(parts)
        self.split_parts += int(((fractions[:, 1:-1] >= SPLIT_FRACTION).sum(1) >= 2).sum())
        partner_ids = self.labels.flip_lookup_table[parts]
        sided = np.flatnonzero(partner_ids != parts)
        self.sided_parts += len(sided)
        self.swapped_parts += int((fractions[sided, partner_ids[sided]] > SWAPPED_FRACTION).sum())

    def _bootstrap_miou_interval(self) -> list[float]:
        """Return the 95% percentile bootstrap interval of the mIoU over images."""
        image_count = len(self.image_marginals)
        marginals = np.array(self.image_marginals, np.float64).reshape(image_count, -1)
        rng = np.random.default_rng(0)
        mious = []
        for _ in range(BOOTSTRAP_SAMPLE_COUNT):
            weights = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
            mious.append(_compute_mean_iou((weights @ marginals).reshape(3, -1)))
        return np.percentile(mious, [2.5, 97.5]).tolist()

    def to_dict(self) -> dict[str, Any]:
        def summarize_errors(count: int, total: int) -> dict[str, Any]:
            return {"count": count, "of": total, "percent": 100 * count / total if total else None}

        return {
            **compute_metrics(self.confusion, self.labels.names),
            "photos": len(self.image_marginals),
            "miou_interval": self._bootstrap_miou_interval(),
            "swapped_parts": summarize_errors(self.swapped_parts, self.sided_parts),
            "split_parts": summarize_errors(self.split_parts, self.parts),
        }
