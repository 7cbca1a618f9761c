"""Creation, saving and loading of a network together with its labels and preprocessing."""

import re
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveFloat, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from hgr_lightning import __version__
from hgr_lightning.config.filenames import CONFIG, WEIGHTS
from hgr_lightning.config.settings import ImageDimension, RNetArchitecture, SNetArchitecture
from hgr_lightning.errors import UserError, format_cause
from hgr_lightning.imaging.geometry import Size
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.models import schp
from hgr_lightning.models.ce2p import CE2P
from hgr_lightning.models.layers import ChannelStatistics
from hgr_lightning.models.rnet import RNet
from hgr_lightning.models.sources import locate_model
from hgr_lightning.models.specs import ModelInitSpec
from hgr_lightning.models.timm_models import EncoderSpec, resolve_encoder
from hgr_lightning.utils.files import read_json, write_atomically, write_json

# Version 2 renames tensors, and is the first in which the mean and std can differ from ImageNet's.
FORMAT_VERSION = 2
_FORMAT_1_RENAMES = {
    ".pool.look.": ".pool.appearance_projection.",
    ".pool.place.": ".pool.position_projection.",
    ".pool.identity": ".pool.class_embedding",
    ".lcm.guess.": ".lcm.auxiliary_head.",
    ".lcm.send.": ".lcm.output_projection.",
    ".adjacency.links": ".adjacency.edge_logits",
}
_NETWORKS: dict[str, type[CE2P] | type[RNet]] = {"snet": CE2P, "rnet": RNet}
_ARCHITECTURES: dict[str, type[SNetArchitecture]] = {"snet": SNetArchitecture, "rnet": RNetArchitecture}
_DESCRIPTIONS = {"snet": "a parser (a run's model/)", "rnet": "a rectifier (a run's rectifier/)"}


@dataclass(frozen=True)
class ModelBundle:
    """A network with its kind ("snet" or "rnet"), architecture settings, classes, input size and encoder."""

    kind: str
    architecture: dict[str, Any]
    labels: LabelSet
    size: Size
    encoder: EncoderSpec
    network: CE2P | RNet

    def build_config(self) -> dict[str, Any]:
        """Return the contents of config.json."""
        return {
            "format_version": FORMAT_VERSION,
            "written_by": f"hgr_lightning {__version__}",
            "kind": self.kind,
            "architecture": self.architecture,
            "encoder_options": self.encoder.options,
            "labels": self.labels.to_dict(),
            "preprocessing": {
                "size": self.size,
                "resize": "letterbox",
                "padding": "black",
                "channels": "RGB",
                **self.encoder.statistics._asdict(),
            },
        }

    def save(self, directory: Path) -> None:
        # Cloned, because safetensors rejects the shared tensors of an encoder that reuses a layer.
        weights = {name: tensor.cpu().contiguous().clone() for name, tensor in self.network.state_dict().items()}
        with write_atomically(directory / WEIGHTS) as temporary_path:
            temporary_path.write_bytes(save(weights))
        write_json(directory / CONFIG, self.build_config())

    @torch.no_grad()
    def check_forward_pass(self) -> None:
        """Switch the network to eval mode, and raise UserError if it cannot process an image."""
        inputs = [torch.zeros(1, *self.size, 3), torch.zeros(1, *self.size, dtype=torch.uint8)]
        try:
            self.network.eval()(*inputs[: 1 if self.kind == "snet" else 2])
        except Exception as error:  # Each timm model has its own constraints and exception types.
            cause = format_cause(error)
            raise UserError(f"{self.kind}.encoder={self.encoder.name} is not supported: {cause}") from None


class _Preprocessing(BaseModel):
    size: tuple[ImageDimension, ImageDimension]
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _build_model(
    kind: str, architecture: dict[str, Any], labels: LabelSet, size: Size, encoder: EncoderSpec
) -> ModelBundle:
    arguments: dict[str, Any] = architecture | {"encoder": encoder}
    network = _NETWORKS[kind](num_classes=len(labels), **arguments)
    return ModelBundle(kind, architecture | {"encoder": encoder.name}, labels, size, encoder, network)


