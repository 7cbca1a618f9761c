"""W&B logging: one run for each phase that a job computes."""

import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hgr_lightning.config.settings import RunSettings
from hgr_lightning.errors import UserError
from hgr_lightning.evaluation.results import PhaseResult, RunData
from hgr_lightning.imaging.masks import read_index_mask
from hgr_lightning.reporting.html_report import render_tile
from hgr_lightning.utils.files import compute_digest

logger = logging.getLogger(__name__)
# Bounds how long an unreachable server delays the start or the end of a phase. Unsent data stays on disk.
TIMEOUT_SECONDS = 20
_PATH_SETTINGS = ("output", "root", "url", "init", "pretrained")


def is_online(mode: str) -> bool:
    """Return whether `mode` allows uploading and an API key is stored. This makes no request."""
    import wandb

    return mode == "auto" and wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False)


def _redact_paths(value: Any, key: str = "") -> Any:
    """Replace the local paths in a run's settings with digests, which still tell runs apart."""
    if isinstance(value, dict):
        return {name: _redact_paths(item, name) for name, item in value.items() if name != "loggers"}
    if isinstance(value, list):
        return [_redact_paths(item, key) for item in value]
    is_path = isinstance(value, str) and (key in _PATH_SETTINGS or ("/" in value and not value.startswith("hf-hub:")))
    return f"path-{compute_digest(value)[:8]}" if is_path else value


class Tracker:
    """Logs the phases of one job. A phase's run starts at its first row, so a wholly reused phase has none."""

    def __init__(self, settings: RunSettings, *, job_name: str | None, is_enabled: bool) -> None:
        self.settings, self.job_name = settings, job_name
        is_enabled = is_enabled and os.environ.get("WANDB_MODE") != "disabled"
        self.mode = settings.wandb.mode if is_enabled else "disabled"
        self._offline_directories: list[Path] = []
        self._phase, self._round_number = "", 1
        self._run: Any = None

    def _start_run(self) -> Any:
        # A login requests metrics, and not crash reports, code, terminal output or machine details.
        os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        # On a full disk, W&B's log handler would print tracebacks after the error message.
        logging.raiseExceptions = False
        import wandb

        settings = self.settings
        name = self._phase if self._round_number == 1 else f"{self._phase}-{self._round_number}"
        try:
            online = is_online(self.mode)
            run = wandb.init(
                project=settings.wandb.project,
                entity=settings.wandb.entity,
                group=settings.name,
                job_type=self._phase,
                name=f"{name} {self.job_name}" if self.job_name else name,
                tags=settings.wandb.tags,
                config=_redact_paths(settings.model_dump(mode="json"))
                | {"phase": self._phase, "round": self._round_number},
                dir=settings.output,
                mode="online" if online else "offline",
                settings=wandb.Settings(
                    console="off",
                    disable_git=True,
                    save_code=False,
                    host="",
                    x_disable_meta=True,
                    x_disable_stats=True,
                    x_disable_machine_info=True,
                    x_save_requirements=False,
                    init_timeout=TIMEOUT_SECONDS,
                    finish_timeout=TIMEOUT_SECONDS,
                ),
            )
        except wandb.Error as error:
            if self.mode != "auto":
                raise UserError(f"W&B failed to start: {error}. Pass wandb.mode=disabled to run without it.") from None
            logger.info(f"W&B cannot be used online ({error}), so it logs offline.")
            self.mode = "offline"
            return self._start_run()
        run.define_metric("*", step_metric="step")
        if online:
            logger.info(f"W&B: {run.url}")
        else:
            self._offline_directories.append(Path(run.dir).parent)
        return run

    @contextmanager
    def track_phase(self, phase: str, round_number: int) -> Iterator[None]:
        """Send the rows that are logged inside the block to this phase's run, and finish the run afterwards."""
        self._phase, self._round_number, exit_code = phase, round_number, 1
        try:
            yield
            exit_code = 0
        finally:
            if self._run:
                self._run.finish(exit_code)
            self._run = None

    def log_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        if self.mode != "disabled":
            self._run = self._run or self._start_run()
            for row in rows:
                self._run.log(row)

    def log_phase_result(self, phase: PhaseResult, data: RunData) -> None:
        metrics = phase.metrics
        row = {f"val/{key}": metrics[key] for key in ("miou", "pixel_accuracy", "mean_accuracy")}
        row |= {f"iou/{name}": iou for name, iou in metrics["iou"].items() if iou is not None}
        row |= {f"pseudo_labels/{kind}_miou": scores["miou"] for kind, scores in phase.pseudo_label_metrics.items()}
        self.log_rows([{"step": phase.training.record["steps"], "curve/val_miou": metrics["miou"], **row}])
        if self._run and self.settings.wandb.overlays:
            import wandb

            masks = {s: read_index_mask(s.get_mask_path(phase.val_masks.mask_directory)) for s in data.examples}
            tiles = [render_tile(sample, mask, data.labels) for sample, mask in masks.items()]
            self._run.log({"overlays": [wandb.Image(tile) for tile in tiles]})

    def log_sync_command(self) -> None:
        if self._offline_directories:
            command = shlex.join(["wandb", "sync", *map(str, self._offline_directories)])
            logger.info(f"To upload the W&B logs: {command}")
