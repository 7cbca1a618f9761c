"""Publishing of a run's results to its results directory."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from hgr_lightning.config.filenames import CARD, METRICS, RANKING
from hgr_lightning.config.settings import RunSettings
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.training_record import TrainingRecord
from hgr_lightning.evaluation.results import RunResult, StageResult
from hgr_lightning.imaging.masks import compute_mask_digest, is_unedited_prediction, read_index_mask
from hgr_lightning.reporting.html_report import render_model_card, render_report
from hgr_lightning.reporting.tables import write_csv
from hgr_lightning.utils.files import (
    PARTIAL_SUFFIX,
    create_lock,
    read_json,
    walk_files,
    write_atomically,
    write_json,
    write_text,
)
from hgr_lightning.utils.output_files import archive_files, find_foreign_files, record_outputs

LABEL_NEXT = "label_next"
RANKING_CSV, DRAFTS = f"{LABEL_NEXT}/ranking.csv", f"{LABEL_NEXT}/drafts"
_DIRECTORIES = ("model", "rectifier", "splits")
_FILES = ("report.html", "config.yaml", METRICS, RANKING_CSV)
PUBLISHED_NAMES = (*_DIRECTORIES, *_FILES, LABEL_NEXT)


def _read_published_id(directory: Path) -> str | None:
    try:
        return read_json(directory / METRICS)["result_id"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _list_unedited_drafts(directory: Path) -> list[Path]:
    paths = walk_files(directory / DRAFTS) if (directory / DRAFTS).is_dir() else ()
    return [path for path in paths if is_unedited_prediction(path)]


def _archive_previous_results(directory: Path, result_id: str) -> Path | None:
    """Archive a different result, or else the files that the user edited. Corrected drafts always stay in place."""
    if _read_published_id(directory) == result_id:
        return archive_files(directory, find_foreign_files(directory, _FILES))
    existing = [directory / name for name in (*_DIRECTORIES, *_FILES) if (directory / name).exists()]
    return archive_files(directory, [*existing, *_list_unedited_drafts(directory)])


def _create_directory_if_missing(target: Path, write_contents: Callable[[Path], Any]) -> None:
    """Create `target` atomically. An existing directory is kept, because the user may have added files to it."""
    if not target.exists():
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", target.parent) as temporary_directory:
            write_contents(Path(temporary_directory, target.name))
            Path(temporary_directory, target.name).rename(target)


def _publish_model(target: Path, training: StageResult, card: str, record: TrainingRecord | None = None) -> None:
    def write_contents(directory: Path) -> None:
        shutil.copytree(training.model_directory, directory)
        write_text(directory / CARD, card)
        if record:
            record.write(directory)

    _create_directory_if_missing(target, write_contents)


def _publish_drafts(ranking: StageResult, masks: StageResult, settings: RunSettings, directory: Path) -> None:
    rows = read_json(ranking.directory / RANKING)
    write_csv(
        directory / RANKING_CSV,
        ["rank", "photo", "disagreement"],
        [(position, name, round(fraction, 4)) for position, (name, fraction) in enumerate(rows, 1)],
    )
    file_names = [f"{name}.png" for name, _ in rows]
    sources = {directory / DRAFTS / name: masks.mask_directory / name for name in file_names[: settings.drafts]}
    RunHistory({compute_mask_digest(read_index_mask(path)) for path in sources.values()}).merge_into(settings.output)
    unrequested = {directory / DRAFTS / name for name in file_names[settings.drafts :]}
    for draft in unrequested.intersection(_list_unedited_drafts(directory)):
        draft.unlink()
    for draft, source in sources.items():
        if not draft.exists():
            with write_atomically(draft) as temporary_path:
                shutil.copyfile(source, temporary_path)


def publish_results(result: RunResult, record: TrainingRecord, settings: RunSettings, directory: Path) -> Path | None:
    """Write a run's results to `directory`. Return the directory that earlier files were archived to, if any."""
    metrics, report, selected = result.build_metrics(), render_report(result, settings), result.selected_phase
    with create_lock(directory / ".lock"):
        archive_directory = _archive_previous_results(directory, metrics["result_id"])
        for partial_directory in directory.glob(f".*{PARTIAL_SUFFIX}/"):
            shutil.rmtree(partial_directory, ignore_errors=True)
        card = render_model_card(result, selected, settings)
        _publish_model(directory / "model", result.phases[selected].training, card, record)
        if rnet := result.phases.get("rnet"):
            _publish_model(directory / "rectifier", rnet.training, render_model_card(result, "rnet", settings))
            if rnet.ranking and rnet.pseudo_labels:
                _publish_drafts(rnet.ranking, rnet.pseudo_labels, settings, directory)
        _create_directory_if_missing(directory / "splits", result.data.split.write_ids)
        write_text(directory / "report.html", report)
        config = yaml.safe_dump(settings.model_dump(mode="json"), allow_unicode=True, sort_keys=False)
        write_text(directory / "config.yaml", config)
        write_json(directory / METRICS, metrics)
        record_outputs(directory, [name for name in _FILES if (directory / name).exists()])
    return archive_directory
