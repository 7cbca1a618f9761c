import math

import pytest
import torch

from hgr_lightning.data.statistics import compute_class_weights
from hgr_lightning.training.losses import compute_edge_loss, compute_edge_targets, compute_parsing_loss
from hgr_lightning.training.optimizer import compute_lr_factor
from tests.helpers import create_training_data, load_run_settings


def create_masks(*rows):
    return torch.tensor([rows], dtype=torch.uint8)


def test_edges_are_dilated_and_exclude_ignored_pixels():
    edges = compute_edge_targets(create_masks(*[[1, 1, 1, 1, 2, 2, 2, 2, 255, 3, 3]] * 3))
    assert edges[0, 1].tolist() == [0, 0, 1, 1, 1, 1, 0, 0, 255, 0, 0]


def test_each_edge_class_weighs_half_of_loss():
    logits = torch.tensor([0.0, math.log(3)]).view(1, 2, 1, 1).expand(1, 2, 3, 11)
    loss = compute_edge_loss(logits, create_masks(*[[1] * 4 + [2] * 7] * 3))
    assert float(loss) == pytest.approx((math.log(4) + math.log(4 / 3)) / 2)


def test_dice_matches_precomputed_value():
    logits, targets = torch.zeros(1, 2, 1, 4), create_masks([0, 1, 1, 255])
    dice = ((1 - 1 / (1 + 1.5 + 1)) + (1 - 2 / (2 + 1.5 + 1))) / 2
    assert float(compute_parsing_loss(logits, targets, torch.ones(2), dice=2)) == pytest.approx(math.log(2) + 2 * dice)


def test_class_weights_and_stride_match_precomputed_value():
    logits = torch.tensor([0.0, math.log(3)]).view(1, 2, 1, 1)
    loss = compute_parsing_loss(logits, create_masks([0, 0, 1, 0, 255]), torch.tensor([1.0, 2.0]), stride=2)
    assert float(loss) == pytest.approx((math.log(4) + 2 * math.log(4 / 3)) / 3)


def test_rare_and_absent_classes_have_larger_weights():
    data = create_training_data([[0] * 16 + [1] * 4 + [2, 255]], num_classes=4)
    assert compute_class_weights(data, 0.5).tolist() == [1, 2, 4, 4]
    assert compute_class_weights(data, 0).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("value", [0, 255])
def test_batch_with_no_edge_or_no_label_has_finite_loss(value):
    logits, targets = torch.randn(1, 2, 2, 2, requires_grad=True), torch.full((1, 8, 8), value, dtype=torch.uint8)
    (compute_parsing_loss(logits, targets, torch.ones(2), dice=1) + compute_edge_loss(logits, targets)).backward()
    assert logits.grad.isfinite().all()


def test_papers_schedule_is_poly_from_0_007():
    recipe = load_run_settings("+experiment=lip_semi").snet
    assert [recipe.lr * compute_lr_factor(step, 100, recipe.warmup) for step in (0, 50)] == pytest.approx(
        [0.007, 0.007 * 0.5**0.9]
    )
