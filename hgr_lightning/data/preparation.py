"""From a catalog to the checked split that a run or an evaluation uses."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hgr_lightning.config.settings import DataSettings
from hgr_lightning.data.annotations import select_annotations
from hgr_lightning.data.catalog import Catalog, Sample
from hgr_lightning.data.duplicates import find_copies
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.splits import Split, create_run_split
from hgr_lightning.data.validation import DatasetFingerprints, find_dataset_errors, raise_if_data_errors, validate_data
from hgr_lightning.errors import UserError, format_count


class PreparedData(NamedTuple):
    catalog: Catalog
    split: Split
    fingerprints: DatasetFingerprints
    notes: list[str]


def _describe_copies(copies: dict[Sample, Sample]) -> str:
    copy, original = next(iter(copies.items()))
    count = format_count(len(copies), "image")
    return f"{count} that a val or test image duplicates (for example {copy.id}, a copy of {original.id})"


def _list_held_out(catalog: Catalog, fingerprints: DatasetFingerprints) -> list[Sample]:
    return [sample for sample in (*catalog.val, *catalog.unscored, *catalog.test) if sample in fingerprints]


def _drop_copies(catalog: Catalog, fingerprints: DatasetFingerprints) -> Catalog:
    training_images = [sample for sample in (*catalog.train, *catalog.extra) if sample in fingerprints]
    if not (copies := find_copies(training_images, _list_held_out(catalog, fingerprints), fingerprints)):
        return catalog
    train, extra = ([sample for sample in split if sample not in copies] for split in (catalog.train, catalog.extra))
    note = f"Dropped from training: {_describe_copies(copies)}."
    return replace(catalog, train=train, extra=extra, notes=[*catalog.notes, note])


def _prepare_user_catalog(
    catalog: Catalog, settings: DataSettings, cache_directory: Path | None, history: RunHistory
) -> tuple[Catalog, DatasetFingerprints]:
    """Check a user's directory, and keep only real annotations and images that duplicate no held-out one."""
    extra = catalog.extra[: settings.limit] if "extra" in settings.unlabeled else []
    test = [sample._replace(mask=None) for sample in catalog.test[: settings.limit]]
    required = [*extra, *catalog.train, *catalog.val, *(test if "test" in settings.unlabeled else [])]
    fingerprints = validate_data(catalog, required, cache_directory, optional=test)
    return _drop_copies(select_annotations(catalog, fingerprints, settings, history), fingerprints), fingerprints


def prepare_for_evaluation(
    catalog: Catalog, settings: DataSettings, split: str, history: RunHistory
) -> tuple[Catalog, DatasetFingerprints]:
    """Apply a run's selection of annotations to one split of a user's directory, reading no more than that needs."""
    if split == "test" or (split == "val" and catalog.val):
        samples = catalog.require_split(split)
        fingerprints = validate_data(catalog, samples, None)
        if all(sample.mask for sample in samples):
            selected = select_annotations(replace(catalog, train=[], val=samples), fingerprints, settings, history)
            catalog = replace(selected, test=selected.val)
        return catalog, fingerprints
    return _prepare_user_catalog(replace(catalog, extra=[]), settings, None, history)


def prepare_data(
    catalog: Catalog, settings: DataSettings, cache_directory: Path | None, history: RunHistory
) -> PreparedData:
    """Check the files of a run, and split them. A benchmark's split stays as published."""
    if catalog.is_user_data:
        catalog, fingerprints = _prepare_user_catalog(catalog, settings, cache_directory, history)
        if not catalog.train:
            raise UserError(
                " ".join(["No annotated mask is left to train on; at least two are needed.", *catalog.notes])
            )
        split, notes = create_run_split(catalog, settings), list(catalog.notes)
    else:
        if not (catalog.train and catalog.val):
            raise_if_data_errors(catalog.errors, cache_directory)
        split, notes = create_run_split(catalog, settings), list(catalog.notes)
        test = [sample._replace(mask=None) for sample in catalog.test[: settings.limit]]
        required = [*split.unlabeled, *split.hidden, *split.labeled, *split.val]
        fingerprints = validate_data(catalog, required, cache_directory, optional=test)
        held_out = _list_held_out(catalog, fingerprints)
        # A transductive run uses held-out images on purpose, and has its own note.
        held_out_paths = {sample.image for sample in held_out}
        training_images = [s for s in (*split.labeled, *split.unlabeled) if s.image not in held_out_paths]
        if copies := find_copies(training_images, held_out, fingerprints):
            notes.append(f"The published split trains on {_describe_copies(copies)}.")
    raise_if_data_errors(find_dataset_errors(fingerprints, split, len(catalog.labels)), cache_directory)
    return PreparedData(catalog, split, fingerprints, notes)
