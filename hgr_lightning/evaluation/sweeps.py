"""Aggregation of a sweep's jobs over seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SEED_KEYS = ("seed", "data.split_seed")


@dataclass(frozen=True)
class SweepJob:
    """A job's overrides, and either its results or its error. `metrics` is from `RunResult.flatten_metrics`."""

    overrides: dict[str, str]
    results: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None


class Statistic(NamedTuple):
    """The mean and the sample standard deviation, which is None for a single value."""

    mean: float
    std: float | None


class SweepGroup(NamedTuple):
    """The jobs that differ only in their seeds. `values` holds one value for each grouping key."""

    values: tuple[str, ...]
    completed_count: int
    metrics: dict[str, Statistic]


class SweepResult(NamedTuple):
    jobs: Sequence[SweepJob]
    swept_keys: list[str]
    grouping_keys: list[str]
    metric_names: list[str]
    groups: list[SweepGroup]


def _aggregate_group(values: tuple[str, ...], jobs: Sequence[SweepJob], metric_names: Sequence[str]) -> SweepGroup:
    samples = {name: [job.metrics[name] for job in jobs if name in job.metrics] for name in metric_names}
    metrics = {
        name: Statistic(statistics.fmean(sample), statistics.stdev(sample) if len(sample) > 1 else None)
        for name, sample in samples.items()
        if sample
    }
    return SweepGroup(values, sum(job.error is None for job in jobs), metrics)


def aggregate_jobs(jobs: Sequence[SweepJob]) -> SweepResult:
    """Group `jobs` by every swept key but the seeds, in order of first occurrence."""
    keys = dict.fromkeys(key for job in jobs for key in job.overrides)
    swept_keys = [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]
    grouping_keys = [key for key in swept_keys if key not in SEED_KEYS]
    # Each phase's mIoU comes first.
    names = dict.fromkeys(name for job in jobs for name in job.metrics)
    metric_names = sorted(names, key=lambda name: name.partition("_")[2] != "miou")
    jobs_by_values: dict[tuple[str, ...], list[SweepJob]] = {}
    for job in jobs:
        jobs_by_values.setdefault(tuple(job.overrides.get(key, "") for key in grouping_keys), []).append(job)
    groups = [_aggregate_group(values, members, metric_names) for values, members in jobs_by_values.items()]
    return SweepResult(jobs, swept_keys, grouping_keys, metric_names, groups)
