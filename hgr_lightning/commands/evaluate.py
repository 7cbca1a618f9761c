"""The `evaluate` command."""

from omegaconf import DictConfig

from hgr_lightning.commands.app import exit_on_user_error, validate_config
from hgr_lightning.config.settings import EvaluateSettings
from hgr_lightning.errors import UserError


@exit_on_user_error()
def main(config: DictConfig) -> None:
    settings = validate_config(config, EvaluateSettings)
    if (settings.model is None) == (settings.predictions is None):
        raise UserError("Pass exactly one of model=MODEL and predictions=DIRECTORY.")
    from hgr_lightning.commands.evaluation_command import run_evaluation

    run_evaluation(settings)
