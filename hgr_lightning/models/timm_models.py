"""Resolution of timm model names, and creation of timm models with their weights."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from hgr_lightning.errors import UserError, format_cause
from hgr_lightning.models.layers import IMAGENET_STATISTICS, ChannelStatistics
from hgr_lightning.utils.file_types import describe_wrong_file_type

HUB_PREFIX = "hf-hub:"
# The classification and pooling layers of timm's models, which no feature map passes through.
_HEAD_MODULES = ("fc", "head", "head_dist", "classifier", "fc_norm", "attn_pool")


@dataclass(frozen=True)
class EncoderSpec:
    """A timm model and its initial weights.

    Attributes:
        name: A name in timm's registry, with an optional pretrained tag.
        statistics: The normalization of its input.
        options: Constructor arguments that a Hub repository specifies.
        pretrained: False for random weights, True to download them, or the path of a weights file.
        hub_name: The `hf-hub:` name to download from, in place of `name`.
    """

    name: str
    statistics: ChannelStatistics = IMAGENET_STATISTICS
    options: dict[str, Any] = field(default_factory=dict)
    pretrained: bool | str = False
    hub_name: str | None = None

    @property
    def architecture(self) -> str:
        return self.name.split(".")[0]

    def __post_init__(self) -> None:
        if not timm.is_model(self.architecture):
            raise UserError(
                f"encoder={self.name!r} is not a timm model. Examples: resnet50.a1_in1k, convnext_tiny.fb_in22k, "
                f"vit_small_patch14_dinov2.lvd142m, {HUB_PREFIX}owner/name."
            )


def _resolve_hub_encoder(hub_name: str, pretrained: bool | str) -> EncoderSpec:
    try:
        config, architecture, options = timm.models.load_model_config_from_hf(hub_name.removeprefix(HUB_PREFIX))
    except Exception as error:  # timm passes on the errors of its HTTP client and its JSON parser.
        raise UserError(f"encoder={hub_name} has no readable timm config.json: {format_cause(error)}") from None
    if config.get("fixed_input_size"):
        options = {"img_size": list(config["input_size"][1:])} | options
    options.pop("num_classes", None)
    mean, std = (tuple(config.get(key, default)) for key, default in IMAGENET_STATISTICS._asdict().items())
    return EncoderSpec(architecture, ChannelStatistics(mean, std), options, pretrained, hub_name)


def resolve_encoder(name: str, pretrained: bool | str = False) -> EncoderSpec:
    """Look up the architecture and the normalization of a timm name or an `hf-hub:` name."""
    if name.startswith(HUB_PREFIX):
        return _resolve_hub_encoder(name, pretrained)
    spec = EncoderSpec(name, pretrained=pretrained)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"encoder={name!r} has an unknown pretrained tag: {error}") from None
    return (
        EncoderSpec(name, ChannelStatistics(tuple(config.mean), tuple(config.std)), {}, pretrained) if config else spec
    )


def get_dynamic_size_options(spec: EncoderSpec) -> dict[str, bool]:
    """Return the constructor arguments that let a model take any input size. Empty if it has none."""
    model_class = inspect.get_annotations(timm.models.model_entrypoint(spec.architecture)).get("return")
    parameters = inspect.signature(model_class).parameters if isinstance(model_class, type) else {}
    if "strict_img_size" in parameters:
        return {"strict_img_size": False}
    return {"dynamic_img_size": True} if "dynamic_img_size" in parameters else {}


def _load_weights_file(model: nn.Module, name: str, path: Path) -> None:
    """Load strictly, apart from the classifier. timm's own loader leaves missing tensors random."""
    if not path.is_file():
        raise UserError(f"pretrained={path} is not a file.")
    if description := describe_wrong_file_type(path):
        raise UserError(f"{path} is {description}.")
    try:
        weights = timm.models.load_state_dict(str(path))
        if isinstance(model, VisionTransformer):
            weights = checkpoint_filter_fn(weights, model)
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except Exception as error:  # timm passes on the errors of its file readers.
        raise UserError(f"{path} does not hold timm's weights for {name}: {format_cause(error)}") from None
    for problem, keys in (("lacks", missing), ("has an unexpected", unexpected)):
        if keys := [key for key in keys if key.split(".")[0] not in _HEAD_MODULES]:
            raise UserError(
                f"{path} does not hold timm's weights for {name}: it {problem} tensor {keys[0]} ({len(keys)} in all)."
            )


def _download_model(spec: EncoderSpec, options: dict[str, Any]) -> nn.Module:
    try:
        return timm.create_model(spec.hub_name or spec.name, pretrained=True, **options)
    except Exception as error:  # timm passes on the errors of its HTTP client.
        repository = spec.hub_name.removeprefix(HUB_PREFIX) if spec.hub_name else f"timm/{spec.name}"
        raise UserError(
            f"Could not load the pretrained encoder {spec.hub_name or spec.name}: {format_cause(error)}\n"
            f"Download model.safetensors from https://huggingface.co/{repository} and pass "
            "snet.pretrained=FILE or rnet.pretrained=FILE. pretrained=false starts from random weights."
        ) from None


def create_timm_model(spec: EncoderSpec, *, features_only: bool = False, **options: Any) -> nn.Module:
    """Create the model of `spec` without a classifier, with the weights that `spec.pretrained` names."""
    options = spec.options | options
    head_options: dict[str, Any] = {"features_only": True} if features_only else {"num_classes": 0}
    if spec.pretrained is True:
        return _download_model(spec, options | head_options)
    # A tag can set the input size. A saved model must still load if timm drops its tag.
    name = spec.name if timm.is_model_pretrained(spec.name) else spec.architecture
    if spec.pretrained is False:
        return timm.create_model(name, **options | head_options)
    model = timm.create_model(name, **options, num_classes=0)
    _load_weights_file(model, spec.name, Path(spec.pretrained))
    if not features_only:
        return model
    # Feature wrappers rename tensors, so the validated weights are passed through timm's own loader.
    weights: dict[str, Tensor] = model.state_dict()
    return timm.create_model(name, True, pretrained_cfg_overlay={"state_dict": weights}, **options | head_options)