def create_model(
    kind: str, architecture: dict[str, Any], labels: LabelSet, size: Size, pretrained: bool | str = False
) -> ModelBundle:
    """Create a new model. `pretrained` is True to download the encoder's weights, or the path of a weights file."""
    return _build_model(kind, architecture, labels, size, resolve_encoder(architecture["encoder"], pretrained))


def _restore_model(
    kind: str,
    architecture: dict[str, Any],
    labels: LabelSet,
    size: Size,
    encoder: EncoderSpec,
    weights: dict[str, Tensor],
) -> ModelBundle:
    # The random initialization must not advance the caller's RNG.
    with torch.random.fork_rng(devices=[]):
        model = _build_model(kind, architecture, labels, size, encoder)
    model.network.load_state_dict(weights)
    model.network.eval()
    return model


def _migrate_format_1(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the R-Net's tensors from format 1 to format 2."""
    pattern = re.compile("|".join(map(re.escape, _FORMAT_1_RENAMES)))
    return {
        pattern.sub(lambda match: _FORMAT_1_RENAMES[match[0]], name) if name.startswith("cascade.") else name: tensor
        for name, tensor in weights.items()
    }


def _read_model(path: Path) -> ModelBundle:
    if path.is_file():
        weights, labels, side = schp.read_schp(path)
        encoder = EncoderSpec(str(schp.ARCHITECTURE["encoder"]))
        return _restore_model("snet", schp.ARCHITECTURE, labels, (side, side), encoder, weights)
    config = read_json(path / CONFIG)
    if config["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has model format {config['format_version']}. Upgrade hgr_lightning to read it.")
    # Validated before anything is allocated, because the file is untrusted.
    preprocessing = _Preprocessing.model_validate(config["preprocessing"])
    architecture = _ARCHITECTURES[config["kind"]].model_validate(config["architecture"]).model_dump()
    options = config.get("encoder_options", {})
    if reserved := [key for key in options if re.search("pretrained|checkpoint|cache|device", key)]:
        raise UserError(f"{path / CONFIG}: encoder_options may describe only the architecture, but has {reserved[0]}.")
    encoder = EncoderSpec(architecture["encoder"], ChannelStatistics(preprocessing.mean, preprocessing.std), options)
    weights = load_file(path / WEIGHTS)
    if config["format_version"] == 1:
        weights = _migrate_format_1(weights)
    labels = LabelSet.from_dict(config["labels"])
    return _restore_model(config["kind"], architecture, labels, preprocessing.size, encoder, weights)


def load_model(source: str | Path, kind: str) -> ModelBundle:
    """Load a model of `kind` from a model directory, a Hub id or an SCHP checkpoint."""
    path = locate_model(source)
    try:
        model = _read_model(path)
    except UserError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        field_name = ".".join(map(str, first["loc"]))
        raise UserError(f"{path / CONFIG}: {field_name}={reprlib.repr(first['input'])}: {first['msg']}.") from None
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = format_cause(f"{type(error).__name__}: {error}")
        raise UserError(f"{path} is damaged, or is not a model that hgr_lightning reads ({cause}).") from None
    if model.kind != kind:
        raise UserError(f"{path} is {_DESCRIPTIONS[model.kind]}, but {_DESCRIPTIONS[kind]} is needed here.")
    return model


def remap_classes(source: ModelBundle, labels: LabelSet, size: Size) -> ModelBundle:
    """Return an S-Net for `labels` with the weights of `source`. Classes that it does not name are initialized anew."""
    model = _build_model("snet", source.architecture, labels, size, replace(source.encoder, pretrained=False))
    initial_weights, weights = model.network.state_dict(), source.network.state_dict()
    source_ids = labels.map_class_ids(source.labels)
    for name in (f"{layer}.{tensor}" for layer in CE2P.CLASSIFIER_NAMES for tensor in ("weight", "bias")):
        initial_weights[name][list(source_ids)] = weights[name][list(source_ids.values())]
        weights[name] = initial_weights[name]
    model.network.load_state_dict(weights)
    return model


def initialize_model(init_spec: ModelInitSpec, labels: LabelSet, size: Size) -> ModelBundle:
    """Return the model that training starts from."""
    if init_spec.model:
        return remap_classes(load_model(init_spec.model, "snet"), labels, size)
    return create_model(init_spec.kind, init_spec.architecture, labels, size, init_spec.pretrained)
