"""The record of the images that a model was trained on, which keeps them out of its later scores."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from hgr_lightning.config.filenames import TRAINING_RECORD
from hgr_lightning.data.catalog import Sample
from hgr_lightning.data.validation import THUMBNAIL_SIDE, DatasetFingerprints
from hgr_lightning.errors import UserError, format_count
from hgr_lightning.utils.files import read_json, read_text, write_text

MAX_COLOR_DIFFERENCE = 6
# The digest of the file, the digest of the image's id, and the mean colors of its four quadrants in hexadecimal.
Entry = tuple[str, str, str]


def _hash_id(image_id: str) -> str:
    return hashlib.sha256(image_id.encode()).hexdigest()[:16]


def _create_entry(sample: Sample, fingerprints: DatasetFingerprints) -> Entry:
    thumbnail = np.frombuffer(fingerprints[sample].thumbnail, np.uint8)
    quadrants = thumbnail.reshape(2, THUMBNAIL_SIDE // 2, 2, THUMBNAIL_SIDE // 2, 3).mean((1, 3))
    return fingerprints[sample].image, _hash_id(sample.id), quadrants.astype(np.uint8).tobytes().hex()


def _select_recorded(samples: Iterable[Sample], entries: set[Entry], fingerprints: DatasetFingerprints) -> list[Sample]:
    """Select the images that were at most renamed, or at most re-encoded or resized, since they were recorded."""
    file_digests = {entry[0] for entry in entries}
    colors_by_id: dict[str, list[bytes]] = {}
    for _, id_digest, colors in entries:
        colors_by_id.setdefault(id_digest, []).append(bytes.fromhex(colors))

    def is_recorded(sample: Sample) -> bool:
        file_digest, id_digest, colors = _create_entry(sample, fingerprints)
        return file_digest in file_digests or any(
            all(abs(a - b) <= MAX_COLOR_DIFFERENCE for a, b in zip(bytes.fromhex(colors), recorded, strict=False))
            for recorded in colors_by_id.get(id_digest, ())
        )

    return list(filter(is_recorded, samples))


@dataclass(frozen=True)
class TrainingRecord:
    """Digests of a model's training images. It holds no names, paths or recognizable pixels."""

    labeled: set[Entry] = field(default_factory=set)
    pseudo_labeled: set[Entry] = field(default_factory=set)

    @classmethod
    def read(cls, model_path: Path) -> Self | None:
        """Return None if the model has no record."""
        path, id_list = model_path / TRAINING_RECORD, model_path.parent / "splits" / "labeled_ids.txt"
        if path.is_file():
            try:
                stored = read_json(path)
                return cls(*({(a, b, c) for a, b, c in stored[key]} for key in ("labeled", "pseudo_labeled")))
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{path} is damaged. Restore it, or delete it to score without it.") from None
        if model_path.name == "model" and id_list.is_file():
            # A run directory of release 0.1.0 records only the ids. An entry without colors matches by id alone.
            return cls({("", _hash_id(image_id), "") for image_id in read_text(id_list).splitlines()})
        return None

    def extend(
        self, labeled: Iterable[Sample], pseudo_labeled: Iterable[Sample], fingerprints: DatasetFingerprints
    ) -> Self:
        added = [{_create_entry(sample, fingerprints) for sample in group} for group in (labeled, pseudo_labeled)]
        return type(self)(self.labeled | added[0], self.pseudo_labeled | added[1])

    def write(self, model_directory: Path) -> None:
        write_text(model_directory / TRAINING_RECORD, json.dumps({k: sorted(v) for k, v in vars(self).items()}))


def exclude_training_images(
    samples: Sequence[Sample], record: TrainingRecord | None, fingerprints: DatasetFingerprints, *, keep: bool
) -> tuple[Sequence[Sample], list[str]]:
    """Return the samples to score a model on, and notes on those it has seen. With `keep`, they are only counted."""
    if record is None:
        return samples, ["The model has no record of its training images, so they may be among the scored images."]
    notes = []
    if trained := _select_recorded(samples, record.labeled, fingerprints):
        if not keep and len(trained) == len(samples):
            raise UserError(
                f"The model was trained on all {len(samples)} images to score. Add masks of other images, "
                "or pass data.score_training_images=true."
            )
        consequence = "so the scores are overestimated" if keep else "which are excluded from the scores"
        notes.append(
            f"The model was trained on the masks of {len(trained)} of the {len(samples)} images to score "
            f"(for example {trained[0].id}), {consequence}."
        )
        samples = samples if keep else sorted(set(samples) - set(trained))
    if seen := _select_recorded(samples, record.pseudo_labeled - record.labeled, fingerprints):
        notes.append(f"The model was trained on pseudo-labels of {format_count(len(seen), 'scored image')}.")
    return samples, notes
