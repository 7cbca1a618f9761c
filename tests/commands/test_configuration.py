import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

from hgr_lightning import UserError
from hgr_lightning.commands.app import CONFIG_DIRECTORY
from hgr_lightning.selftraining.stages import compute_step_count
from tests.helpers import load_run_settings

EXPERIMENTS = sorted(path.stem for path in (CONFIG_DIRECTORY / "experiment").iterdir())


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiment_is_valid_and_smoke_overrides_it_in_either_order(name):
    full = load_run_settings(f"+experiment={name}")
    assert full.name == name and full.snet.pretrained == full.rnet.pretrained == (name != "demo")
    small = load_run_settings("+debug=smoke", f"+experiment={name}")
    assert small == load_run_settings(f"+experiment={name}", "+debug=smoke")
    assert small.snet.pretrained is small.rnet.pretrained is False and small.output != full.output
    assert small.snet.steps == small.rnet.steps == small.retrain.steps == 4 and small.rnet.size == (64, 64)


@pytest.mark.parametrize("name", ["lip_semi", "atr_semi", "lip_full"])
def test_paper_experiments_use_published_settings(name):
    settings = load_run_settings(f"+experiment={name}")
    for recipe in (settings.snet, settings.rnet, settings.retrain):
        assert (recipe.epochs, recipe.batch_size, recipe.optimizer, recipe.lr) == (150, 10, "sgd", 0.007)
        assert (recipe.weight_decay, recipe.zoom, recipe.dice, recipe.color) == (5e-4, (0.5, 1.5), 0, 0)
    assert compute_step_count(settings.snet, 3808, 40) == 14_280
    assert settings.data.labeled_fraction == (1 if name == "lip_full" else 0.125)


def test_custom_semi_step_count_is_bounded():
    recipe = load_run_settings("+experiment=custom_semi", "trainer.accelerator=cpu").snet
    few, many = (compute_step_count(recipe, masks, recipe.batch_size) for masks in (30, 30_000))
    assert recipe.encoder.startswith("resnet18") and 300 <= few < many <= 10_000


@pytest.mark.parametrize("path", ["/data/my images (été), 2", "2024", "C:\\it's\\=x[1]"])
def test_paths_with_special_characters_need_no_quotes(path):
    assert str(load_run_settings(f"output={path}").output) == path


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rnet.n_high=1", "rnet.n_high=1: Input should be greater than or equal to 2"),
        ("+rnet.nhigh=3", "rnet.nhigh=3: there is no such setting"),
        ("data.labeled_fraction=12.5", "data.labeled_fraction=12.5"),
        ("phase=all", "'snet', 'rnet' or 'retrain'"),
        ("snet.lr=${nothing}", "Cannot resolve"),
    ],
)
def test_validation_error_names_setting(override, message):
    with pytest.raises(UserError, match=message):
        load_run_settings(override)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "--help"], 0, "lip_semi"),
        (["run", "+experiment=custom_semi", "rounds=0"], 1, "rounds=0"),
        (["run", "+experiment=lip_smei"], 1, "lip_semi"),
        (["run", "rnet.nhigh=2"], 1, "nhigh"),
        (["predict", "input=a"], 1, "model=..."),
        (["predict", "model=a", "input=nowhere", "output=b"], 1, "nowhere does not exist"),
        (["rectify", "--help"], 0, "masks"),
        (["evaluate", "output=a"], 1, "Pass exactly one of"),
        (["export", "model=nowhere", "output=a.onnx"], 1, "There is no model at nowhere"),
    ],
)
def test_help_and_errors_import_no_torch_and_write_no_files(tmp_path, arguments, status, message):
    command = [sys.executable, "-X", "importtime", "-m", f"hgr_lightning.{arguments[0]}", *arguments[1:]]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == status and message in result.stdout + result.stderr
    assert "Traceback" not in result.stderr and " torch\n" not in result.stderr and not list(tmp_path.iterdir())


def test_slurm_launcher_asks_for_jobs_gpus():
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        launcher = compose(
            "run", ["hydra/launcher=slurm", "trainer.devices=4"], return_hydra_config=True
        ).hydra.launcher
    assert (launcher.gpus_per_node, launcher.tasks_per_node) == (4, 1) and launcher._target_.endswith("SlurmLauncher")
