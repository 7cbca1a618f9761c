"""Image decoding in worker processes. Threads cannot saturate a GPU, because Pillow holds the GIL to copy pixels."""

import mmap
import pickle
from collections.abc import Callable, Iterator, Sequence

import cv2
from torch.utils.data import DataLoader, Dataset

PREFETCH_FACTOR = 2


class _ChunkDataset[Item](Dataset):
    """Writes each chunk's results to anonymous shared memory: a pipe is too slow, and Docker's /dev/shm too small."""

    def __init__(
        self, function: Callable[[Item], object], chunks: list[Sequence[Item]], buffers: list[mmap.mmap]
    ) -> None:
        self.function, self.chunks, self.buffers = function, chunks, buffers

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> int:
        cv2.setNumThreads(0)
        buffer_index = index % len(self.buffers)
        self.buffers[buffer_index].seek(0)
        pickle.dump([self.function(item) for item in self.chunks[index]], self.buffers[buffer_index], protocol=5)
        return buffer_index


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, chunk_size: int, result_bytes: int, num_workers: int
) -> Iterator[Result]:
    """Map in order, in forked processes. `result_bytes` is an upper bound on the size of one pickled result."""
    # One buffer for each chunk in flight, and one for the chunk that is being read.
    buffers = [mmap.mmap(-1, chunk_size * result_bytes) for _ in range(PREFETCH_FACTOR * num_workers + 1)]
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    for buffer_index in DataLoader(
        _ChunkDataset(function, chunks, buffers),
        batch_size=None,
        num_workers=num_workers,
        prefetch_factor=PREFETCH_FACTOR,
        multiprocessing_context="fork",
    ):
        yield from pickle.loads(buffers[buffer_index])
