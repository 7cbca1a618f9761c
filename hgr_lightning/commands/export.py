"""The `export` command."""

import logging

from omegaconf import DictConfig

from hgr_lightning.commands.app import exit_on_user_error, validate_config
from hgr_lightning.config.settings import ExportSettings
from hgr_lightning.errors import UserError
from hgr_lightning.models.sources import list_model_files, locate_model
from hgr_lightning.utils.files import check_no_input_overwrite

logger = logging.getLogger(__name__)


@exit_on_user_error()
def main(config: DictConfig) -> None:
    settings = validate_config(config, ExportSettings)
    source = locate_model(settings.model)
    check_no_input_overwrite([settings.output], list_model_files(source))
    if settings.output.suffix.lower() != ".onnx" or settings.output.is_dir():
        raise UserError(f"output={settings.output} must be a file whose name ends in .onnx.")
    from hgr_lightning.inference.onnx_export import export_onnx
    from hgr_lightning.models.serialization import load_model

    difference = export_onnx(load_model(source, "snet"), settings.output)
    logger.info(f"Wrote {settings.output}. ONNX Runtime's logits are within {difference:.1e} of torch's.")
