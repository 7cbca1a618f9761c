import csv
import re
import shutil

import numpy as np
import pytest
import torch

from hgr_lightning import Parser, UserError, run, run_experiment
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.models.serialization import load_model
from hgr_lightning.selftraining.stages import StageRunner
from tests.helpers import (
    LEARNING_OVERRIDES,
    SMOKE_OVERRIDES,
    build_smoke_overrides,
    call_command,
    create_data_directory,
    load_image,
    read_metrics,
    read_weights,
    save_image,
)

PHASES = ("snet", "rnet", "retrain")


def list_reused_flags(metrics):
    return [metrics[phase]["reused"] for phase in PHASES]


def test_run_publishes_models_metrics_splits_and_drafts(completed_run):
    root, output = completed_run
    metrics = read_metrics(output)
    for phase in PHASES:
        assert list(metrics[phase]["iou"]) == list(LIP.names)
        assert (metrics[phase]["reused"], metrics[phase]["resumed_from_step"], metrics[phase]["photos"]) == (
            False,
            0,
            3,
        )
    assert metrics["rnet"]["pseudo_labels"]["rectified"]["photos"] == 4
    assert (output / "model/model.safetensors").read_bytes() == read_weights(output)[metrics["selected"]]
    assert (output / "rectifier/model.safetensors").read_bytes() == read_weights(output)["rnet"]
    assert "Val IoU" in (output / "model/README.md").read_text()
    assert Parser.from_pretrained(output / "model")(root / "images/p00.png").shape == (144, 96)
    lists = {name: (output / f"splits/{name}_ids.txt").read_text().split() for name in ("labeled", "unlabeled", "val")}
    assert sorted(name for names in lists.values() for name in names) == [f"p{index:02}" for index in range(14)]
    assert not list(output.rglob("checkpoint.pt"))

    with (output / "label_next/ranking.csv").open() as file:
        ranking = list(csv.DictReader(file))
    assert sorted(row["photo"] for row in ranking) == lists["unlabeled"]
    fractions = [float(row["disagreement"]) for row in ranking]
    assert fractions == sorted(fractions, reverse=True)
    assert load_image(output / f"label_next/drafts/{ranking[0]['photo']}.png").shape == (144, 96)


def test_selects_first_snet_when_retrained_miou_is_lower(completed_run):
    metrics = read_metrics(completed_run[1])
    assert metrics["retrain"]["miou"] < metrics["snet"]["miou"] and metrics["selected"] == "snet"
    assert "holds the first S-Net" in (completed_run[1] / "report.html").read_text()


def test_paths_and_logging_settings_reuse_stages_and_keep_edited_drafts(copied_run):
    root, output = copied_run
    draft = next((output / "label_next/drafts").iterdir())
    draft.write_bytes(b"corrected")
    miou = call_command(
        run,
        *build_smoke_overrides(
            root, output, *LEARNING_OVERRIDES, "trainer.log_every=3", "trainer.validations=0", "name=x"
        ),
    )
    assert list_reused_flags(read_metrics(output)) == [True] * 3 and miou == read_metrics(output)["retrain"]["miou"]
    assert draft.read_bytes() == b"corrected" and not (output / "earlier").exists()


def test_changed_setting_recomputes_what_depends_on_it_and_keeps_earlier_result(copied_run):
    root, output = copied_run
    before = read_metrics(output)
    assert list_reused_flags(
        run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, "rnet.alpha=1"))
    ) == [True, False, False]
    assert read_metrics(output / "earlier/001") == before and (output / "earlier/001/model/model.safetensors").exists()
    assert list_reused_flags(
        run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, "retrain.lr=0.001"))
    ) == [True, True, False]
    assert list_reused_flags(run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES))) == [True] * 3


def test_changed_data_recomputes_what_depends_on_it(copied_run):
    root, output = copied_run
    before = read_metrics(output)
    save_image(root / "masks/p00.png", load_image(root / "masks/p00.png")[::-1])
    metrics = run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES))
    assert list_reused_flags(metrics) == [True] * 3 and metrics["snet"]["miou"] != before["snet"]["miou"]
    save_image(root / "images/p13.png", load_image(root / "images/p13.png")[::-1])
    assert list_reused_flags(run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES))) == [
        True,
        True,
        False,
    ]
    path = root / "masks" / f"{(output / 'splits/labeled_ids.txt').read_text().split()[0]}.png"
    save_image(path, load_image(path)[::-1])
    assert not run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, "phase=snet"))["snet"]["reused"]


def test_hidden_masks_val_masks_validation_and_loader_workers_change_no_weight(completed_run, tmp_path):
    root = shutil.copytree(completed_run[0], tmp_path / "data")
    for name in ("hidden", "val"):
        for sample in (completed_run[1] / f"splits/{name}_ids.txt").read_text().split():
            save_image(root / f"masks/{sample}.png", np.full((144, 96), 3, np.uint8))
    metrics = run_experiment(
        *build_smoke_overrides(
            root, tmp_path / "out", *LEARNING_OVERRIDES, "trainer.validations=3", "trainer.workers=2"
        )
    )
    assert read_weights(tmp_path / "out") == read_weights(completed_run[1])
    assert metrics["rnet"]["pseudo_labels"] != read_metrics(completed_run[1])["rnet"]["pseudo_labels"]


def test_second_round_starts_from_retrained_snet(copied_run):
    root, output = copied_run
    before = read_weights(output)
    assert list_reused_flags(run_experiment(*build_smoke_overrides(root, output, *LEARNING_OVERRIDES, "rounds=2"))) == [
        True,
        False,
        False,
    ]
    assert read_weights(output)["rnet"] != before["rnet"]
    assert len(list((output / "store").glob("retrain-*"))) == 2


