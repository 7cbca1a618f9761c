"""Schedulers, GPUs and file systems, simulated through their documented interfaces."""

import errno
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from hydra import compose, initialize_config_dir

from hgr_lightning import UserError
from hgr_lightning.commands.app import CONFIG_DIRECTORY
from hgr_lightning.distributed.context import DistributedContext
from hgr_lightning.distributed.slurm import translate_srun_environment
from hgr_lightning.errors import format_error
from hgr_lightning.utils.files import create_lock
from hgr_lightning.utils.hardware import choose_device, choose_precision
from tests.helpers import Command, build_smoke_overrides, load_run_settings, read_metrics, wait_until


def build_srun_environment(rank, node, local_rank, tasks_per_node, task_count, node_list):
    return {
        "SLURM_JOB_ID": "123456",
        "SLURM_STEP_ID": "0",
        "SLURM_NODELIST": "not-in-this-step",
        "SLURM_NTASKS": str(task_count),
        "SLURM_STEP_NUM_TASKS": str(task_count),
        "SLURM_STEP_NODELIST": node_list,
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local_rank),
    }


def test_srun_address_and_local_size_come_from_step():
    environment = build_srun_environment(7, 2, 1, "3(x2),2", 8, "gpu[07-08,12]-ib,other[1-2]")
    variables = translate_srun_environment(environment)
    assert (
        variables.pop("MASTER_PORT") != translate_srun_environment(environment | {"SLURM_STEP_ID": "1"})["MASTER_PORT"]
    )
    assert variables == {
        "MASTER_ADDR": "gpu07-ib",
        "RANK": "7",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "2",
    }


def test_srun_tasks_on_nodes_of_unequal_size_train(data_directory, tmp_path, port):
    overrides = build_smoke_overrides(data_directory, tmp_path / "out", "phase=snet")
    commands = []
    for rank, (node, local_rank) in enumerate([(0, 0), (0, 1), (1, 0)]):
        environment = build_srun_environment(rank, node, local_rank, "2,1", 3, "127.0.0.1")
        commands.append(
            Command("hgr_lightning.run", *overrides, directory=tmp_path, MASTER_PORT=str(port), **environment)
        )
    assert [command.wait_for_exit() for command in commands] == [0, 0, 0]
    assert read_metrics(tmp_path / "out")["snet"]["steps"] == 4


def test_preempted_job_is_requeued_and_resumes(data_directory, tmp_path):
    output = tmp_path / "out"
    overrides = ("phase=snet", "snet.steps=150", "trainer.checkpoint_seconds=0", "hydra/launcher=submitit_local")
    command = Command(
        "hgr_lightning.run", "-m", *build_smoke_overrides(data_directory, output, *overrides), directory=tmp_path
    )
    try:
        wait_until(lambda: list(output.glob("store/snet-*/checkpoint.pt")))
        (job,) = (process for process in command.find_descendants() if "submitit.core._submit" in process.cmdline())
        for process in (*job.children(recursive=True), job):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_until(lambda: any("Waiting for the scheduler" in log.read_text() for log in output.rglob("*_log.err")), 30)
        time.sleep(0.1)
        job.send_signal(signal.SIGUSR2)
        assert command.wait_for_exit() == 0
    finally:
        command.kill_processes()
    assert read_metrics(next((output / "jobs").iterdir()))["snet"]["resumed_from_step"] > 0


def resolve_gpu_count(*task_overrides):
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        fixed = [override for override in task_overrides if "," not in override]
        config = compose("run", ["hydra/launcher=slurm", *fixed], return_hydra_config=True)
    config.hydra.overrides.task = list(task_overrides)
    return config.hydra.launcher.gpus_per_node


def test_slurm_launcher_requests_largest_swept_device_count():
    assert [resolve_gpu_count(f"trainer.devices={value}") for value in ("3", "2,4", "range(1,3)")] == [3, 4, 2]
    with pytest.raises(SystemExit, match=r"trainer\.devices=auto.*gpus_per_node"):
        resolve_gpu_count("trainer.devices=auto")


@pytest.fixture
def mock_gpu(monkeypatch):
    def install_mock(capability, architectures=("sm_75", "sm_80", "sm_90", "compute_90")):
        results = {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_arch_list": list(architectures),
            "get_device_name": "Some GPU",
            "get_device_properties": SimpleNamespace(uuid="own"),
            "is_bf16_supported": capability >= (8, 0),
        }
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, result in results.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, result=result, **__: result)

    return install_mock


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "float32"), ((8, 9), "bf16"), ((12, 0), "bf16")])
def test_auto_selects_supported_gpu_and_its_precision(mock_gpu, capability, precision):
    mock_gpu(capability)
    assert choose_device().type == "cuda" and choose_precision("auto", choose_device()) == precision


def test_auto_skips_gpu_without_kernels(mock_gpu):
    mock_gpu((7, 0))
    with pytest.warns(UserWarning, match=r"compute capability 7\.0"):
        assert choose_device().type == "cpu"
    with pytest.raises(UserError, match="has kernels only for sm_75"):
        choose_device("cuda")


def test_one_visible_gpu_for_each_task_is_accepted_but_shared_gpu_is_not(mock_gpu, monkeypatch):
    mock_gpu((9, 0))
    with pytest.raises(UserError, match=r"trainer\.devices=2 exceeds"):
        DistributedContext(load_run_settings("trainer.devices=2").trainer)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("hgr_lightning.distributed.context._get_long_timeout_group", lambda: None)
    monkeypatch.setattr(DistributedContext, "all_gather", lambda _, own: [own, [(own[0][0], "other")]])
    assert DistributedContext(load_run_settings().trainer).ranks[0].device == "cuda:0"


def test_file_system_without_flock_is_error_and_not_soft_lock(tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", fail_flock)
    with pytest.raises(OSError) as caught:
        create_lock(tmp_path / "lock").acquire()
    assert "does not support flock" in format_error(caught.value)
