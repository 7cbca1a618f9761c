"""The types and limits of the settings. Their defaults and meanings are in conf/."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

UnitInterval = Annotated[float, Field(ge=0, le=1)]
ImageDimension = Annotated[int, Field(ge=32, le=4096)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Precision = Literal["auto", "bf16", "float16", "float32"]
Scale = Annotated[float, Field(ge=0.25, le=4)]
Scales = Annotated[tuple[Scale, ...], Field(min_length=1)]


def _check_target(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("_target_"), str):
        raise ValueError("expected a `_target_`, such as package.module.Name")
    return config


Component = Annotated[dict[str, Any], AfterValidator(_check_target)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def select_fields(self, settings_class: type[BaseModel]) -> dict[str, Any]:
        """Return the values of the fields that `settings_class` declares."""
        return self.model_dump(include=set(settings_class.model_fields))


class DataSettings(Settings):
    name: Literal["lip", "atr", "ccp", "folder", "figures"]
    root: UserPath | None
    labeled_fraction: Annotated[float, Field(gt=0, le=1)]
    split_seed: NonNegativeInt
    unlabeled: tuple[Literal["hidden", "extra", "val", "test"], ...]
    limit: PositiveInt | None
    score_training_images: bool
    url: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    unedited_drafts: Literal["unlabeled", "train"] | None = None
    empty_masks: Literal["unlabeled", "negative"] | None = None
    train_count: PositiveInt | None = None
    val_count: PositiveInt | None = None


class Recipe(Settings):
    """The training settings of one network."""

    epochs: PositiveFloat
    steps: PositiveInt | None
    min_steps: PositiveInt
    max_steps: PositiveInt | None
    batch_size: PositiveInt
    optimizer: Literal["sgd", "adamw"]
    lr: PositiveFloat
    encoder_lr_scale: NonNegativeFloat
    weight_decay: NonNegativeFloat
    warmup: UnitInterval
    gradient_clip: PositiveFloat | None
    loss: Component | None
    dice: NonNegativeFloat
    balance: UnitInterval
    loss_stride: Annotated[int, Field(ge=1, le=4)]
    zoom: tuple[Annotated[float, Field(ge=0.1, le=4)], Annotated[float, Field(ge=0.1, le=4)]]
    color: UnitInterval

    @model_validator(mode="after")
    def _check_zoom(self) -> Self:
        if self.zoom[0] > self.zoom[1]:
            raise ValueError(f"zoom must be [minimum, maximum], got {list(self.zoom)}")
        return self


class SNetArchitecture(Settings):
    encoder: str
    width: Annotated[int, Field(ge=8, le=2048)]
    output_stride: Literal[16, 32]


class RNetArchitecture(SNetArchitecture):
    frozen: bool
    reads_mask: bool
    nodes: Literal["channels", "parts"]
    gsm: bool
    lcm: bool
    n_high: Annotated[int, Field(ge=2, le=256)]
    alpha: NonNegativeFloat
    node_size: Annotated[int, Field(ge=1, le=1024)]
    grid: Annotated[int, Field(ge=1, le=128)]


class TTASettings(Settings):
    flip: bool
    scales: Scales


class NetworkSettings(Recipe):
    pretrained: bool | str
    size: tuple[ImageDimension, ImageDimension]
    pseudo_labels: TTASettings


class SNetSettings(SNetArchitecture, NetworkSettings):
    init: str | None


class MaskNoise(Settings):
    mask_dropout: UnitInterval
    mask_errors: NonNegativeFloat


class RNetSettings(RNetArchitecture, NetworkSettings, MaskNoise):
    training_mask_scale: Scale
    views: PositiveInt | None
    cache_gb: NonNegativeFloat


class RetrainSettings(Recipe):
    masks: Literal["rectified", "raw", "none"]
    start: Literal["fresh", "snet"]
    labeled_share: Annotated[float, Field(gt=0, lt=1)] | None


class TrainerSettings(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: PositiveInt | Literal["auto"]
    backend: Literal["auto", "gloo"]
    sync_batchnorm: bool | Literal["auto"]
    precision: Precision
    batch_size: PositiveInt
    accumulate: PositiveInt
    cuda_graph: bool | Literal["auto"]
    callbacks: dict[str, Component]
    loggers: dict[str, Component]
    compile: bool | Literal["auto"]
    predict_batch_size: PositiveInt
    workers: NonNegativeInt | Literal["auto"]
    checkpoint_seconds: NonNegativeFloat
    log_every: PositiveInt
    validations: NonNegativeInt


class WandbSettings(Settings):
    mode: Literal["auto", "offline", "disabled"]
    project: str
    entity: str | None
    tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...]
    overlays: bool


class RunSettings(Settings):
    name: str
    output: UserPath
    seed: NonNegativeInt
    phase: Literal["snet", "rnet", "retrain"]
    rounds: PositiveInt
    pretrained: bool
    sized_for: Literal["auto", "cpu", "gpu"]
    drafts: NonNegativeInt
    reuse_stale_code: bool
    data: DataSettings
    snet: SNetSettings
    rnet: RNetSettings
    retrain: RetrainSettings
    trainer: TrainerSettings
    wandb: WandbSettings


class InferenceOptions(TTASettings):
    device: str
    precision: Precision
    batch_size: PositiveInt
    cuda_graph: bool


class PredictSettings(InferenceOptions):
    workers: NonNegativeInt
    model: str
    input: UserPath
    output: UserPath
    overlays: bool
    probabilities: bool
    overwrite: bool


class RectifySettings(PredictSettings):
    masks: UserPath


class EvaluateSettings(InferenceOptions):
    workers: NonNegativeInt
    model: str | None
    predictions: UserPath | None
    data: DataSettings
    split: Literal["train", "hidden", "val", "test"]
    seed: NonNegativeInt
    output: UserPath


class ExportSettings(Settings):
    model: str
    output: UserPath
