"""The jobs that workers execute. They are plain data, so the orchestrator does not import Lightning."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hgr_lightning.config.settings import TTASettings
from hgr_lightning.data.catalog import Sample
from hgr_lightning.distributed.protocol import ProgressHandler, Rank
from hgr_lightning.models.specs import CacheSpec, ModelInitSpec
from hgr_lightning.training.job import TrainJob

WORKER_MODULE = "hgr_lightning.selftraining.worker"


@dataclass(frozen=True)
class PredictJob:
    """Predicts a mask for each sample. With `input_masks`, `model` is an R-Net."""

    model: Path
    samples: Sequence[Sample]
    input_masks: Path | None
    tta: TTASettings
    batch_size: int
    cache: CacheSpec | None


@dataclass(frozen=True)
class SaliencyJob:
    """Computes an R-Net's saliency map for each sample."""

    model: Path
    samples: Sequence[Sample]
    input_masks: Path


@dataclass(frozen=True)
class ValidateModelsJob:
    """Builds and runs each network once, so that a bad encoder fails before any phase trains."""

    init_specs: Sequence[ModelInitSpec]


Job = TrainJob | PredictJob | SaliencyJob | ValidateModelsJob


def dispatch_job(job: Job, directory: Path, rank: Rank, on_progress: ProgressHandler) -> dict[str, Any]:
    """Execute `job` in a worker, whose forkserver has already imported WORKER_MODULE."""
    return import_module(WORKER_MODULE).execute_job(job, directory, rank, on_progress)
