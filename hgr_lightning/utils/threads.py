"""Thread-parallel mapping with a bounded number of pending results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hgr_lightning.errors import UserError

# Each thread may hold a decoded image of hundreds of megabytes.
MAX_THREADS = 8
# With libgomp's default of 300,000, waiting threads take CPU time from the awaited one on a busy machine.
OPENMP_SPIN_COUNT = 1_000


def count_usable_cores() -> int:
    """Return the size of the CPU affinity mask, which on a cluster is smaller than the machine's core count."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_openmp_spinning() -> None:
    """Set the spin count for later imports of torch, unless the environment already says how threads wait."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int = 16
) -> Iterator[Result]:
    """Map in order. Unlike `Executor.map`, it reads at most `buffer_size` items ahead."""
    pool = ThreadPoolExecutor(min(count_usable_cores(), MAX_THREADS))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > buffer_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def collect_errors[Item, Result](
    function: Callable[[Item], Result], errors: list[str]
) -> Callable[[Item], Result | None]:
    """Wrap `function`, so that a UserError is appended to `errors` and the call returns None."""

    def call_and_collect(item: Item) -> Result | None:
        try:
            return function(item)
        except UserError as error:
            errors.append(str(error))
            return None

    return call_and_collect
