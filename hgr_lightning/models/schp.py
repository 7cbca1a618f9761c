"""Conversion of SCHP's public checkpoints to CE2P's state dict."""

import re
from pathlib import Path

import torch
from torch import Tensor

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import ATR, LIP, PASCAL_PERSON_PART, LabelSet

ARCHITECTURE = {"encoder": "resnet101s", "width": 256, "output_stride": 16}
_RELEASES = {20: (LIP, 473), 18: (ATR, 512), 7: (PASCAL_PERSON_PART, 512)}
_PREFIXES = {
    "conv1.": "encoder.backbone.conv1.0.",
    "bn1.": "encoder.backbone.conv1.1.",
    "conv2.": "encoder.backbone.conv1.3.",
    "bn2.": "encoder.backbone.conv1.4.",
    "conv3.": "encoder.backbone.conv1.6.",
    "bn3.": "encoder.backbone.bn1.",
    "layer": "encoder.backbone.layer",
    **{f"context_encoding.stages.{i}.{j + 1}.": f"context.levels.{i}.{j}." for i in range(4) for j in range(2)},
    "context_encoding.bottleneck.": "context.join.",
    **{f"edge.conv{i + 1}.": f"edge.stages.{i}." for i in range(3)},
    "edge.conv4.": "edge.detect.",
    "edge.conv5.": "edge.join.",
    "decoder.conv1.": "decoder.context.",
    "decoder.conv2.": "decoder.detail.",
    "decoder.conv3.2.": "decoder.refine.0.",
    "decoder.conv3.3.": "decoder.refine.1.",
    "decoder.conv3.": "decoder.join.",
    "decoder.conv4.": "decoder.classify.",
    "fushion.3.": "classify.",
    "fushion.": "fusion.",
}
_PREFIX = re.compile("^(" + "|".join(map(re.escape, _PREFIXES)) + ")")


def read_schp(path: Path) -> tuple[dict[str, Tensor], LabelSet, int]:
    """Return the converted weights, the label set and the side of the square input."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler's exception type depends on how the file is invalid.
        raise UserError(
            f"{path} is not an SCHP checkpoint: it is damaged, or holds pickled code, which is never run. "
            "For an hgr_lightning model, pass its directory."
        ) from None
    tensors = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else {}
    weights = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor) and not key.endswith("num_batches_tracked"):
            name = _PREFIX.sub(lambda match: _PREFIXES[match[0]], key.removeprefix("module."))
            if name.endswith(".weight") and tensor.ndim == 1:
                # InPlaceABN scales by the magnitude of its weight.
                tensor = tensor.abs() + 1e-5
                weights[name.removesuffix("weight") + "num_batches_tracked"] = torch.tensor(0)
            weights[name] = tensor.float()
    first = "encoder.backbone.conv1.0.weight"
    if first not in weights or len(weights.get("classify.weight", ())) not in _RELEASES:
        raise UserError(f"{path} is not one of SCHP's LIP, ATR or PASCAL checkpoints.")
    # SCHP reads BGR.
    weights[first] = weights[first].flip(1)
    return weights, *_RELEASES[len(weights["classify.weight"])]
