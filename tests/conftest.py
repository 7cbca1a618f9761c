import os
import shutil
import socket
from pathlib import Path

# Tests run in parallel, and must never access an account or a model hub.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", HF_HUB_OFFLINE="1")

import pytest
from hypothesis import settings

from hgr_lightning import run_experiment
from tests.helpers import (
    LEARNING_OVERRIDES,
    build_smoke_overrides,
    create_data_directory,
    create_tiny_model,
)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    if "HGR_TEST_DATA" not in os.environ:
        pytest.skip("HGR_TEST_DATA is not set")
    return Path(os.environ["HGR_TEST_DATA"]).resolve()


@pytest.fixture
def data_directory(tmp_path):
    return create_data_directory(tmp_path / "data")


@pytest.fixture(scope="session")
def completed_run(tmp_path_factory):
    """The data directory and the output directory of a complete run. Tests must not modify them."""
    temporary_directory = tmp_path_factory.mktemp("finished")
    root = create_data_directory(temporary_directory / "data")
    run_experiment(*build_smoke_overrides(root, temporary_directory / "out", *LEARNING_OVERRIDES))
    return root, temporary_directory / "out"


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    create_tiny_model().save(path)
    return path


@pytest.fixture
def copied_run(completed_run, tmp_path):
    """A writable copy of `completed_run`."""
    return [shutil.copytree(directory, tmp_path / directory.name) for directory in completed_run]


@pytest.fixture
def port():
    """A reserved port. It stays bound with SO_REUSEADDR, so only a server that requests it explicitly gets it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
