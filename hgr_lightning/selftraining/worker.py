"""The execution of each kind of job on one rank."""

import time
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from hgr_lightning.distributed.protocol import Progress, ProgressHandler, Rank
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.inference.mask_files import PredictionTask, write_masks
from hgr_lightning.inference.predictor import Predictor
from hgr_lightning.inference.saliency import compute_saliency_maps
from hgr_lightning.models.feature_cache import FeatureCache
from hgr_lightning.models.rnet import RNet
from hgr_lightning.models.serialization import initialize_model, load_model
from hgr_lightning.selftraining.jobs import Job, PredictJob, SaliencyJob
from hgr_lightning.training.fit import fit_network
from hgr_lightning.training.job import TrainJob


def _predict_masks(job: PredictJob, directory: Path, rank: Rank, on_progress: ProgressHandler) -> dict[str, Any]:
    tasks = [
        PredictionTask(
            Path(sample.image),
            sample.get_mask_path(directory / "masks"),
            job.input_masks and sample.get_mask_path(job.input_masks),
        )
        for sample in job.samples
    ]
    # Whole batches are sharded and resumed, so that the masks do not depend on the world size.
    pending = [batch for batch in batched(tasks, job.batch_size) if not all(task.target.exists() for task in batch)]
    if distributed.is_initialized():
        # All ranks must list the pending batches before any of them writes a mask.
        distributed.barrier()
    shard = [task for batch in pending[rank.index :: rank.world_size] for task in batch]

    model = load_model(job.model, "rnet" if job.input_masks else "snet")
    if job.cache and isinstance(model.network, RNet):
        model.network.backbone.cache = FeatureCache(*job.cache, is_training=False)
    options = job.tta.model_dump()
    predictor = Predictor(model, device=rank.device, precision=rank.precision, batch_size=job.batch_size, **options)
    resumed_count, start_time = len(tasks) - sum(map(len, pending)), time.monotonic()
    written = write_masks(predictor, shard)
    for count, _ in enumerate(written, 1):
        if count % job.batch_size == 0:
            on_progress(Progress(min(resumed_count + count * rank.world_size, len(tasks)), len(tasks)))
    predicted_count = torch.tensor(len(shard))
    if distributed.is_initialized():
        distributed.all_reduce(predicted_count)
    return {"images": len(tasks), "predicted": int(predicted_count), "seconds": time.monotonic() - start_time}


def execute_job(job: Job, directory: Path, rank: Rank, on_progress: ProgressHandler) -> dict[str, Any]:
    """Write the job's files to `directory`, and return the stage's record."""
    if isinstance(job, TrainJob):
        return fit_network(job, directory, rank, on_progress)
    if isinstance(job, PredictJob):
        return _predict_masks(job, directory, rank, on_progress)
    if isinstance(job, SaliencyJob):
        if rank.index > 0:
            return {}
        return {"assignment": compute_saliency_maps(job.model, job.samples, job.input_masks, directory, rank.device)}
    for init_spec in job.init_specs:
        initialize_model(init_spec, LIP, (64, 64)).check_forward_pass()
    return {}
