import shutil
from pathlib import Path

import pytest
import torch

import hgr_lightning
from hgr_lightning import run_experiment
from hgr_lightning.data.datasets import TrainDataset
from hgr_lightning.data.formats.directory import read_directory
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.data.transforms import Augmentation
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.models.feature_cache import FeatureCache
from hgr_lightning.utils import code_digest
from tests.helpers import LEARNING_OVERRIDES, build_smoke_overrides, read_metrics


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """Return a function that edits a copy of the package, from which the code digests are then computed."""
    package = shutil.copytree(Path(hgr_lightning.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(code_digest, "PACKAGE_DIRECTORY", package)

    def clear_caches():
        code_digest._parse_module.cache_clear()
        code_digest.compute_code_digest.cache_clear()

    def replace_text(name, old, new):
        (path,) = package.rglob(name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        clear_caches()

    yield replace_text
    clear_caches()


def compute_digests():
    return {kind: code_digest.compute_code_digest(kind) for kind in code_digest.ENTRY_MODULES}


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("losses.py", '"""', '# A comment.\n"""Another docstring. ', set()),
        ("tables.py", '"S-Net"', '"Parser"', set()),
        ("images.py", "the file is empty", "no bytes", set()),
        ("losses.py", "predicted + 1", "predicted + 2", {"train"}),
        ("transforms.py", "p=0.8", "p=0.7", {"train"}),
        ("metrics.py", "= 0.5", "= 0.6", {"score"}),
        ("gsm.py", "4 / grid", "5 / grid", {"train", "predict", "features", "initialize", "saliency"}),
    ],
)
def test_code_digest_changes_only_for_stages_that_edit_affects(edit_source, name, old, new, expected):
    before = compute_digests()
    edit_source(name, old, new)
    assert {kind for kind, digest in compute_digests().items() if digest != before[kind]} == expected


def test_edited_loss_is_retrained_unless_reuse_is_requested(copied_run, edit_source, capsys):
    overrides = build_smoke_overrides(*copied_run, *LEARNING_OVERRIDES, "phase=snet")
    edit_source("losses.py", "predicted + 1", "predicted + 2")
    metrics = run_experiment(*overrides, "reuse_stale_code=true")
    assert metrics["snet"]["reused"] and "reused these stages from other code: snet" in " ".join(metrics["notes"])
    assert not run_experiment(*overrides)["snet"]["reused"]
    assert "Recomputing stage snet, because its code has changed" in capsys.readouterr().out
    assert (copied_run[1] / "store" / metrics["snet"]["folder"] / "done.json").exists()
    assert read_metrics(copied_run[1])["snet"]["folder"] != metrics["snet"]["folder"]


def test_views_of_image_stay_same_when_mask_is_added(data_directory):
    catalog = read_directory(data_directory)

    def collect_views(samples):
        data = TrainingData(catalog.mask_reader, samples, views=3)
        examples = TrainDataset(data, Augmentation(LIP, (48, 32), (0.8, 1.3), 0.4), 0)
        return {examples[index][0].tobytes() for index in range(30 * len(samples))}

    before, after = collect_views(catalog.train[1:4]), collect_views(catalog.train[:4])
    assert len(before) > 6 and before < after and len(after - before) <= 3


def test_training_features_evict_prediction_features_and_unused_ones(tmp_path):
    def count_encoder_passes(values, is_training):
        """Request these images twice from a cache that holds four entries."""
        computed = []

        def encode_image(image):
            computed.append(image)
            return [image.float().expand(1, 10, 10, 10)]

        cache = FeatureCache(tmp_path, 4.5 * 4000 / 1e9, is_training=is_training)
        for value in [*values, *values]:
            assert cache(torch.tensor([value]), encode_image)[0].unique().tolist() == [value]
        assert len(list(tmp_path.rglob("*.safetensors"))) <= 4
        return len(computed)

    assert count_encoder_passes([0, 1], is_training=True) == 2
    assert count_encoder_passes([10, 11, 12], is_training=False) == 4
    assert count_encoder_passes([10, 0, 1, 2], is_training=True) == 1
    assert count_encoder_passes([0, 1, 2, 3], is_training=True) == 1
    assert count_encoder_passes([20], is_training=False) == 2
    assert count_encoder_passes([0, 1, 2, 3], is_training=True) == 0
