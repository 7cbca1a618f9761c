"""Multi-process runs on gloo."""

import csv
import json
from pathlib import Path

import pytest

from hgr_lightning import evaluate, run_experiment
from tests.helpers import (
    LEARNING_OVERRIDES,
    Command,
    build_smoke_overrides,
    call_command,
    create_data_directory,
    load_image,
    read_metrics,
)

RUN = "hgr_lightning.run"


def read_stage_records(output, name):
    return [json.loads(path.read_text())["record"] for path in (output / "store").glob(f"{name}-*/done.json")]


def test_two_sweeps_at_once_on_two_ranks_train_one_snet_and_four_rnets(data_directory, tmp_path):
    output = tmp_path / "out"
    arguments = [
        "-m",
        *build_smoke_overrides(data_directory, output, "trainer.devices=2", "rnet.n_high=2,4", "rnet.alpha=0,1"),
    ]
    commands = [Command(RUN, *arguments, directory=tmp_path) for _ in range(2)]
    assert [command.wait_for_exit() for command in commands] == [0, 0], commands[0].text + commands[1].text
    assert [len(read_stage_records(output, name)) for name in ("snet", "rnet", "retrain")] == [1, 4, 4]
    trained = [line for c in commands for line in c.text.splitlines() if line.startswith("  val mIoU")]
    assert len(trained) == 24 and sum("reused" not in line for line in trained) == 9

    with (output / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["rnet.n_high"], row["rnet.alpha"]) for row in rows] == [("2", "0"), ("2", "1"), ("4", "0"), ("4", "1")]
    assert sorted(Path(row["results"]) for row in rows) == sorted((output / "jobs").iterdir())
    assert all(float(row["rnet_miou"]) == read_metrics(Path(row["results"]))["rnet"]["miou"] for row in rows)
    assert load_image(output / "sweep.png").ndim == 3 and "Val mIoU: mean" in commands[0].text


@pytest.mark.parametrize("val", [5, 1])
def test_scores_are_same_on_one_and_two_ranks_and_each_image_is_predicted_once(tmp_path, val):
    root, output = create_data_directory(tmp_path / "data", val=val), tmp_path / "out"
    common = ("phase=rnet", *LEARNING_OVERRIDES, "trainer.validations=30")
    on_two = run_experiment(*build_smoke_overrides(root, output, *common, "trainer.devices=2"))
    assert sum(bool(iou) for iou in on_two["snet"]["iou"].values()) > 2
    for record in read_stage_records(output, "predict") + read_stage_records(output, "rectify"):
        assert record["predicted"] == record["images"]
    unlabeled = len((output / "splits/unlabeled_ids.txt").read_text().split())
    assert unlabeled in [record["images"] for record in read_stage_records(output, "rectify")]
    curve = json.loads((output / "store" / on_two["snet"]["folder"] / "curves.json").read_text())
    assert curve[-1] == {"step": 60, "curve/val_miou": pytest.approx(on_two["snet"]["miou"], abs=0.01)}

    data = ("data=folder", f"data.root={root}", "batch_size=2", "precision=float32")
    call_command(evaluate, f"model={output}/model", *data, f"output={tmp_path}/one")
    assert read_metrics(tmp_path / "one")["iou"] == on_two["snet"]["iou"]


def test_submitit_sweep_continues_after_failed_job(data_directory, tmp_path):
    arguments = build_smoke_overrides(
        data_directory, tmp_path / "out", "phase=snet,typo,rnet", "hydra/launcher=submitit_local"
    )
    command = Command(RUN, "-m", *arguments, directory=tmp_path)
    assert command.wait_for_exit() == 1 and "1 of the sweep's jobs failed" in command.text, command.text
    with (tmp_path / "out/sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(bool(row["snet_miou"]), bool(row["rnet_miou"])) for row in rows] == [(1, 0), (0, 0), (1, 1)]
    assert len(read_stage_records(tmp_path / "out", "snet")) == 1
