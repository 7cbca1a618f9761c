"""No command overwrites what a user wrote, or scores a model on its training images unnoticed."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from hgr_lightning import evaluate, predict, run_experiment
from hgr_lightning.commands import sweep
from hgr_lightning.data.history import RunHistory
from hgr_lightning.imaging.masks import compute_mask_digest
from tests.helpers import (
    LEARNING_OVERRIDES,
    build_smoke_overrides,
    call_command,
    create_data_directory,
    load_image,
    read_metrics,
    save_image,
)


@pytest.mark.parametrize("name", ["confusion.csv", "confusion.svg", "metrics.json"])
@pytest.mark.parametrize("has_results", [False, True])
def test_evaluate_keeps_users_file(data_directory, tmp_path, name, has_results):
    output = tmp_path / "scores"
    overrides = (f"predictions={data_directory}/masks", f"data.root={data_directory}", f"output={output}")
    output.mkdir()
    for _ in range(2 * has_results):
        call_command(evaluate, *overrides)
    (output / name).write_text('{"split": "mine"}')
    with pytest.raises(SystemExit, match=name):
        call_command(evaluate, *overrides)
    assert (output / name).read_text() == '{"split": "mine"}' and not (output / "earlier").exists()


def test_evaluate_archives_results_without_checksums(data_directory, tmp_path):
    (tmp_path / "metrics.json").write_text('{"split": "val", "miou_interval": [1, 2]}')
    (tmp_path / "confusion.csv").write_text("edited")
    call_command(evaluate, f"predictions={data_directory}/masks", f"data.root={data_directory}", f"output={tmp_path}")
    assert read_metrics(tmp_path)["miou"] == 100 and (tmp_path / "earlier/001/confusion.csv").read_text() == "edited"


def test_predict_keeps_users_overlay(data_directory, model_directory, tmp_path):
    overlay = save_image(tmp_path / "out/p00.overlay.jpg", np.zeros((2, 2), np.uint8))
    with pytest.raises(SystemExit, match=r"p00\.overlay\.jpg"):
        call_command(
            predict,
            f"model={model_directory}",
            f"input={data_directory}/images",
            f"output={tmp_path}/out",
            "overlays=true",
        )
    assert load_image(overlay).shape == (2, 2)


def test_sweep_replaces_only_its_own_table(tmp_path):
    def summarize_jobs(name):
        sweep.record_failure(tmp_path / "sweeps" / name / "0", [], name)
        sweep.summarize_sweep(tmp_path / "sweeps" / name)
        return (tmp_path / "sweep.csv").read_text()

    assert "first" in summarize_jobs("first") and "second" in summarize_jobs("second")
    for name in ("sweep.csv", "sweep.png"):
        (tmp_path / name).write_text("mine")
    assert summarize_jobs("third") == (tmp_path / "sweep.png").read_text() == "mine"


def test_rerun_follows_draft_count_and_keeps_corrections_in_place(copied_run):
    root, output = copied_run
    drafts = output / "label_next/drafts"
    for count in (2, 6):
        run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, f"drafts={count}"))
        assert len(list(drafts.iterdir())) == count
    corrected, unedited = sorted(drafts.iterdir())[:2]
    content = save_image(corrected, np.ones((144, 96), np.uint8)).read_bytes()
    (output / "config.yaml").write_text("edited")
    run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES))
    assert (output / "earlier/001/config.yaml").read_text() == "edited"

    assert compute_mask_digest(load_image(unedited)) in RunHistory.read(output).draft_digests
    run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, "phase=rnet", "rnet.alpha=1"))
    assert corrected.read_bytes() == content and (output / "earlier/002/label_next/drafts" / unedited.name).exists()


def test_training_images_are_excluded_from_later_scores(tmp_path):
    root, first = create_data_directory(tmp_path / "data", masks=30, extra=0, val=0), tmp_path / "first"
    common = ("phase=snet", "data.labeled_fraction=1", "data.limit=null")
    val_count = run_experiment(*build_smoke_overrides(root, first, *common, "data.val_fraction=0.1"))["snet"]["photos"]
    for path in list((root / "images").iterdir())[::2]:
        save_image(path.with_suffix(".jpg"), Image.open(path).resize((192, 288)))
        path.unlink()

    def score_model(model, *overrides):
        data = (f"data.root={root}", "data.val_fraction=0.5")
        call_command(evaluate, f"model={model}", *data, f"output={tmp_path}/scores", *overrides)
        return read_metrics(tmp_path / "scores")

    metrics = score_model(shutil.copytree(first / "model", tmp_path / "moved"))
    assert metrics["photos"] == val_count and "excluded from the scores" in " ".join(metrics["notes"])
    metrics = score_model(first / "model", "data.score_training_images=true")
    assert metrics["photos"] > val_count and "overestimated" in " ".join(metrics["notes"])

    metrics = run_experiment(
        *build_smoke_overrides(root, tmp_path / "second", *common, "data.val_fraction=0.5", f"snet.init={first}/model")
    )
    assert metrics["snet"]["photos"] == score_model(tmp_path / "second/model")["photos"] == val_count
    assert "p0" not in json.dumps(json.loads((first / "model/training_images.json").read_text()))

    # Release 0.1.0 wrote no record, but the run's id lists lie beside the model.
    for model in (first / "model", tmp_path / "moved"):
        (model / "training_images.json").unlink()
    assert score_model(first / "model")["photos"] == val_count
    assert "no record of its training images" in " ".join(score_model(tmp_path / "moved")["notes"])


def test_half_size_masks_are_scored_at_image_size_and_reoriented_images_are_shown(data_directory, tmp_path):
    for path in (data_directory / "masks").iterdir():
        small = load_image(path)[::2, ::2]
        save_image(path, small)
        save_image(tmp_path / "predictions" / path.name, small.repeat(2, 0).repeat(2, 1))
    call_command(
        evaluate, f"predictions={tmp_path}/predictions", f"data.root={data_directory}", f"output={tmp_path}/scores"
    )
    assert read_metrics(tmp_path / "scores")["miou"] == 100
    exif = Image.Exif()
    exif[0x0112] = 3
    save_image(data_directory / "images/p01.png", load_image(data_directory / "images/p01.png"), exif=exif)
    metrics = run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", "phase=rnet"))
    assert "EXIF orientation turns or mirrors 1 labeled image" in " ".join(metrics["notes"])
    assert "<figcaption>p01</figcaption>" in (tmp_path / "out/report.html").read_text()
    assert "p01" not in (tmp_path / "out/model/README.md").read_text()
