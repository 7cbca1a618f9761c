"""The `run` command, and its Python equivalent.

The training code is imported after the settings are validated, so that a configuration error does not import torch.
"""

import math
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from hgr_lightning.commands.app import compose_config, exit_on_user_error, validate_run_config
from hgr_lightning.distributed.preemption import await_requeue_on_sigterm
from hgr_lightning.errors import UserError, format_error
from hgr_lightning.utils.progress import configure_logging


def run_experiment(*overrides: str) -> dict[str, Any]:
    """Run a whole experiment, as `python -m hgr_lightning.run` does.

    Args:
        overrides: The command's arguments, such as "+experiment=demo" and "seed=1".

    Returns:
        The contents of the run's metrics.json.
    """
    configure_logging()
    try:
        config = compose_config("run", *overrides)
    except HydraException as error:
        raise UserError(str(error)) from None
    settings = validate_run_config(config)
    from hgr_lightning.selftraining.runner import run_self_training

    return run_self_training(settings, settings.output).result.build_metrics()


def _run_sweep_job(config: DictConfig) -> float:
    """Run one job of a sweep. A failure is recorded and returns NaN, so that the other jobs still run."""
    from hgr_lightning.commands.sweep import get_job_directory, record_failure, record_success

    hydra = HydraConfig.get()
    record_directory, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
    try:
        settings = validate_run_config(config)
        from hgr_lightning.selftraining.runner import run_self_training

        results_directory = get_job_directory(settings, overrides)
        with await_requeue_on_sigterm():
            result = run_self_training(settings, results_directory, job_name=results_directory.name).result
    except (UserError, OSError) as error:
        print(f"Error: {format_error(error)}", file=sys.stderr)
        record_failure(record_directory, overrides, format_error(error))
        return math.nan
    record_success(record_directory, overrides, results_directory, result)
    return result.final_miou


def main(config: DictConfig) -> float:
    """Run the command, and return the val mIoU of the last phase for Hydra's sweepers to maximize."""
    with exit_on_user_error():
        if HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run_sweep_job(config)
        settings = validate_run_config(config)
        from hgr_lightning.selftraining.runner import run_self_training

        return run_self_training(settings, settings.output).result.final_miou
