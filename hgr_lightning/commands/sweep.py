"""Hydra multirun: a results directory and a record for each job, and the summary at the end."""

import filecmp
import logging
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from hgr_lightning.commands.app import PATH_KEYS, WEIGHT_KEYS, exit_on_user_error
from hgr_lightning.config.settings import RunSettings
from hgr_lightning.utils.files import compute_digest, read_json, write_json

if TYPE_CHECKING:
    from hgr_lightning.evaluation.results import RunResult

logger = logging.getLogger(__name__)
JOB_RECORD = "job.json"
MAX_JOB_NAME_LENGTH = 120


def _parse_overrides(overrides: list[str]) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}


def get_job_directory(settings: RunSettings, overrides: list[str]) -> Path:
    """Return a job's results directory, which is the same in any sweep. Its name holds no local path."""
    omitted_keys = {*PATH_KEYS, *WEIGHT_KEYS, "experiment", "debug"}
    named = [f"{k}={v}" for k, v in _parse_overrides(overrides).items() if k not in omitted_keys and "/" not in v]
    # Hydra's grammar would read a comma in this path as another sweep. Swept settings are usually typed last.
    name = re.sub(r"[^\w.=-]+", "_", ",".join(named), flags=re.ASCII)[-MAX_JOB_NAME_LENGTH:].lstrip(".-") or "job"
    digest = compute_digest(settings.model_dump(mode="json", exclude={"output"}))
    return settings.output / "jobs" / f"{name}-{digest[:6]}"


def record_success(directory: Path, overrides: list[str], results_directory: Path, result: "RunResult") -> None:
    fields = {"results": str(results_directory), "metrics": result.flatten_metrics(), "notes": result.notes}
    write_json(directory / JOB_RECORD, {"overrides": _parse_overrides(overrides), **fields})


def record_failure(directory: Path, overrides: list[str], message: str) -> None:
    write_json(directory / JOB_RECORD, {"overrides": _parse_overrides(overrides), "error": message})


def _update_latest_copy(source: Path, target: Path) -> None:
    """Replace `target` only if it is an unedited copy of some sweep's file."""
    originals = source.parent.parent.glob(f"*/{source.name}")
    if target.exists() and not any(filecmp.cmp(original, target, shallow=False) for original in originals):
        logger.info(f"{target} was not written by a sweep, or was edited, so it is kept.")
        return
    target.unlink(missing_ok=True)
    if source.exists():
        shutil.copyfile(source, target)


def summarize_sweep(sweep_directory: Path) -> int:
    """Report the recorded jobs, and return the number that failed."""
    from hgr_lightning.evaluation.sweeps import SweepJob, aggregate_jobs
    from hgr_lightning.reporting.sweep_report import SWEEP_FILES, report_sweep

    paths = sorted(sweep_directory.glob(f"*/{JOB_RECORD}"), key=lambda path: path.parent.name.zfill(9))
    jobs = [SweepJob(**read_json(path)) for path in paths]
    report_sweep(aggregate_jobs(jobs), sweep_directory)
    # Each sweep keeps its own files, and `output` has copies of the latest.
    if sweep_directory.parent.name == "sweeps":
        for name in SWEEP_FILES:
            _update_latest_copy(sweep_directory / name, sweep_directory.parent.parent / name)
    return sum(job.error is not None for job in jobs)


class SweepSummary(Callback):
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        with exit_on_user_error():
            failed_count = summarize_sweep(Path(config.hydra.sweep.dir))
        if failed_count:
            raise SystemExit(
                f"Error: {failed_count} of the sweep's jobs failed. Run the same command again to retry them."
            )
