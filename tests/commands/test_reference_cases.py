"""Files that imitate public bug reports, through the commands."""

import shutil

import numpy as np
import pytest

from hgr_lightning import evaluate, predict, run_experiment
from tests.helpers import SMOKE_OVERRIDES, call_command, load_image, prepare_directory, read_metrics

CASES = [
    *("palette_reordered", "palette_binary_white_first", "palette_voc_with_own_colours", "grey_levels"),
    *("binary_near_white", "mask_half_size", "background_not_first", "short_side_names", "ignore_colour"),
    *("mask_suffix", "two_column_list"),
]


@pytest.mark.parametrize("case", CASES)
def test_case_gives_expected_ids_and_trains(reference_data, tmp_path, case):
    root = shutil.copytree(reference_data / "cases" / case, tmp_path / "data", copy_function=shutil.copyfile)
    root.chmod(0o755)
    if case == "ignore_colour":
        (root / "labels.yaml").write_text((root / "labels.yaml").read_text() + "\nignore: [[90, 200, 140]]")
    catalog = prepare_directory(root).catalog
    assert len([*catalog.train, *catalog.val]) == 3 and catalog.labels.names[0] == "background"
    assert len(catalog.labels.flip_pairs) == (len(catalog.labels) == 6)
    for sample in (*catalog.train, *catalog.val):
        assert np.array_equal(catalog.mask_reader(sample), load_image(root / f"expected/{sample.id}.png"))
    metrics = run_experiment(
        "+experiment=custom_semi", *SMOKE_OVERRIDES, "phase=snet", f"data.root={root}", f"output={tmp_path}/run"
    )
    call_command(
        evaluate, f"model={tmp_path}/run/model", f"data.root={root}", f"output={tmp_path}/scores", "precision=float32"
    )
    assert read_metrics(tmp_path / "scores")["iou"] == metrics["snet"]["iou"]


def test_mistyped_exif_and_heic_are_predicted(reference_data, model_directory, tmp_path):
    for case in ("exif_mistyped", "heic"):
        call_command(
            predict,
            f"model={model_directory}",
            f"input={reference_data}/cases/{case}",
            f"output={tmp_path}",
            "batch_size=1",
        )
    for name in ("e_xres_ascii", "e_make_short"):
        assert np.array_equal(load_image(tmp_path / f"{name}.png"), load_image(tmp_path / "e_ok.png"))
    assert load_image(tmp_path / "IMG_0001.png").ndim == 2
