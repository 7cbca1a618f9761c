"""The body of `evaluate`: scoring a model or a directory of masks, or writing a submission."""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hgr_lightning.config.filenames import METRICS
from hgr_lightning.config.settings import EvaluateSettings, InferenceOptions
from hgr_lightning.data.catalog import Catalog, Sample
from hgr_lightning.data.formats.registry import read_catalog
from hgr_lightning.data.history import RunHistory, find_run_directory
from hgr_lightning.data.preparation import prepare_for_evaluation
from hgr_lightning.data.splits import select_labeled_subset
from hgr_lightning.data.training_record import TrainingRecord, exclude_training_images
from hgr_lightning.data.validation import raise_if_data_errors, validate_data
from hgr_lightning.errors import UserError, raise_if_errors
from hgr_lightning.evaluation.metrics import MetricAccumulator, describe_absent_classes
from hgr_lightning.evaluation.scoring import score_masks
from hgr_lightning.imaging.images import IMAGE_SUFFIXES, read_image_size
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.mask_decoding import detect_shared_palette
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import (
    check_aspect_ratio,
    check_masks_replaceable,
    match_masks,
    read_index_mask,
    read_mask,
    resize_mask,
    write_mask,
)
from hgr_lightning.models.sources import locate_model
from hgr_lightning.reporting.charts import plot_confusion
from hgr_lightning.reporting.tables import print_scores, write_csv
from hgr_lightning.utils.files import check_no_input_overwrite, index_by_id, read_json, write_json
from hgr_lightning.utils.output_files import MANIFEST, archive_files, find_foreign_files, record_outputs
from hgr_lightning.utils.progress import create_progress_bar
from hgr_lightning.utils.threads import collect_errors, map_in_threads

logger = logging.getLogger(__name__)
OUTPUT_FILES = (METRICS, "confusion.csv", "confusion.png", "confusion.svg")


def _select_split(catalog: Catalog, settings: EvaluateSettings) -> Sequence[Sample]:
    if settings.split != "hidden":
        return catalog.require_split(settings.split)[: settings.data.limit]
    if not (hidden := select_labeled_subset(catalog.require_split("train"), settings.data)[1]):
        raise UserError("split=hidden needs the run's data.labeled_fraction, below 1, and its seed.")
    return hidden[: settings.data.limit]


def _select_samples(catalog: Catalog, settings: EvaluateSettings) -> tuple[Sequence[Sample], list[str]]:
    """Return the samples to score, as a run would split them, and the notes on that selection."""
    raise_if_data_errors(catalog.errors, None)
    model_path = locate_model(settings.model) if settings.model else None
    fingerprints = None
    if catalog.is_user_data:
        history = RunHistory.read(find_run_directory(model_path or settings.predictions or Path()))
        catalog, fingerprints = prepare_for_evaluation(catalog, settings.data, settings.split, history)
    samples = _select_split(catalog, settings)
    if model_path is None or not any(sample.mask for sample in samples):
        return samples, catalog.notes
    keep = settings.data.score_training_images or settings.split == "train" or not catalog.is_user_data
    record, fingerprints = TrainingRecord.read(model_path), fingerprints or validate_data(catalog, samples, None)
    samples, notes = exclude_training_images(samples, record, fingerprints, keep=keep)
    return samples, [*catalog.notes, *notes]


def _predict_masks(settings: EvaluateSettings, samples: Sequence[Sample], labels: LabelSet, directory: Path) -> None:
    from hgr_lightning.inference.mask_files import PredictionTask, write_masks
    from hgr_lightning.inference.parser import Parser
    from hgr_lightning.models.serialization import load_model, remap_classes

    model = load_model(str(settings.model), "snet")
    if not len(model.labels) == len(labels) == len(labels.map_class_ids(model.labels)):
        raise UserError(
            f"The model's classes ({', '.join(model.labels.names)}) are not the data's ({', '.join(labels.names)})."
        )
    if model.labels != labels:
        model = remap_classes(model, labels, model.size)
    errors: list[str] = []
    tasks = [PredictionTask(Path(sample.image), sample.get_mask_path(directory)) for sample in samples]
    written = write_masks(
        Parser(model, **settings.select_fields(InferenceOptions)), tasks, errors=errors, num_workers=settings.workers
    )
    for _ in create_progress_bar("predict", len(samples), written):
        pass
    raise_if_errors("These images cannot be read:", sorted(errors))


