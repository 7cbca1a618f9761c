"""Train a human parser from few masks and many unlabeled images."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hgr_lightning.errors import UserError

if TYPE_CHECKING:
    from hgr_lightning.commands.run import run_experiment
    from hgr_lightning.data.datamodule import HumanParsingDataModule
    from hgr_lightning.inference.parser import Parser
    from hgr_lightning.inference.rectifier import Rectifier
    from hgr_lightning.training.modules import RNetModule, SNetModule

__version__ = "0.2.0"
__all__ = ["HumanParsingDataModule", "Parser", "RNetModule", "Rectifier", "SNetModule", "UserError", "run_experiment"]

# Imported on first use, so that `--help` and configuration errors do not import torch.
_MODULE_BY_EXPORT = {
    "HumanParsingDataModule": "data.datamodule",
    "Parser": "inference.parser",
    "RNetModule": "training.modules",
    "Rectifier": "inference.rectifier",
    "SNetModule": "training.modules",
    "run_experiment": "commands.run",
}

# Without this, importing albumentations queries PyPI for its latest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
