"""Cooperation with submitit, which ignores SLURM's SIGTERM and requeues the job on a later signal."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# SLURM signals the processes of a job one by one, so a worker can die before this process gets its SIGTERM.
SIGNAL_DELAY_SECONDS = 2
REQUEUE_TIMEOUT_SECONDS = 3600


@contextmanager
def await_requeue_on_sigterm() -> Iterator[None]:
    """If the block fails after a SIGTERM under submitit, wait for the requeue instead of finishing the job.

    The same SIGTERM kills the workers. A job that then returned would count as completed, and never be requeued.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if not (callable(handler) and getattr(handler, "__module__", "").startswith("submitit.")):
        yield
        return
    received = threading.Event()

    def record_sigterm(number: int, frame: FrameType | None) -> None:
        received.set()
        handler(number, frame)

    signal.signal(signal.SIGTERM, record_sigterm)
    try:
        yield
    except Exception:
        time.sleep(SIGNAL_DELAY_SECONDS)
        if received.is_set():
            print(
                "Received SIGTERM. Waiting for the scheduler to requeue or end this job.", file=sys.stderr, flush=True
            )
            # submitit's handler for the requeue signal exits the process.
            time.sleep(REQUEUE_TIMEOUT_SECONDS)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
