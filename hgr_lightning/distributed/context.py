"""The orchestrator processes of a run: one, or one for each rank of an external launcher (torchrun, srun)."""

import atexit
import os
import platform
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from hgr_lightning.config.settings import TrainerSettings
from hgr_lightning.distributed.protocol import Rank
from hgr_lightning.distributed.slurm import translate_srun_environment
from hgr_lightning.errors import UserError, format_error
from hgr_lightning.utils.hardware import choose_device, choose_precision

# Rank 0 can wait this long for the lock of a stage that another job is computing.
RANK_ZERO_TIMEOUT = timedelta(days=30)
# The limit of every other wait, such as for a rank that never starts.
DEFAULT_TIMEOUT = timedelta(minutes=30)


@cache
def _get_long_timeout_group() -> Any:
    """Initialize the default process group, and return the group on which ranks wait for rank 0."""
    distributed.init_process_group("gloo", timeout=DEFAULT_TIMEOUT)
    atexit.register(_destroy_process_group)
    return distributed.new_group(timeout=RANK_ZERO_TIMEOUT)


def _destroy_process_group() -> None:
    # A gloo thread that is alive at interpreter shutdown can abort the process.
    _get_long_timeout_group.cache_clear()
    distributed.destroy_process_group()


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            f"Lost the connection to another rank. Run the same command again to resume.\n"
            f"{str(error).splitlines()[0]}\n"
            "If the ranks are on several nodes and never connected, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to "
            "the network interface between them. By default, gloo can resolve the host name to a loopback address."
        ) from None


class DistributedContext:
    """The process group of the orchestrator processes. Only rank 0 takes locks, writes results and logs.

    Attributes:
        ranks: The workers that this process starts for each job.
        has_external_launcher: Whether torchrun or srun started one orchestrator process for each worker.
    """

    def __init__(self, settings: TrainerSettings) -> None:
        device = choose_device(settings.accelerator)
        self.device_type, self.precision = device.type, choose_precision(settings.precision, device)
        gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
        self.training_backend = "nccl" if gpu_count and settings.backend == "auto" else "gloo"
        os.environ.update(translate_srun_environment(os.environ))
        self.has_external_launcher = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_WORLD_SIZE" in os.environ
        if self.has_external_launcher:
            self.world_size, local_world_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
            local_indices = {int(os.environ["RANK"]): int(os.environ["LOCAL_RANK"])}
            with _translate_connection_errors():
                _get_long_timeout_group()
        else:
            self.world_size = local_world_size = (gpu_count or 1) if settings.devices == "auto" else settings.devices
            local_indices = {index: index for index in range(self.world_size)}
        devices = {index: f"cuda:{local % gpu_count}" if gpu_count else "cpu" for index, local in local_indices.items()}
        self.ranks = [Rank(i, self.world_size, local_world_size, name, self.precision) for i, name in devices.items()]
        self.is_global_zero = self.ranks[0].index == 0
        if self.training_backend == "nccl":
            self._check_gpus_distinct(gpu_count)
        if not self.is_global_zero:
            # These ranks wait inside gloo, where a Python signal handler does not run.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)

    def _check_gpus_distinct(self, gpu_count: int) -> None:
        """Raise if two ranks would share a GPU. A launcher may show each rank only its own, so UUIDs are compared."""
        own_ids = [(platform.node(), str(torch.cuda.get_device_properties(rank.device).uuid)) for rank in self.ranks]
        gpu_ids = [gpu_id for gathered in self.all_gather(own_ids) for gpu_id in gathered]
        if len(set(gpu_ids)) < len(gpu_ids):
            name = "LOCAL_WORLD_SIZE" if self.has_external_launcher else "trainer.devices"
            raise UserError(
                f"{name}={self.ranks[0].local_world_size} exceeds torch.cuda.device_count()={gpu_count}, "
                "so ranks would share a GPU."
            )

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and return its result or raise its error on every rank."""
        if not self.has_external_launcher:
            return function()
        result_and_error: list[Any] = [None, None]
        if self.is_global_zero:
            try:
                result_and_error[0] = function()
            except (UserError, OSError) as error:
                result_and_error[1] = format_error(error)
        with _translate_connection_errors():
            distributed.broadcast_object_list(result_and_error, group=_get_long_timeout_group())
        if result_and_error[1]:
            raise UserError(result_and_error[1])
        return result_and_error[0]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of each orchestrator process."""
        if not self.has_external_launcher:
            return [value]
        values = [value] * self.world_size
        with _translate_connection_errors():
            distributed.all_gather_object(values, value)
        return values
