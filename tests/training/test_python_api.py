"""The examples of docs/python.md, executed as they are printed, and the extension points."""

import csv
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hgr_lightning import HumanParsingDataModule, Parser, SNetModule, UserError, run_experiment
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.models.serialization import load_model
from tests.helpers import TINY_SNET, build_smoke_overrides, read_weights, save_image

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
# Shrinks the documented examples to a tiny untrained network.
SUBSTITUTIONS = {
    r'"resnet50\.a1_in1k"': '"test_resnet", width=16, pretrained=False',
    r"\(384, 384\)": "(64, 48)",
    r"batch_size=10": "batch_size=2",
    r"max_epochs=\d+": "max_epochs=2, log_every_n_steps=1",
    r'"\+experiment=demo"': '"+experiment=lip_semi", "data.root=LIP", "+debug=smoke", "phase=snet"',
    "/data/": "",
}


def find_example(language, marker):
    return next(block for block in re.findall(rf"```{language}\n(.*?)```", PAGE, re.S) if marker in block)


@pytest.fixture
def lip_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, split in enumerate(["train"] * 6 + ["val"] * 3):
        figure = draw_figure(0, index)
        save_image(tmp_path / f"LIP/{split}_images/{index}.jpg", figure.image)
        save_image(tmp_path / f"LIP/{split}_segmentations/{index}.png", figure.mask)
    save_image(tmp_path / "photo.jpg", figure.image)
    return tmp_path / "LIP"


@pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
def test_documented_examples_train_both_networks_and_run_experiment(lip_root):
    namespace = {"__name__": "__main__"}
    for marker in ("SNetModule.from_datamodule", "RNetModule.from_datamodule", "run_experiment("):
        source = find_example("python", marker)
        for pattern, replacement in SUBSTITUTIONS.items():
            source = re.sub(pattern, replacement, source)
        exec(source, namespace)
    assert namespace["mask"].shape == namespace["corrected"].shape == (144, 96)
    assert namespace["metrics"]["snet"]["steps"] == 4 and namespace["data"].num_classes == 20

    snet, trainer = namespace["snet"], namespace["trainer"]
    assert trainer.global_step == 6 and trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert {"train/loss", "train/loss_edge", "train/lr", "curve/val_miou"} <= trainer.callback_metrics.keys()
    predicted = trainer.predict(snet, namespace["data"])
    expected = Parser.from_pretrained("my_parser", precision="float32")(sorted((lip_root / "val_images").iterdir()))
    assert (np.stack(predicted) != np.stack(expected)).mean() < 1e-3


def test_gradient_clipping_bounds_update_under_mixed_precision(lip_root):
    data = HumanParsingDataModule(lip_root, size=(32, 32), batch_size=2)
    module = SNetModule.from_datamodule(data, **TINY_SNET, pretrained=False, lr=1, weight_decay=0, gradient_clip=0.01)
    before = torch.cat([weight.detach().flatten() for weight in module.parameters()])
    Trainer(max_steps=1, precision="bf16-mixed", accelerator="cpu", limit_val_batches=0).fit(module, data)
    after = torch.cat([weight.detach().flatten() for weight in module.parameters()])
    assert float((after - before).norm()) == pytest.approx(0.01, rel=0.01)
    with pytest.raises(UserError, match="has no setting epochs"):
        SNetModule.from_datamodule(data, epochs=3)


def test_unreadable_file_in_loader_worker_raises_plain_user_error(lip_root):
    data = HumanParsingDataModule(lip_root, size=(32, 32), batch_size=6, num_workers=1)
    module = SNetModule.from_datamodule(data, **TINY_SNET, pretrained=False)
    (lip_root / "train_images/0.jpg").write_bytes(b"")
    with pytest.raises(UserError, match=r"^\S+0\.jpg: the file is empty$"):
        Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0).fit(module, data)


def test_documented_loss_callback_and_loggers_apply_and_their_code_is_in_cache_key(
    data_directory, tmp_path, monkeypatch
):
    source_path, output = tmp_path / "my_components.py", tmp_path / "out"
    source_path.write_text(find_example("python", "class FocalLoss"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_components", raising=False)
    documented = re.findall(r"'([^']+)'", find_example("sh", "my_components"))
    loss, callback = ([override for override in documented if word in override] for word in ("loss", "callbacks"))

    def train_snet(*overrides):
        metrics = run_experiment(*build_smoke_overrides(data_directory, output, "phase=snet", *overrides))
        return metrics["snet"]["reused"], read_weights(output)["snet"]

    _, default_weights = train_snet("+logger=[csv,tensorboard]")
    with (output / "csv/snet/version_0/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["train/loss"]] == ["2", "4"]
    events = EventAccumulator(str(output / "tensorboard/snet/version_0")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [2, 4]
    assert train_snet() == (True, default_weights)

    for overrides in (["snet.gradient_clip=0.01"], loss, callback):
        reused, weights = train_snet(*overrides)
        assert not reused and weights != default_weights
    # The callback has kept the encoder's BatchNorm layers in eval mode.
    assert load_model(output / "model", "snet").network.encoder.backbone.bn1.num_batches_tracked == 0
    assert train_snet(*loss)[0]
    source_path.write_text(source_path.read_text().replace("(1 - ", "(1.5 - "))
    assert not train_snet(*loss)[0]
    with pytest.raises(UserError, match=r"_target_=my_components\.Typo cannot be imported"):
        train_snet("snet.loss={_target_:my_components.Typo}")