def _find_predictions(directory: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    errors: list[str] = []
    found = match_masks({sample.id for sample in samples}, index_by_id(directory, IMAGE_SUFFIXES, errors), errors)
    errors.extend(f"{sample.get_mask_path(directory)}: missing" for sample in samples if sample.id not in found)
    raise_if_errors("Each image of the split needs one predicted mask:", errors)
    return found


def _convert_masks(found: dict[str, Path], samples: Sequence[Sample], mask_format: MaskFormat, directory: Path) -> None:
    def convert_mask(sample: Sample) -> None:
        mask, size = read_mask(found[sample.id], mask_format), read_image_size(Path(sample.image))
        check_aspect_ratio(found[sample.id], mask.shape, size)
        write_mask(sample.get_mask_path(directory), resize_mask(mask, size), mask_format.labels)

    errors: list[str] = []
    for _ in create_progress_bar(
        "convert", len(samples), map_in_threads(collect_errors(convert_mask, errors), samples)
    ):
        pass
    raise_if_errors("These masks cannot be submitted:", sorted(errors))


def _report_metrics(accumulator: MetricAccumulator, notes: list[str], settings: EvaluateSettings) -> None:
    metrics, names, output = accumulator.to_dict(), accumulator.labels.names, settings.output
    notes = [*notes, *describe_absent_classes(metrics)]
    if archive_directory := archive_files(output, find_foreign_files(output, OUTPUT_FILES)):
        logger.info(f"The earlier result was moved to {archive_directory}")
    write_json(output / METRICS, {**metrics, "split": settings.split, "notes": notes})
    rows = [[name, *counts] for name, counts in zip(names, accumulator.confusion.tolist(), strict=True)]
    write_csv(output / "confusion.csv", ["true \\ predicted", *names, "(no label)"], rows)
    plot_confusion(accumulator.confusion, names, [output / "confusion.png", output / "confusion.svg"])
    record_outputs(output, OUTPUT_FILES)
    print_scores({settings.split: metrics}, settings.split, [*notes, f"Results: {output}"])


def _has_unrecorded_results(output: Path) -> bool:
    """Return whether `output` holds results of release 0.1.0, which recorded no checksums."""
    try:
        return not (output / MANIFEST).exists() and {"split", "miou_interval"} <= read_json(output / METRICS).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _check_outputs_replaceable(output: Path) -> None:
    foreign = [] if _has_unrecorded_results(output) else find_foreign_files(output, OUTPUT_FILES)
    if (output / "store").is_dir() and (output / METRICS).exists():
        foreign = sorted({output / METRICS, *foreign})
    heading = "These files are not unedited results of `evaluate`, and would be overwritten. Choose another `output`:"
    raise_if_errors(heading, list(map(str, foreign)))


def _check_mask_outputs(directory: Path, samples: Sequence[Sample], predictions: dict[str, Path]) -> None:
    targets = [sample.get_mask_path(directory) for sample in samples]
    inputs = (Path(name) for sample in samples for name in (sample.image, sample.mask) if name)
    check_no_input_overwrite(targets, [*inputs, *predictions.values()])
    check_masks_replaceable(targets, "Choose another `output`")


def run_evaluation(settings: EvaluateSettings) -> None:
    """Score a model or a directory of masks. For a split without ground truth, write a submission instead."""
    _check_outputs_replaceable(settings.output)
    with tempfile.TemporaryDirectory() as temporary_directory:
        catalog = read_catalog(settings.data, Path(temporary_directory))
        samples, notes = _select_samples(catalog, settings)
        is_scored = any(sample.mask for sample in samples)
        if is_scored:
            raise_if_errors("These images have no ground truth:", [s.image for s in samples if not s.mask])
        mask_directory = settings.output / ("predictions" if is_scored else "submission")
        predictions = _find_predictions(settings.predictions, samples) if settings.predictions else {}
        mask_format = detect_shared_palette(list(predictions.values()), catalog.mask_reader.mask_format)
        if settings.model:
            _check_mask_outputs(mask_directory, samples, predictions)
            _predict_masks(settings, samples, catalog.labels, mask_directory)
            predictions = {sample.id: sample.get_mask_path(mask_directory) for sample in samples}
        elif not is_scored:
            _check_mask_outputs(mask_directory, samples, predictions)
            _convert_masks(predictions, samples, mask_format, mask_directory)
        if not is_scored:
            logger.info(f"split={settings.split} has no ground truth. Its {len(samples)} masks are in {mask_directory}")
            return
        read_prediction = read_index_mask if settings.model else partial(read_mask, mask_format=mask_format)
        accumulator = score_masks(samples, catalog.mask_reader, predictions, read_prediction)
    _report_metrics(accumulator, notes, settings)
