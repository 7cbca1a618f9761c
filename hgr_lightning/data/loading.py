"""DataLoaders whose batches are a function of the step and the rank."""

import sys
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, Literal

import cv2
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from hgr_lightning.errors import UserError
from hgr_lightning.utils.threads import count_usable_cores

MAX_LOADER_WORKERS = 16


def resolve_num_workers(requested: int | Literal["auto"], device_type: str, local_world_size: int = 1) -> int:
    if requested != "auto":
        return requested
    # On a CPU, the network uses every core.
    return 0 if device_type == "cpu" else min(max(count_usable_cores() // local_world_size - 1, 1), MAX_LOADER_WORKERS)


def get_worker_start_method(num_workers: int) -> str | None:
    # With forkserver, which a rank inherits and Python defaults to, each DataLoader worker would import torch again.
    return "fork" if num_workers else None


def _suppress_connection_errors(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(error_type, error, traceback)


def initialize_loader_worker(_worker_id: int) -> None:
    cv2.setNumThreads(0)
    # The thread that shares tensors reports here if its rank exits during a transfer. The launcher names the cause.
    sys.excepthook = _suppress_connection_errors


class DistributedStepSampler(DistributedSampler):
    """Yields one rank's global example indices. The ranks' batches of one step form a contiguous range.

    Epoch e yields `batches` shifted by e times its length. As a DistributedSampler, Lightning does not replace it.
    """

    def __init__(self, batches: range, batch_size: int, rank: int, world_size: int) -> None:
        super().__init__(batches, world_size, rank, shuffle=False)  # type: ignore[arg-type]
        self.batches, self.batch_size = batches, batch_size
        self.repeats_each_epoch = False

    def __len__(self) -> int:
        return len(self.batches) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        offset = 0 if self.repeats_each_epoch else self.epoch * len(self.batches)
        for batch in self.batches:
            first_index = ((offset + batch) * self.num_replicas + self.rank) * self.batch_size
            yield from range(first_index, first_index + self.batch_size)


class _ErrorReturningDataset(Dataset):
    """Returns a UserError in place of a batch. A DataLoader would re-raise it with a traceback in its message."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitems__(self, indices: Sequence[int]) -> list[Any] | UserError:
        try:
            return [self.dataset[index] for index in indices]
        except UserError as error:
            return error


def _collate_examples(examples: list[Any] | UserError) -> Any:
    return examples if isinstance(examples, UserError) else default_collate(examples)


def create_loader(
    dataset: Dataset, sampler: DistributedStepSampler, num_workers: int, *, pin_memory: bool
) -> DataLoader:
    """Return a loader that yields a UserError instance for a batch with an unreadable file."""
    return DataLoader(
        _ErrorReturningDataset(dataset),
        batch_size=sampler.batch_size,
        sampler=sampler,
        num_workers=num_workers,
        collate_fn=_collate_examples,
        pin_memory=pin_memory,
        worker_init_fn=initialize_loader_worker,
        multiprocessing_context=get_worker_start_method(num_workers),
    )
