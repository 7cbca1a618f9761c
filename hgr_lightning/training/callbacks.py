"""The callbacks of an orchestrated fit: divergence check, progress and checkpoints."""

import math
import signal
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from hgr_lightning.config.filenames import CURVES
from hgr_lightning.distributed.protocol import Progress, ProgressHandler
from hgr_lightning.errors import UserError
from hgr_lightning.training.checkpoints import write_checkpoint
from hgr_lightning.training.logger import Row
from hgr_lightning.training.modules import ParsingModule
from hgr_lightning.utils.files import write_json

# Reading the loss synchronizes with the GPU, so it is checked on a timer and not at every step.
LOSS_CHECK_INTERVAL_SECONDS = 1.0
PROGRESS_INTERVAL_SECONDS = 0.2


def _check_finite(value: torch.Tensor, module: ParsingModule) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"The loss or the weights became NaN or infinite by step {module.completed_steps}, with "
            f"lr={module.recipe.lr}. The last finite checkpoint is kept. Lower lr, or set warmup or gradient_clip."
        )


def _is_optimizer_step(trainer: Trainer, batch_index: int) -> bool:
    return (batch_index + 1) % trainer.accumulate_grad_batches == 0


class FiniteLossCallback(Callback):
    """Raises UserError if the loss becomes NaN or infinite."""

    def __init__(self) -> None:
        self.next_check_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        if time.monotonic() >= self.next_check_time:
            _check_finite(outputs["loss"], module)
            self.next_check_time = time.monotonic() + LOSS_CHECK_INTERVAL_SECONDS


class ProgressCallback(Callback):
    """Reports the step to the orchestrator, and logs the throughput of each logging interval without validation."""

    def __init__(self, total_steps: int, resumed_rows: list[Row], on_progress: ProgressHandler) -> None:
        self.total_steps, self.resumed_rows, self.on_progress = total_steps, resumed_rows, on_progress
        self.image_count, self.next_report_time = 0, 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # Lightning's SIGTERM handler would finish the step and then exit with status 0.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.interval_start_time = time.monotonic()
        self.on_progress(Progress(module.completed_steps, self.total_steps, self.resumed_rows))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        self.image_count += len(batch[0]) * trainer.world_size
        is_logged = trainer.global_step % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
        if is_logged and _is_optimizer_step(trainer, batch_index):
            # Reading the loss waits for the GPU, so that the interval covers all of its kernels.
            outputs["loss"].item()
            now = time.monotonic()
            module.log("train/photos_per_second", self.image_count / (now - self.interval_start_time))
            self.image_count, self.interval_start_time = 0, now
        if time.monotonic() >= self.next_report_time:
            self.on_progress(Progress(module.completed_steps, self.total_steps))
            self.next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self.validation_start_time = time.monotonic()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.interval_start_time += time.monotonic() - self.validation_start_time


class CheckpointCallback(Callback):
    """Saves the fit on rank 0 every `interval_seconds` and at its end, unless a weight is not finite."""

    def __init__(self, directory: Path, interval_seconds: float, rows: list[Row], callbacks: list[Callback]) -> None:
        self.directory, self.interval_seconds, self.rows, self.callbacks = directory, interval_seconds, rows, callbacks

    def _save_checkpoint(self, trainer: Trainer, module: ParsingModule, *, is_final: bool) -> None:
        if trainer.is_global_zero:
            weights = module.network.state_dict()
            _check_finite(torch.stack([tensor.float().sum() for tensor in weights.values()]).sum(), module)
            write_checkpoint(
                self.directory,
                {
                    "step": module.completed_steps,
                    "is_final": is_final,
                    "network": weights,
                    "optimizer": trainer.optimizers[0].state_dict(),
                    "precision_plugin": trainer.precision_plugin.state_dict(),
                    "callbacks": [callback.state_dict() for callback in self.callbacks],
                    "curves": self.rows,
                },
            )
            write_json(self.directory / CURVES, self.rows)
        self.next_save_time = time.monotonic() + self.interval_seconds

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.next_save_time = time.monotonic() + self.interval_seconds

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        is_due = time.monotonic() >= self.next_save_time and module.completed_steps < module.schedule.total_steps
        if is_due and _is_optimizer_step(trainer, batch_index):
            self._save_checkpoint(trainer, module, is_final=False)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save_checkpoint(trainer, module, is_final=True)
