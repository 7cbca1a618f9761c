"""The values that an orchestrator process and its workers exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Progress(NamedTuple):
    """A job's progress. `rows` are the metrics that were logged since the previous message."""

    done: int
    total: int
    rows: Sequence[dict[str, float]] = ()


class WorkerFailure(NamedTuple):
    """`is_user_error` is false for a crash, which may be a consequence of another rank's failure."""

    message: str
    is_user_error: bool


@dataclass(frozen=True)
class Rank:
    """One worker's position among all workers and among those of its node, and its device."""

    index: int
    world_size: int
    local_world_size: int
    device: str
    precision: str

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]


class RendezvousSpec(NamedTuple):
    """How a job's workers form a process group: through the file `name`, or under that prefix in a TCP store."""

    name: str
    uses_tcp_store: bool
    backend: str


ProgressHandler = Callable[[Progress], None]
# Runs in each worker, and returns JSON data. The results of all local ranks are merged.
WorkerFunction = Callable[[Rank, ProgressHandler], dict[str, Any]]
