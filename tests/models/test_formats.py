"""Models that earlier releases saved must load, and give the same logits. Never regenerate a file in formats/."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from hgr_lightning.models.serialization import load_model


def create_seeded_array(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) > 1:
        return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
    return np.asarray(
        rng.uniform(0.5, 1.5, shape) if name.endswith(("var", "weight")) else rng.normal(0, 0.1, shape), np.float32
    )


def compute_stored_logits(stored, directory):
    (directory / "config.json").write_text(json.dumps(stored["config"]))
    save_file(
        {name: create_seeded_array(name, shape) for name, shape in stored["shapes"].items()},
        directory / "model.safetensors",
    )
    model, rng = load_model(directory, stored["config"]["kind"]), np.random.RandomState(0)
    image, mask = rng.randint(0, 256, (1, *model.size, 3)), rng.randint(0, len(model.labels), (1, *model.size))
    inputs = [torch.tensor(array, dtype=torch.uint8) for array in (image, mask)]
    return model.network(*inputs[: 1 if model.kind == "snet" else 2])[0, :, 3, 5].tolist()


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("formats").iterdir()), ids=lambda path: path.stem)
def test_stored_model_gives_its_logits(path, tmp_path):
    stored = json.loads(path.read_text())
    assert compute_stored_logits(stored, tmp_path) == pytest.approx(stored["logits"], abs=2e-3)
