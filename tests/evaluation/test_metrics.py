import numpy as np
import pytest
import torch

from hgr_lightning.evaluation.metrics import MetricAccumulator, compute_metrics, count_confusion
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.training.confusion_matrix import ConfusionMatrix

LABELS = LabelSet.from_names(["background", "left-arm", "right-arm", "dress", "top"])


def build_confusion(ground_truth, predicted):
    return count_confusion(np.array(ground_truth, np.uint8), np.array(predicted, np.uint8), len(LABELS))


def test_metrics_match_precomputed_values():
    result = compute_metrics(build_confusion([0, 0, 0, 0, 1, 1, 2, 2, 255], [0, 0, 0, 1, 1, 1, 2, 3, 4]), LABELS.names)
    iou = {"background": 75, "left-arm": 200 / 3, "right-arm": 50, "dress": None, "top": None}
    precision, recall = (100 + 200 / 3 + 100) / 3, (75 + 100 + 50) / 3
    assert result.pop("iou") == pytest.approx(iou)
    assert result == pytest.approx(
        {
            "miou": (75 + 200 / 3 + 50) / 3,
            "pixel_accuracy": 75,
            "foreground_accuracy": 75,
            "mean_accuracy": recall,
            "mean_precision": precision,
            "mean_f1": (600 / 7 + 80 + 200 / 3) / 3,
            "f1_of_means": 2 * precision * recall / (precision + recall),
        }
    )


def test_means_cover_same_classes_when_one_prediction_has_absent_class():
    with_absent_class, without = (
        compute_metrics(build_confusion([0, 0, 1, 1], [0, wrong, 1, 1]), LABELS.names) for wrong in (4, 255)
    )
    assert with_absent_class == without and without["miou"] == 75


def test_ignored_prediction_counts_as_error():
    assert compute_metrics(build_confusion([1, 1], [1, 255]), LABELS.names)["miou"] == 50


def test_miou_uses_one_confusion_matrix_for_all_images():
    accumulator = MetricAccumulator(LABELS)
    accumulator.add(build_confusion([1] * 9, [1] * 9))
    accumulator.add(build_confusion([1], [255]))
    record = accumulator.to_dict()
    assert (record["miou"], record["miou_interval"], record["photos"]) == (90, [0, 100], 2)


def test_swapped_and_split_parts_are_counted():
    accumulator = MetricAccumulator(LABELS)
    accumulator.add(build_confusion([1, 1, 1, 2, 2, 3, 3, 3, 3, 4, 4], [2, 2, 0, 2, 2, 3, 3, 4, 4, 4, 0]))
    record = accumulator.to_dict()
    assert record["swapped_parts"] == {"count": 1, "of": 2, "percent": 50}
    assert record["split_parts"] == {"count": 1, "of": 4, "percent": 25}


def test_training_metric_agrees_and_skips_padding_images():
    ground_truth, predicted = torch.randint(5, (2, 9, 9), dtype=torch.uint8)
    ground_truth[0] = 255
    metric = ConfusionMatrix(5)
    metric.update(predicted, ground_truth)
    metric.update(predicted, ground_truth, is_valid=False)
    assert np.array_equal(metric.compute(), build_confusion(ground_truth.numpy(), predicted.numpy())[:, :5])
