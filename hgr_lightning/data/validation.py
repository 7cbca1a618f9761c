"""Validation and fingerprinting of a run's files before training."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from hgr_lightning.data.catalog import Catalog, MaskReader, Sample
from hgr_lightning.data.splits import Split
from hgr_lightning.errors import UserError, format_error_list, raise_if_errors
from hgr_lightning.imaging.images import read_preview
from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.imaging.mask_decoding import BINARY
from hgr_lightning.imaging.masks import check_aspect_ratio, compute_mask_digest, count_values, is_unedited_prediction
from hgr_lightning.utils.code_digest import compute_code_digest
from hgr_lightning.utils.files import compute_digest, compute_file_digest, read_json, write_text
from hgr_lightning.utils.progress import create_progress_bar
from hgr_lightning.utils.threads import collect_errors, map_in_threads

THUMBNAIL_SIDE = 8


class SampleFingerprint(NamedTuple):
    """`thumbnail` is RGB, THUMBNAIL_SIDE pixels a side. `class_ids` has one byte for each value in the mask."""

    image: str
    thumbnail: bytes
    has_ambiguous_orientation: bool
    mask: str = ""
    class_ids: bytes = b""
    is_black_and_white: bool = False
    is_prediction: bool = False

    @property
    def has_foreground(self) -> bool:
        return bool(set(self.class_ids) - {0, IGNORE})

    def serialize(self) -> str:
        return json.dumps([value.hex() if isinstance(value, bytes) else value for value in self])

    @classmethod
    def deserialize(cls, text: str) -> Self:
        fields: dict[str, Any] = dict(zip(cls._fields, json.loads(text), strict=True))
        fields.update({name: bytes.fromhex(fields[name]) for name in ("thumbnail", "class_ids")})
        return cls(**fields)


def _hash_file_stats(sample: Sample) -> str:
    """Return a digest that changes with the files. The ctime detects an edit that preserves size and mtime."""
    file_stats = []
    for name in filter(None, (sample.image, sample.mask)):
        try:
            status = Path(name).stat()
        except OSError as error:
            raise UserError(f"{name}: {error.strerror}") from None
        file_stats.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return compute_digest(file_stats)


def _compute_fingerprint(sample: Sample, mask_reader: MaskReader, errors: list[str]) -> SampleFingerprint | None:
    # Both files are read, so that an image error does not hide a mask error.
    preview = collect_errors(partial(read_preview, min_side=8 * THUMBNAIL_SIDE), errors)(Path(sample.image))
    decoded = collect_errors(mask_reader.decode_sample, errors)(sample) if sample.mask else None
    if preview is None or (sample.mask and decoded is None):
        return None
    thumbnail = cv2.resize(preview.pixels, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    image_fields = compute_file_digest(Path(sample.image)), thumbnail.tobytes(), preview.has_ambiguous_orientation
    if decoded is None:
        return SampleFingerprint(*image_fields)
    check_aspect_ratio(str(sample.mask), decoded.ids.shape, preview.size)
    return SampleFingerprint(
        *image_fields,
        mask=compute_mask_digest(decoded.ids),
        class_ids=bytes(np.flatnonzero(count_values(decoded.ids)).tolist()),
        is_black_and_white=decoded.interpretation == BINARY,
        is_prediction=str(sample.mask).lower().endswith(".png") and is_unedited_prediction(Path(str(sample.mask))),
    )


class DatasetFingerprints:
    def __init__(self, fingerprints: dict[str, SampleFingerprint], num_classes: int) -> None:
        self._fingerprints, self._num_classes = fingerprints, num_classes

    def __getitem__(self, sample: Sample) -> SampleFingerprint:
        return self._fingerprints[sample.image]

    def __contains__(self, sample: Sample) -> bool:
        return sample.image in self._fingerprints

    def hash_images(self, samples: Iterable[Sample]) -> str:
        return compute_digest([(sample.id, self[sample].image) for sample in samples])

    def hash_masks(self, samples: Iterable[Sample]) -> str:
        return compute_digest([(sample.id, self[sample].mask) for sample in samples])

    def count_masks_per_class(self, samples: Iterable[Sample]) -> list[int]:
        """Return the number of masks in which each class occurs."""
        class_ids = np.frombuffer(b"".join(self[sample].class_ids for sample in samples), np.uint8)
        return np.bincount(class_ids, minlength=256)[: self._num_classes].tolist()


def find_dataset_errors(fingerprints: DatasetFingerprints, split: Split, num_classes: int) -> list[str]:
    """Return the errors that no single file shows."""
    errors = []
    if not any(fingerprints[sample].has_foreground for sample in split.labeled):
        errors.append(f"{Path(str(split.labeled[0].mask)).parent}: the training masks have no foreground")
    samples = (*split.labeled, *split.val)
    if num_classes == 2 and (
        ignoring := [sample.mask for sample in samples if IGNORE in fingerprints[sample].class_ids]
    ):
        errors.extend(
            f"{sample.mask}: 255 could be class 1 here, but means ignore in {ignoring[0]}; save class 1 as 1"
            for sample in samples
            if fingerprints[sample].is_black_and_white
        )
    return errors


def raise_if_data_errors(errors: Sequence[str], cache_directory: Path | None) -> None:
    if cache_directory is None:
        raise_if_errors("The data cannot be used until these errors are fixed:", errors)
    elif errors:
        errors_path = cache_directory / "problems.txt"
        write_text(errors_path, "\n".join(errors) + "\n")
        raise UserError(
            format_error_list(f"The data cannot be used until these errors are fixed (also in {errors_path}):", errors)
        )


def validate_data(
    catalog: Catalog, samples: Sequence[Sample], cache_directory: Path | None, optional: Sequence[Sample] = ()
) -> DatasetFingerprints:
    """Fingerprint `samples`, and those of `optional` that are readable. `cache_directory` keeps the results."""
    cache = (
        cache_directory
        and cache_directory
        / f"{compute_digest([compute_code_digest('validation'), catalog.mask_reader.mask_format.to_key()])}.json"
    )
    cached: dict[str, str] = read_json(cache) if cache and cache.exists() else {}
    cached_count = len(cached)
    required = {sample.image: sample for sample in samples}
    by_path = {sample.image: sample for sample in optional} | required
    errors: list[str] = []

    def get_fingerprint(sample: Sample) -> SampleFingerprint | None:
        sample_errors = errors if sample.image in required else []
        if (stats_digest := collect_errors(_hash_file_stats, sample_errors)(sample)) is None:
            return None
        if stats_digest in cached:
            return SampleFingerprint.deserialize(cached[stats_digest])
        compute = partial(_compute_fingerprint, mask_reader=catalog.mask_reader, errors=sample_errors)
        if fingerprint := collect_errors(compute, sample_errors)(sample):
            cached[stats_digest] = fingerprint.serialize()
        return fingerprint

    results = create_progress_bar("check the data", len(by_path), map_in_threads(get_fingerprint, by_path.values(), 64))
    fingerprints = {path: fingerprint for path, fingerprint in zip(by_path, results, strict=True) if fingerprint}
    if cache and len(cached) > cached_count:
        write_text(cache, json.dumps(cached))
    raise_if_data_errors([*catalog.errors, *sorted(errors)], cache_directory)
    return DatasetFingerprints(fingerprints, len(catalog.labels))
