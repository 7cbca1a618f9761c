"""A sweep's printed table, CSV files and chart."""

import logging
from pathlib import Path

from hgr_lightning.evaluation.sweeps import Statistic, SweepResult
from hgr_lightning.reporting.charts import plot_sweep
from hgr_lightning.reporting.tables import PHASE_TITLES, print_table, write_csv

logger = logging.getLogger(__name__)
JOBS_CSV, SUMMARY_CSV, CHART = SWEEP_FILES = ("sweep.csv", "sweep_summary.csv", "sweep.png")


def _format_statistic(statistic: Statistic | None) -> str | None:
    if statistic is None:
        return None
    return f"{statistic.mean:.2f}" + ("" if statistic.std is None else f" ± {statistic.std:.2f}")


def _write_jobs_csv(sweep: SweepResult, path: Path) -> None:
    miou_names = [f"{phase}_miou" for phase in PHASE_TITLES]
    other_names = [name for name in sweep.metric_names if name not in miou_names]
    rows = (
        [
            *map(job.overrides.get, sweep.swept_keys),
            *map(job.metrics.get, miou_names),
            job.results if job.error is None else f"failed: {job.error.splitlines()[0]}",
            *map(job.metrics.get, other_names),
        ]
        for job in sweep.jobs
    )
    write_csv(path, [*sweep.swept_keys, *miou_names, "results", *other_names], rows)


def _write_summary_csv(sweep: SweepResult, path: Path) -> None:
    columns = [f"{name}_{statistic}" for name in sweep.metric_names for statistic in Statistic._fields]
    rows = (
        [
            *group.values,
            group.completed_count,
            *(value for name in sweep.metric_names for value in group.metrics.get(name, (None, None))),
        ]
        for group in sweep.groups
    )
    write_csv(path, [*sweep.grouping_keys, "seeds", *columns], rows)


def report_sweep(sweep: SweepResult, directory: Path) -> None:
    """Print the summary, and write SWEEP_FILES to `directory`. There is no chart if every job failed."""
    phases = [phase for phase in PHASE_TITLES if f"{phase}_miou" in sweep.metric_names]
    rows = [
        [*group.values, group.completed_count, *(_format_statistic(group.metrics.get(f"{p}_miou")) for p in phases)]
        for group in sweep.groups
    ]
    header = [*sweep.grouping_keys, "Seeds", *(PHASE_TITLES[phase] for phase in phases)]
    print_table(header, rows, title="Val mIoU: mean ± standard deviation over seeds")
    for note in dict.fromkeys(note for job in sweep.jobs for note in job.notes):
        logger.info(note)
    _write_jobs_csv(sweep, directory / JOBS_CSV)
    _write_summary_csv(sweep, directory / SUMMARY_CSV)
    if phases:
        plot_sweep(sweep, phases, directory / CHART)
    logger.info(f"Tables and chart: {directory}")
