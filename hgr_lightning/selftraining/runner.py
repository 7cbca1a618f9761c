"""One run, from its settings to its results directory."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hgr_lightning.config.settings import RunSettings
from hgr_lightning.data.formats.registry import read_catalog
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.preparation import prepare_data
from hgr_lightning.data.training_record import TrainingRecord, exclude_training_images
from hgr_lightning.data.validation import DatasetFingerprints
from hgr_lightning.distributed.context import DistributedContext
from hgr_lightning.distributed.launcher import start_forkserver
from hgr_lightning.errors import UserError, format_count
from hgr_lightning.evaluation.results import RunData, RunResult
from hgr_lightning.models.sources import locate_model
from hgr_lightning.reporting.tables import print_classes, print_scores
from hgr_lightning.reporting.tracking import Tracker
from hgr_lightning.selftraining.jobs import WORKER_MODULE
from hgr_lightning.selftraining.orchestrator import SelfTrainingOrchestrator
from hgr_lightning.selftraining.publishing import PUBLISHED_NAMES, publish_results
from hgr_lightning.selftraining.stage_cache import StageCache
from hgr_lightning.selftraining.stages import StageRunner
from hgr_lightning.utils.code_digest import compute_component_digest

logger = logging.getLogger(__name__)


class CompletedRun(NamedTuple):
    """`stages` lets a study compute further stages in the same cache."""

    result: RunResult
    stages: StageRunner


def _check_inputs_not_replaced(settings: RunSettings, results_directory: Path) -> None:
    published = [(results_directory / name).resolve() for name in PUBLISHED_NAMES]
    for key, value in (("snet.init", settings.snet.init), ("data.root", settings.data.root)):
        if value and any(map(Path(value).resolve().is_relative_to, published)):
            raise UserError(f"This run would replace {key}={value} with its own result. Choose another `output`.")


def _read_initial_record(settings: RunSettings) -> TrainingRecord | None:
    """Return the record of what `snet.init` was trained on, or None if it has none."""
    return TrainingRecord.read(locate_model(settings.snet.init)) if settings.snet.init else TrainingRecord()


def _prepare_run_data(settings: RunSettings, cache_root: Path) -> tuple[RunData, DatasetFingerprints]:
    history, catalog = RunHistory.read(settings.output), read_catalog(settings.data, cache_root)
    catalog, split, fingerprints, notes = prepare_data(catalog, settings.data, cache_root / "checks", history)
    history.merge_into(settings.output)
    keep = settings.data.score_training_images or not catalog.is_user_data
    val, init_notes = exclude_training_images(split.val, _read_initial_record(settings), fingerprints, keep=keep)
    notes += [f"snet.init: {note}" for note in init_notes]
    if "val" in settings.data.unlabeled:
        notes.append("Transductive: the val images, but not their masks, were unlabeled training data.")
    if reoriented := [sample for sample in (*split.labeled, *val) if fingerprints[sample].has_ambiguous_orientation]:
        notes.append(
            f"An EXIF orientation turns or mirrors {format_count(len(reoriented), 'labeled image')} without changing "
            f"the size (for example {reoriented[0].id}). Masks must match the upright image; check them in report.html."
        )
    if settings.data.limit:
        notes.append(f"data.limit={settings.data.limit} truncates each set, so the scores are not representative.")
    return RunData(catalog.mask_reader, replace(split, val=val), notes, reoriented), fingerprints


def _log_data(data: RunData, fingerprints: DatasetFingerprints, *, is_verbose: bool) -> None:
    split = data.split
    logger.info(f"{len(split.labeled)} labeled, {len(split.unlabeled)} unlabeled and {len(split.val)} val images.")
    if is_verbose:
        print_classes(data.labels, *map(fingerprints.count_masks_per_class, (split.labeled, split.val)))
        for note in data.notes:
            logger.info(note)


def _publish_run(run: CompletedRun, results_directory: Path, *, is_verbose: bool) -> None:
    result, settings, split = run.result, run.stages.settings, run.result.data.split
    uses_pseudo_labels = result.selected_phase == "retrain" and settings.retrain.masks != "none"
    record = _read_initial_record(settings) or TrainingRecord()
    record = record.extend(split.labeled, split.unlabeled if uses_pseudo_labels else [], run.stages.fingerprints)
    archive_directory = publish_results(result, record, settings, results_directory)
    if is_verbose:
        print_scores({name: phase.metrics for name, phase in result.phases.items()}, "val", result.collect_notes())
    if archive_directory:
        logger.info(f"The earlier result was moved to {archive_directory}")
    logger.info(f"Results: {results_directory / 'report.html'}, with the model beside it")


def run_self_training(settings: RunSettings, results_directory: Path, job_name: str | None = None) -> CompletedRun:
    """Run and publish an experiment. A sweep job has a `job_name`, and leaves the tables to the sweep's summary."""
    _check_inputs_not_replaced(settings, results_directory)
    # Fails before any training if a `_target_` cannot be imported.
    compute_component_digest(settings.model_dump())
    context = DistributedContext(settings.trainer)
    cache = StageCache(settings.output / "store", context, reuse_stale_code=settings.reuse_stale_code)
    # Started here, so that its imports overlap the data validation.
    start_forkserver(WORKER_MODULE)
    data, fingerprints = context.run_on_rank_zero(lambda: _prepare_run_data(settings, cache.root))
    if context.is_global_zero:
        _log_data(data, fingerprints, is_verbose=job_name is None)
    tracker = Tracker(settings, job_name=job_name, is_enabled=context.is_global_zero)
    stages = StageRunner(settings, cache, data, fingerprints, tracker.log_rows)
    run = CompletedRun(SelfTrainingOrchestrator(stages, tracker).run(), stages)
    context.run_on_rank_zero(lambda: _publish_run(run, results_directory, is_verbose=job_name is None))
    tracker.log_sync_command()
    return run
