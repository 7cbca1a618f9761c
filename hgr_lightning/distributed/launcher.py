"""Runs a function in new worker processes, and kills all of them when one fails or the orchestrator stops."""

import atexit
import multiprocessing
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from hgr_lightning.distributed.context import DistributedContext
from hgr_lightning.distributed.protocol import (
    Progress,
    ProgressHandler,
    Rank,
    RendezvousSpec,
    WorkerFailure,
    WorkerFunction,
)
from hgr_lightning.distributed.worker_process import run_worker_process
from hgr_lightning.errors import UserError
from hgr_lightning.utils.threads import limit_openmp_spinning

# Interval of the all_gather of worker statuses. It bounds the time to detect a failed worker or node.
POLL_INTERVAL_SECONDS = 0.3

Message = Progress | WorkerFailure | dict[str, Any]


class _Worker(NamedTuple):
    rank: Rank
    process: Any


def _kill_process(pid: int) -> None:
    """Kill a process or, if `pid` is negative, a POSIX process group."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


@cache
def start_forkserver(preloaded_module: str) -> None:
    """Start the server that workers fork from. It imports `preloaded_module` once for all of them."""
    limit_openmp_spinning()
    # glibc otherwise unmaps each freed large tensor, and the next one costs a page fault for every 4 kB.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 30))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 31))
    # CUDA cannot be used after a fork. With this, calling torch.cuda.is_available() in the server does not start it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload([preloaded_module])
    # The server inherits SIG_IGN, so a Ctrl-C during its imports prints no traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, handler)
    # The server would otherwise outlive this process by the seconds that its imports or its shutdown take.
    atexit.register(_kill_process, forkserver._forkserver._forkserver_pid)  # type: ignore[attr-defined]


def _receive_message(connection: Connection, worker: _Worker) -> Message:
    """Return the pending message, or a failure if the worker exited without one."""
    with suppress(EOFError):
        if connection.poll():
            return connection.recv()
    worker.process.join(1)
    code = worker.process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
    message = f"Rank {worker.rank.index} {cause}.{hint} Run the same command again to resume."
    return WorkerFailure(message, is_user_error=True)


def _poll_workers(running: dict[Any, _Worker], timeout_seconds: float) -> Iterator[Message]:
    """Yield messages until the timeout. A worker is removed from `running` with its result or failure."""
    deadline = time.monotonic() + timeout_seconds
    while running and (remaining := deadline - time.monotonic()) > 0:
        # A dead worker's DataLoader processes keep its pipe open, so its sentinel is polled too.
        sentinels = {worker.process.sentinel: connection for connection, worker in running.items()}
        for connection in {sentinels.get(source, source) for source in wait([*running, *sentinels], remaining)}:
            message = _receive_message(connection, running[connection])
            if not isinstance(message, Progress):
                del running[connection]
            yield message


def _supervise_workers(
    workers: dict[Connection, _Worker], context: DistributedContext, on_progress: ProgressHandler
) -> dict[str, Any]:
    """Wait for the workers of all nodes. Every orchestrator process returns, or raises, in the same iteration."""
    running, had_failures = dict(workers), False
    local_failures: list[WorkerFailure] = []
    result: dict[str, Any] = {}
    while True:
        for message in _poll_workers(running, POLL_INTERVAL_SECONDS):
            if isinstance(message, Progress):
                on_progress(message)
            elif isinstance(message, WorkerFailure):
                local_failures.append(message)
            else:
                result |= message
        statuses = context.all_gather((len(running), local_failures))
        is_finished = not any(running_count for running_count, _ in statuses)
        failures = [failure for _, node_failures in statuses for failure in node_failures]
        # The first failure to arrive can be a consequence of another, so wait one more iteration for the cause.
        if failures and (is_finished or had_failures):
            raise UserError(max(failures, key=lambda failure: failure.is_user_error).message)
        if is_finished:
            return result
        had_failures = bool(failures)


def run_in_workers(
    function: WorkerFunction, context: DistributedContext, backend: str, on_progress: ProgressHandler
) -> dict[str, Any]:
    """Run the picklable `function` on each of `context.ranks`, and return the merged results."""
    process_context = multiprocessing.get_context("forkserver")
    workers: dict[Connection, _Worker] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        name = context.run_on_rank_zero(lambda: f"{temporary_directory}/{uuid.uuid4().hex}")
        rendezvous = RendezvousSpec(name, context.has_external_launcher, backend)
        try:
            for rank in context.ranks:
                receiver, sender = process_context.Pipe(duplex=False)
                process = process_context.Process(target=run_worker_process, args=(function, rank, rendezvous, sender))
                process.start()
                sender.close()
                workers[receiver] = _Worker(rank, process)
            return _supervise_workers(workers, context, on_progress)
        finally:
            for connection, (_, process) in workers.items():
                _kill_process(-process.pid)
                process.kill()
                process.join()
                connection.close()
