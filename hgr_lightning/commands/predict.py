"""The `predict` command."""

from omegaconf import DictConfig

from hgr_lightning.commands.app import exit_on_user_error, validate_config
from hgr_lightning.config.settings import PredictSettings


@exit_on_user_error()
def main(config: DictConfig) -> None:
    settings = validate_config(config, PredictSettings)
    from hgr_lightning.commands.mask_command import run_mask_command

    run_mask_command(settings)
