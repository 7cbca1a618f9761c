"""The lifetime of one worker process."""

import multiprocessing
import os
import signal
import threading
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
from torch import distributed

from hgr_lightning.distributed.protocol import Rank, RendezvousSpec, WorkerFailure, WorkerFunction
from hgr_lightning.errors import UserError, format_error
from hgr_lightning.utils.threads import count_usable_cores

# A rank that hangs without exiting fails the others after this long.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


def _exit_when_parent_exits() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _init_process_group(rank: Rank, rendezvous: RendezvousSpec) -> None:
    store: distributed.Store
    if rendezvous.uses_tcp_store:
        # The launcher's store is already listening, whereas another process could take a free port before rank 0.
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = distributed.PrefixStore(
            rendezvous.name, distributed.TCPStore(address, port, timeout=COLLECTIVE_TIMEOUT)
        )
    else:
        store = distributed.FileStore(rendezvous.name, rank.world_size)
        store.set_timeout(COLLECTIVE_TIMEOUT)
    # Each worker describes itself as a one-device node, so nodes may differ in size and ranks may see only their GPU.
    os.environ.update(RANK=str(rank.index), WORLD_SIZE=str(rank.world_size), LOCAL_RANK="0", GROUP_RANK=str(rank.index))
    distributed.init_process_group(
        rendezvous.backend, timeout=COLLECTIVE_TIMEOUT, world_size=rank.world_size, rank=rank.index, store=store
    )


def initialize_worker(rank: Rank, rendezvous: RendezvousSpec) -> None:
    """Select the rank's device and thread count, and join the process group."""
    if rank.device_type == "cuda":
        torch.cuda.set_device(rank.device)
    if rank.local_world_size > 1:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), count_usable_cores() // rank.local_world_size)))
    if rank.world_size > 1:
        _init_process_group(rank, rendezvous)


def run_worker_process(
    function: WorkerFunction, rank: Rank, rendezvous: RendezvousSpec, connection: Connection
) -> None:
    """Run `function`, and send its progress and then its result or failure through `connection`."""
    # With its own POSIX process group, a worker can be killed together with its DataLoader processes.
    os.setpgid(0, 0)
    parent_monitor = threading.Thread(target=_exit_when_parent_exits, daemon=True)
    parent_monitor.start()
    try:
        initialize_worker(rank, rendezvous)
        connection.send(function(rank, connection.send if rank.index == 0 else lambda _: None))
    except (UserError, OSError) as error:
        connection.send(WorkerFailure(format_error(error), is_user_error=True))
    except Exception:
        connection.send(WorkerFailure(f"Rank {rank.index} failed:\n{traceback.format_exc()}", is_user_error=False))
    # Wait to be killed once all ranks have finished. Exiting earlier would break a collective that is in progress.
    parent_monitor.join()
