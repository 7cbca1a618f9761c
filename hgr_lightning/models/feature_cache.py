"""An on-disk cache of a frozen encoder's features, keyed by a hash of the input pixels."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from hgr_lightning.utils.files import write_atomically


class FeatureCache:
    """A cache of at most `gigabytes`, in a `directory` that belongs to one set of encoder weights and one precision.

    Training reads each entry hundreds of times and prediction once, so only training evicts: first the entries of
    prediction, and then those of earlier training runs that it has not used.
    """

    def __init__(self, directory: Path, gigabytes: float, *, is_training: bool) -> None:
        self.train_directory, self.predict_directory = directory / "train", directory / "predict"
        self.is_training = is_training
        self.used_names: set[str] = set()
        entries = []
        for path in directory.glob("*/*.safetensors"):
            # Another rank may evict or promote an entry at any time.
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((path.parent == self.train_directory, status.st_mtime, status.st_size, path))
        self.free_bytes = gigabytes * 1e9 - sum(size for _, _, size, _ in entries)
        self.eviction_stack = [(path, size) for _, _, size, path in sorted(entries, reverse=True) if is_training]

    def _read_entry(self, name: str) -> list[Tensor] | None:
        train_path = self.train_directory / name
        for path in (train_path, self.predict_directory / name):
            with suppress(FileNotFoundError):
                content = path.read_bytes()
                if self.is_training:
                    train_path.parent.mkdir(exist_ok=True)
                    # The modification time orders the entries for eviction by later runs.
                    os.utime(path.replace(train_path))
                    self.used_names.add(name)
                return [stage for _, stage in sorted(load(content).items())]
        return None

    def _reserve_bytes(self, byte_count: int) -> bool:
        while self.free_bytes < byte_count and self.eviction_stack:
            path, size = self.eviction_stack.pop()
            with suppress(FileNotFoundError):
                if path.name not in self.used_names:
                    path.unlink()
                    self.free_bytes += size
        if fits := self.free_bytes >= byte_count:
            self.free_bytes -= byte_count
        return fits

    def _get_or_compute(self, image: Tensor, compute: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        pixel_digest = hashlib.sha256(str(image.shape).encode() + image.cpu().numpy().tobytes()).hexdigest()[:32]
        name = f"{pixel_digest}.safetensors"
        if (stages := self._read_entry(name)) is not None:
            return [stage.to(image.device) for stage in stages]
        # Computed one image at a time, so that the features do not depend on the rest of the batch.
        stages = [stage[0].permute(1, 2, 0).contiguous() for stage in compute(image[None])]
        content = save({str(index): stage for index, stage in enumerate(stages)})
        if self._reserve_bytes(len(content)):
            with write_atomically(
                (self.train_directory if self.is_training else self.predict_directory) / name
            ) as temporary_path:
                temporary_path.write_bytes(content)
        return stages

    @torch.compiler.disable
    def __call__(self, images: Tensor, compute: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        stages = zip(*[self._get_or_compute(image, compute) for image in images], strict=True)
        # CPU bf16 autocast cannot stack float16 tensors.
        with torch.autocast(images.device.type, enabled=False):
            return [torch.stack(stage).permute(0, 3, 1, 2) for stage in stages]
