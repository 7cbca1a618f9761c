"""Selection of the labeled, unlabeled and val samples of a run."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hgr_lightning.config.settings import DataSettings
from hgr_lightning.data.catalog import Catalog, Sample
from hgr_lightning.utils.files import write_text


def _hash_id(salt: str, sample_id: str) -> bytes:
    return hashlib.sha256(f"{salt}:{sample_id}".encode()).digest()


def hash_to_integer(salt: str, sample_id: str) -> int:
    return int.from_bytes(_hash_id(salt, sample_id)[:8])


def hash_to_unit_interval(salt: str, sample_id: str) -> float:
    return hash_to_integer(salt, sample_id) / 2**64


def partition_by_hash(samples: Iterable[Sample], count: int, salt: str) -> tuple[list[Sample], list[Sample]]:
    """Return `count` samples and the rest, by a hash of each id. A smaller selection is a subset of a larger one."""
    ordered = sorted(samples, key=lambda sample: _hash_id(salt, sample.id))
    return sorted(ordered[:count]), sorted(ordered[count:])


def select_labeled_subset(train: Sequence[Sample], settings: DataSettings) -> tuple[list[Sample], list[Sample]]:
    # Rounded first, because 0.07 × 100 is just above 7 in floating point.
    count = math.ceil(round(settings.labeled_fraction * len(train), 6))
    return partition_by_hash(train, max(count, 1), f"labeled-{settings.split_seed}")


@dataclass(frozen=True)
class Split:
    """The samples of a run. `unlabeled` has no mask paths; `hidden` repeats those that have a mask, for scoring."""

    labeled: Sequence[Sample]
    unlabeled: Sequence[Sample]
    hidden: Sequence[Sample]
    val: Sequence[Sample]

    def write_ids(self, directory: Path) -> None:
        # Not val_id.txt: the benchmarks' readers look for that name anywhere below data.root, where `output` may be.
        for name, samples in vars(self).items():
            write_text(directory / f"{name}_ids.txt", "".join(f"{sample.id}\n" for sample in samples))


def create_run_split(catalog: Catalog, settings: DataSettings) -> Split:
    limit = settings.limit
    labeled, hidden = (samples[:limit] for samples in select_labeled_subset(catalog.require_split("train"), settings))
    val = catalog.require_split("val")[:limit]
    pools = {"hidden": hidden, "extra": catalog.extra[:limit], "val": val, "test": catalog.test[:limit]}
    unlabeled = {
        sample.id: sample._replace(mask=None)
        for name in sorted(settings.unlabeled, reverse=True)
        for sample in pools[name]
    }
    for sample in labeled:
        unlabeled.pop(sample.id, None)
    return Split(labeled, sorted(unlabeled.values()), hidden if "hidden" in settings.unlabeled else [], val)
