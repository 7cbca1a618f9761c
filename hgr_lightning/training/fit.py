"""The execution of a TrainJob on one rank."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from hgr_lightning.config.filenames import CURVES
from hgr_lightning.data.datamodule import HumanParsingDataModule
from hgr_lightning.data.loading import resolve_num_workers
from hgr_lightning.data.splits import partition_by_hash
from hgr_lightning.distributed.protocol import Progress, ProgressHandler, Rank
from hgr_lightning.models.feature_cache import FeatureCache
from hgr_lightning.models.serialization import initialize_model
from hgr_lightning.training.callbacks import CheckpointCallback, FiniteLossCallback, ProgressCallback
from hgr_lightning.training.checkpoints import Checkpoint, read_checkpoint
from hgr_lightning.training.compilation import configure_compilation
from hgr_lightning.training.cuda_graph import CudaGraphDDPStrategy
from hgr_lightning.training.job import TrainJob
from hgr_lightning.training.logger import CurveLogger
from hgr_lightning.training.modules import MODULE_BY_KIND, ParsingModule, StepSchedule
from hgr_lightning.utils.components import instantiate
from hgr_lightning.utils.files import write_json

MAX_CURVE_IMAGES = 500


def _silence_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
    # A 1×1 kernel has the same bytes in either memory format, although its strides differ.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


def _should_use_cuda_graph(job: TrainJob, rank: Rank) -> bool:
    # Neither the collectives of SyncBatchNorm nor the file reads of a feature cache can be captured.
    if rank.device_type != "cuda" or job.sync_batchnorm or job.cache:
        return False
    # A custom loss may read values on the host, and a replay would ignore a callback's changes to the network.
    has_user_code = bool(job.recipe.loss or job.trainer.callbacks)
    return not has_user_code if job.trainer.cuda_graph == "auto" else job.trainer.cuda_graph


def _create_module(job: TrainJob, rank: Rank, checkpoint: Checkpoint | None) -> ParsingModule:
    torch.manual_seed(job.seed)
    model = initialize_model(job.init_spec, job.data.train.mask_reader.labels, job.size)
    schedule = StepSchedule(job.steps, job.seed)
    module = MODULE_BY_KIND[model.kind](
        model, job.recipe, job.data.train, schedule=schedule, use_cuda_graph=_should_use_cuda_graph(job, rank)
    )
    if job.cache:
        module.network.backbone.cache = FeatureCache(*job.cache, is_training=True)
    if checkpoint:
        module.network.load_state_dict(checkpoint["network"])
        schedule.first_step, schedule.optimizer_state = checkpoint["step"], checkpoint["optimizer"]
        # The loaded tensors would otherwise stay in memory for the whole fit.
        checkpoint["network"], checkpoint["optimizer"] = {}, {}
    configure_compilation(module, job.trainer.compile, job.steps - schedule.first_step)
    return module


def _create_datamodule(job: TrainJob, rank: Rank, first_step: int) -> HumanParsingDataModule:
    return HumanParsingDataModule(
        replace(job.data, val=partition_by_hash(job.data.val, MAX_CURVE_IMAGES, "curve")[0]),
        seed=job.seed,
        num_workers=resolve_num_workers(job.trainer.workers, rank.device_type, rank.local_world_size),
        batches=range(first_step * job.trainer.accumulate, job.steps * job.trainer.accumulate),
        size=job.size,
        batch_size=job.recipe.batch_size,
        zoom=job.recipe.zoom,
        color=job.recipe.color,
    )


def _create_strategy(rank: Rank, use_cuda_graph: bool) -> Strategy:
    if rank.world_size == 1:
        return SingleDeviceStrategy(rank.device)
    strategy_class = CudaGraphDDPStrategy if use_cuda_graph else DDPStrategy
    return strategy_class(parallel_devices=[torch.device(rank.device)], gradient_as_bucket_view=True)


def _create_trainer(
    job: TrainJob, rank: Rank, module: ParsingModule, callbacks: list[Callback], logger: CurveLogger, directory: Path
) -> Trainer:
    # The curve's last point is the phase's own score, so the interval never divides the step count.
    val_interval = job.steps // (job.trainer.validations + 1) + 1
    validates = job.trainer.validations > 0 and val_interval < job.steps - module.completed_steps
    # With an explicit environment, Lightning neither starts ranks nor acts on SLURM's variables and signals.
    plugins: list[Any] = [TorchElasticEnvironment() if rank.world_size > 1 else LightningEnvironment()]
    if rank.precision != "float32":
        plugins.append(MixedPrecision("bf16-mixed" if rank.precision == "bf16" else "16-mixed", rank.device_type))
    return Trainer(
        accelerator=rank.device_type,
        devices=1,
        num_nodes=rank.world_size,
        strategy=_create_strategy(rank, module.use_cuda_graph),
        plugins=plugins,
        sync_batchnorm=job.sync_batchnorm,
        benchmark=rank.device_type == "cuda",
        max_epochs=1,
        accumulate_grad_batches=job.trainer.accumulate,
        val_check_interval=val_interval * job.trainer.accumulate if validates else None,
        limit_val_batches=None if validates else 0,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        logger=[logger, *instantiate(list(job.trainer.loggers.values()), job.phase)],
        log_every_n_steps=job.trainer.log_every,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        default_root_dir=directory,
    )


def fit_network(job: TrainJob, directory: Path, rank: Rank, on_progress: ProgressHandler) -> dict[str, Any]:
    """Train from the checkpoint in `directory`, if any. Write the model and its curves there, and return a record."""
    _silence_lightning()
    checkpoint = read_checkpoint(directory)
    module = _create_module(job, rank, checkpoint)
    first_step, rows = module.completed_steps, checkpoint["curves"] if checkpoint else []
    if not (checkpoint and checkpoint["is_final"]):
        user_callbacks = instantiate(list(job.trainer.callbacks.values()), job.phase)
        # The checkpoint comes last, so that it includes what the other callbacks change.
        callbacks = [
            *user_callbacks,
            FiniteLossCallback(),
            ProgressCallback(job.steps, rows, on_progress),
            CheckpointCallback(directory, job.trainer.checkpoint_seconds, rows, user_callbacks),
        ]
        logger = CurveLogger(rows, lambda new_rows: on_progress(Progress(module.completed_steps, job.steps, new_rows)))
        trainer = _create_trainer(job, rank, module, callbacks, logger, directory)
        if checkpoint:
            trainer.precision_plugin.load_state_dict(checkpoint["precision_plugin"])
            for callback, state in zip(user_callbacks, checkpoint["callbacks"], strict=True):
                callback.load_state_dict(state)
        trainer.fit(module, datamodule=_create_datamodule(job, rank, first_step))
    if rank.index == 0:
        module.model.save(directory / "model")
        write_json(directory / CURVES, rows)
    encoder = module.model.architecture["encoder"]
    return {"steps": module.completed_steps, "resumed_from_step": first_step, "encoder": encoder}
