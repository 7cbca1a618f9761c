"""The description of one training stage, which can be built without importing Lightning."""

from dataclasses import dataclass

from hgr_lightning.config.settings import Recipe, TrainerSettings
from hgr_lightning.data.training_data import DataSplits
from hgr_lightning.models.specs import CacheSpec, ModelInitSpec


@dataclass(frozen=True)
class TrainJob:
    """Trains one network for `steps` optimizer steps. The val data is used only for the validation curve."""

    phase: str
    init_spec: ModelInitSpec
    size: tuple[int, int]
    recipe: Recipe
    steps: int
    seed: int
    data: DataSplits
    trainer: TrainerSettings
    sync_batchnorm: bool
    cache: CacheSpec | None
