import numpy as np
import pytest
import torch

from experiments import ccp, sides
from experiments.weak_to_strong import apply_cutmix
from tests.helpers import SMOKE_OVERRIDES


@pytest.fixture
def smoke_overrides(data_directory, tmp_path):
    return [
        *SMOKE_OVERRIDES,
        "data=folder",
        f"data.root={data_directory}",
        "data.labeled_fraction=0.5",
        f"output={tmp_path}/study",
    ]


def test_online_baseline_starts_from_same_snet_and_takes_as_many_steps(smoke_overrides):
    online, supervised = (
        ccp.run_row(row, 0, [*smoke_overrides, "trainer.batch_size=4"]) for row in ("online_70", "supervised")
    )
    assert online["snet"] == supervised["snet"]
    assert online["retrain"]["steps"] == supervised["retrain"]["steps"]


def test_differences_are_paired_by_seed():
    def create_row(**scores):
        first = {"steps": 1, "val": 10, "hidden": 10}
        return {s[1:]: {"snet": first, "retrain": {"steps": 5, "val": v, "hidden": v}} for s, v in scores.items()}

    table = ccp.build_table(
        {"supervised": create_row(s0=20, s1=40, s2=90), "raw": create_row(s0=21, s1=43)}, "retrain", "supervised"
    )
    assert "| 0, 1 | 5 | 32.0 ± 139.8 | 32.0 ± 139.8 | +2.0 ± 12.7 | +2.0 ± 12.7 |" in table


def test_cut_mix_moves_masks_with_their_pixels():
    torch.manual_seed(0)
    masks = torch.arange(8, dtype=torch.uint8)[:, None, None].expand(8, 30, 20)
    images, mixed = apply_cutmix(masks[..., None].expand(8, 30, 20, 3), masks)
    assert torch.equal(images[..., 0], mixed) and 0 < (mixed != masks).float().mean() < 0.4


def test_laterality_is_measured_on_ground_truth_pixels():
    ground_truth = np.array([14, 14, 15, 0])
    assert sides.has_correct_laterality(np.array([14, 14, 14, 15]), ground_truth, 14, 15)
    assert not sides.has_correct_laterality(np.array([15, 15, 15, 14]), ground_truth, 14, 15)
    assert not sides.has_correct_laterality(np.zeros(4), ground_truth, 14, 15)


def test_rule_fails_on_back_views(smoke_overrides):
    views = sides.run_study("figures", smoke_overrides)["views"]
    assert views["front"]["rule"] > 0.8 * views["front"]["pairs"]
    assert views["back"]["rule"] < 0.2 * views["back"]["pairs"]