@pytest.mark.parametrize("masks", ["raw", "none"])
def test_controls_retrain_without_rnet(copied_run, masks):
    root, output = copied_run
    before = read_weights(output)["retrain"]
    assert "rnet" not in run_experiment(
        *build_smoke_overrides(root, output, *LEARNING_OVERRIDES, f"retrain.masks={masks}")
    )
    assert read_weights(output)["retrain"] != before and not (output / "rectifier").exists()


def test_supervised_control_takes_as_many_steps_as_retraining_would(copied_run):
    metrics = run_experiment(
        *build_smoke_overrides(
            *copied_run, *LEARNING_OVERRIDES, "retrain.masks=none", "retrain.steps=null", "retrain.epochs=2"
        )
    )
    assert metrics["retrain"]["steps"] == 11


@pytest.mark.parametrize("experiment", ["lip_semi", "ccp_semi_cpu"])
def test_every_phase_runs_in_bf16_on_two_ranks_and_in_vit(data_directory, tmp_path, experiment):
    options = ("trainer.precision=bf16", "trainer.devices=2", "rnet.encoder=test_vit", "rnet.pseudo_labels.flip=true")
    metrics = run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", *options, experiment=experiment))
    assert all(0 <= metrics[phase]["miou"] <= 100 for phase in PHASES)
    assert bool(list(tmp_path.glob("out/store/features-*/*"))) == (experiment == "ccp_semi_cpu")


def test_loader_workers_do_not_change_weights(data_directory, tmp_path):
    for workers in (0, 1):
        run_experiment(
            *build_smoke_overrides(data_directory, tmp_path / str(workers), "phase=snet", f"trainer.workers={workers}")
        )
    assert read_weights(tmp_path / "1") == read_weights(tmp_path / "0")


def test_accumulation_takes_more_images_in_as_many_steps(data_directory, tmp_path):
    run_experiment(
        *build_smoke_overrides(
            data_directory, tmp_path / "a", "phase=snet", "trainer.accumulate=3", "trainer.batch_size=1"
        )
    )
    weights = load_model(tmp_path / "a/model", "snet").network.state_dict()
    assert weights["fusion.1.num_batches_tracked"] == 12 and read_metrics(tmp_path / "a")["snet"]["steps"] == 4


def test_training_starts_from_saved_model_with_other_classes(tmp_path, model_directory):
    names = ["Background", "cape", *LIP.names[:1:-1]]
    root = create_data_directory(tmp_path / "data", names=names)
    run_experiment(
        *build_smoke_overrides(
            root,
            tmp_path / "out",
            "phase=snet",
            f"snet.init={model_directory}",
            "snet.lr=1e-12",
            "snet.width=99",
            "seed=1",
        )
    )
    start, trained = (load_model(path, "snet") for path in (model_directory, tmp_path / "out/model"))
    assert trained.labels.names == tuple(names) and trained.architecture == start.architecture
    for head in ("classify", "decoder.classify"):
        actual, reference = (model.network.get_submodule(head).weight for model in (trained, start))
        torch.testing.assert_close(actual[[0, *range(19, 1, -1)]], reference[[0, *range(2, 20)]])
        assert not torch.allclose(actual[1], reference[1])
    with pytest.raises(UserError, match=r"would replace snet\.init"):
        run_experiment(*build_smoke_overrides(root, tmp_path / "out", f"snet.init={tmp_path}/out/model"))


def test_custom_semi_reports_val_count_and_escapes_class_names(tmp_path, capsys):
    names = ["фон", "<script>alert(1)</script>", "[bold]$\\x$", *LIP.names[3:]]
    root = create_data_directory(tmp_path / "my images (é)", val=0, names=names)
    (root / "images/p13.png").rename(root / "images/=cmd().png")
    run_experiment("+experiment=custom_semi", *SMOKE_OVERRIDES, f"data.root={root}", f"output={tmp_path}/out")
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "of the 11 masks are held out" in printed and "[bold]$\\x$" in printed and "Change" in printed
    assert "<script" not in page and "&lt;script&gt;" in page and "фон" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "Class groups of GSM" in page and "R-Net saliency" in page
    assert ",'=cmd()," in (tmp_path / "out/label_next/ranking.csv").read_text()


def test_retraining_is_skipped_with_note_without_unlabeled_images(tmp_path):
    metrics = run_experiment(
        *build_smoke_overrides(
            create_data_directory(tmp_path / "data", extra=0), tmp_path / "out", "data.labeled_fraction=1"
        )
    )
    assert "retrain" not in metrics and "no unlabeled images" in " ".join(metrics["notes"])


def test_bad_rnet_encoder_stops_run_before_snet_trains(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(StageRunner, "train_snet", lambda *args, **kwargs: pytest.fail("training began"))
    with pytest.raises(UserError, match="is not a timm model"):
        run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", "rnet.encoder=resnet_1000"))


@pytest.mark.parametrize("name", ["lip", "atr", "ccp"])
def test_smoke_runs_on_real_files(reference_data, tmp_path, name):
    metrics = run_experiment(
        f"+experiment={name}_semi", *SMOKE_OVERRIDES, f"data.root={reference_data}/data/{name}", f"output={tmp_path}"
    )
    assert [len(metrics[phase]["iou"]) for phase in PHASES] == [{"lip": 20, "atr": 18, "ccp": 16}[name]] * 3
