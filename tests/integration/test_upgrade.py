"""A run directory that release 0.1.0 wrote, with that release's own code from the git history."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from hgr_lightning import predict, rectify, run_experiment
from hgr_lightning.utils.files import compute_file_digest
from tests.helpers import (
    LEARNING_OVERRIDES,
    Command,
    build_smoke_overrides,
    call_command,
    load_image,
    save_image,
)

RELEASE_COMMIT = "84b2e65"
RELEASE_SCRIPT = """
import sys
from hgr_lightning import __version__, cli, predict, rectify, run

if __name__ == "__main__":
    assert __version__ == "0.1.0"
    run.main(cli.composed("run", *sys.argv[1:]))
    common = ("input=data/images", "precision=float32")
    predict.main(cli.composed("predict", "model=out/model", "output=predicted", *common))
    rectify.main(cli.composed("rectify", "model=out/rectifier", "masks=predicted", "output=rectified", *common))
"""


def test_release_models_predict_same_masks_and_rerun_loses_nothing(data_directory, tmp_path):
    git = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE_COMMIT, "hgr_lightning", "conf"]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE_COMMIT} is not in this checkout")
    subprocess.run(["tar", "x", "-C", tmp_path], input=archive.stdout, check=True)
    (tmp_path / "release.py").write_text(RELEASE_SCRIPT)
    output = tmp_path / "out"
    overrides = build_smoke_overrides(
        data_directory, output, *LEARNING_OVERRIDES, "rnet.nodes=parts", "rnet.steps=30", "rnet.optimizer=adamw"
    )
    assert Command("release", *overrides, directory=tmp_path).wait_for_exit() == 0

    common = (f"input={data_directory}/images", "precision=float32")
    call_command(predict, f"model={output}/model", f"output={tmp_path}/new/predicted", *common)
    call_command(
        rectify, f"model={output}/rectifier", f"masks={tmp_path}/predicted", f"output={tmp_path}/new/rectified", *common
    )
    for name in ("predicted", "rectified"):
        old, new = (
            np.stack([load_image(path) for path in sorted((root / name).iterdir())])
            for root in (tmp_path, tmp_path / "new")
        )
        assert len(np.unique(old)) > 1 and np.array_equal(old, new)

    corrected = save_image(next((output / "label_next/drafts").iterdir()), np.ones((144, 96), np.uint8))
    before = {path: compute_file_digest(path) for path in output.rglob("*") if path.is_file()}
    assert not run_experiment(*overrides)["snet"]["reused"]
    for path, digest in before.items():
        stays = path == corrected or path.relative_to(output).parts[0] in ("store", ".lock")
        assert compute_file_digest(path if stays else output / "earlier/001" / path.relative_to(output)) == digest
