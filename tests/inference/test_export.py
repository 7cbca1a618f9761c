import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from hgr_lightning import Parser, UserError, export
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.inference import onnx_export
from tests.helpers import call_command, create_tiny_model

REPOSITORY = Path(__file__).parents[2]


def run_documented_onnx_recipe(session, image):
    """Execute the ONNX example of docs/deploying.md."""
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/deploying.md").read_text(encoding="utf-8"), re.S)
    names = {}
    exec(next(block for block in blocks if "def parse(" in block), names)
    return names["parse"](session, image)


@pytest.mark.parametrize("encoder", ["test_resnet", "test_vit"])
def test_onnx_gives_parsers_masks_and_carries_its_labels(tmp_path, encoder):
    create_tiny_model(encoder=encoder, size=(70, 60)).save(tmp_path / "model")
    call_command(export, f"model={tmp_path}/model", f"output={tmp_path}/new/model.onnx")
    session, image = onnxruntime.InferenceSession(tmp_path / "new/model.onnx"), draw_figure(0, 0).image
    assert session.get_inputs()[0].shape == ["batch", 70, 60, 3]
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"])["classes"] == list(LIP.names)
    mask = Parser.from_pretrained(tmp_path / "model", precision="float32")(image)
    assert len(np.unique(mask)) > 3 and (run_documented_onnx_recipe(session, image) != mask).mean() < 1e-3
    assert str(REPOSITORY).encode() not in (tmp_path / "new/model.onnx").read_bytes()


def test_export_with_differing_logits_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "fold_batch_norm", lambda graph: graph.network.classify.bias.add_(1))
    with pytest.raises(UserError, match="differ from torch's by 1"):
        onnx_export.export_onnx(create_tiny_model(), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_never_overwrites_its_model(model_directory):
    with pytest.raises(SystemExit, match="would overwrite these inputs"):
        call_command(export, f"model={model_directory}", f"output={model_directory}/model.safetensors")
