"""Runs whose processes are killed or terminated, or run out of disk space."""

import os
import random
import resource
import signal
import time
from contextlib import suppress
from multiprocessing import current_process
from multiprocessing.connection import Client
from multiprocessing.resource_sharer import DupFd

import pytest
import torch

from hgr_lightning import UserError, run_experiment
from hgr_lightning.data.loading import DistributedStepSampler, create_loader
from hgr_lightning.utils.files import write_atomically
from tests.helpers import Command, build_smoke_overrides, read_metrics, read_weights, wait_until

RUN = "hgr_lightning.run"
PHASES = ("snet", "rnet", "retrain")
# Each kill adds one process startup, so the default is small.
KILLS = int(os.environ.get("HGR_TEST_KILLS", "3"))
RANKS = int(os.environ.get("HGR_TEST_RANKS", "1"))
COMPILE = os.environ.get("HGR_TEST_COMPILE", "false")


def list_checkpoints(output):
    return list(output.glob("store/*/checkpoint.pt"))


def find_rank_processes(command):
    """Return the worker processes, which are the leaders of their own POSIX process groups."""
    ranks = []
    for process in command.find_descendants():
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == process.pid != command.process.pid:
                ranks.append(process)
    return ranks


def assert_checkpoint_is_valid(output):
    checkpoint = torch.load(list_checkpoints(output)[0], weights_only=True)
    assert checkpoint["step"] > 0 and all(tensor.isfinite().all() for tensor in checkpoint["network"].values())


def test_weights_are_bit_identical_after_random_kills(data_directory, tmp_path):
    steps = 8 * KILLS
    options = [f"{phase}.steps={steps}" for phase in PHASES]
    options += ["trainer.checkpoint_seconds=0", "trainer.accumulate=2", f"trainer.devices={RANKS}"]
    options += [f"trainer.compile={COMPILE}"]
    run_experiment(*build_smoke_overrides(data_directory, tmp_path / "whole", *options))
    output, rng = tmp_path / "killed", random.Random(0)

    def count_completed_steps():
        done = sum(any(output.glob(f"store/{phase}-*/done.json")) for phase in PHASES)
        try:
            return done * steps + sum(torch.load(path, weights_only=True)["step"] for path in list_checkpoints(output))
        except FileNotFoundError:
            return 0

    # Kills are spread over the run. A random delay lets them also hit prediction and scoring.
    kill_steps = sorted(rng.sample(range(1, 3 * steps - 12), KILLS))
    for kill_step in kill_steps:
        command = Command(RUN, *build_smoke_overrides(data_directory, output, *options), directory=tmp_path)
        wait_until(lambda: find_rank_processes(command))  # noqa: B023
        wait_until(lambda: count_completed_steps() >= kill_step)  # noqa: B023
        time.sleep(rng.uniform(0, 0.3))
        command.process.kill()
        assert command.wait_for_exit() == -signal.SIGKILL, command.text
    run_experiment(*build_smoke_overrides(data_directory, output, *options))
    assert read_weights(output) == read_weights(tmp_path / "whole")
    assert any('"resumed_from_step": 0' not in path.read_text() for path in output.glob("store/*net-*/done.json"))
    assert read_metrics(output)["result_id"] == read_metrics(tmp_path / "whole")["result_id"]
    assert not list(output.rglob("*.partial"))


def simulate_full_disk(command):
    for rank in find_rank_processes(command):
        rank.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda command: command.process.terminate(), "Stopped by SIGTERM"),
        (lambda command: os.killpg(command.process.pid, signal.SIGINT), "Stopped by SIGINT"),
        (lambda command: find_rank_processes(command)[1].kill(), "was killed by SIGKILL"),
        (lambda command: find_rank_processes(command)[0].terminate(), "was killed by SIGTERM"),
        (simulate_full_disk, "The disk is full"),
    ],
    ids=["SIGTERM", "Ctrl-C", "dead rank", "SIGTERM to a rank", "full disk"],
)
def test_injected_fault_exits_with_message_and_valid_checkpoint(data_directory, tmp_path, inject_fault, message):
    options = ["trainer.devices=2", "trainer.workers=1", "snet.steps=1000000", "trainer.checkpoint_seconds=0.2"]
    command = Command(RUN, *build_smoke_overrides(data_directory, tmp_path / "out", *options), directory=tmp_path)
    wait_until(lambda: list_checkpoints(tmp_path / "out"))
    inject_fault(command)
    assert command.wait_for_exit(30) != 0
    assert message in command.text and "Traceback" not in command.text, command.text
    assert_checkpoint_is_valid(tmp_path / "out")


class SharerAddressDataset:
    """Each example contains the address at which its DataLoader worker shares tensors."""

    def __getitem__(self, number):
        return DupFd(1)._id[0], torch.tensor(number)


@pytest.mark.parametrize("is_authenticated", [False, True])
def test_loader_worker_prints_no_traceback_when_rank_disconnects(capfd, is_authenticated):
    sampler = DistributedStepSampler(range(3), 1, 0, 1)
    batches = iter(create_loader(SharerAddressDataset(), sampler, 1, pin_memory=False))
    (address,), _ = next(batches)
    Client(address, authkey=current_process().authkey if is_authenticated else None).close()
    # The worker serves connections in order, so it has handled the broken one once these batches arrive.
    assert [int(number) for _, number in batches] == [1, 2]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("ranks", [1, 2])
def test_nan_loss_ends_run_and_never_reaches_checkpoint(data_directory, tmp_path, ranks):
    options = ["snet.lr=1e6", "snet.steps=1000000", "trainer.checkpoint_seconds=0", f"trainer.devices={ranks}"]
    with pytest.raises(UserError, match=r"^The loss or the weights became NaN"):
        run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", *options))
    assert_checkpoint_is_valid(tmp_path / "out")
    assert not (tmp_path / "out/model").exists()


def test_failed_write_leaves_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
