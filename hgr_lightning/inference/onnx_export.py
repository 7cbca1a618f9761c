"""ONNX export of a parser, verified with ONNX Runtime before the file is kept."""

import json
import logging
import warnings
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from hgr_lightning.errors import UserError
from hgr_lightning.models.folding import fold_batch_norm
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.serialization import ModelBundle
from hgr_lightning.utils.files import write_atomically

# Relative to the largest logit.
TOLERANCE = 1e-3


class _UpsampledNetwork(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return upsample(self.network(images), images.shape[1:3])


def _create_probe_batch(batch: int, size: tuple[int, int]) -> np.ndarray:
    """Return upsampled noise, whose statistics are closer to real images than those of white noise."""
    noise = np.random.default_rng(batch).integers(0, 256, (batch, 12, 12, 3), dtype=np.uint8)
    return np.stack([cv2.resize(image, size[::-1]) for image in noise])


def export_onnx(model: ModelBundle, path: Path) -> float:
    """Export an S-Net, and return the largest difference between torch's and ONNX Runtime's logits."""
    graph = _UpsampledNetwork(model.network).eval().requires_grad_(False)
    # The probes' batch sizes differ from the traced one, which verifies that the batch dimension is dynamic.
    probes = [_create_probe_batch(batch, model.size) for batch in (1, 3)]
    expected = [graph(torch.from_numpy(probe)).numpy() for probe in probes]
    fold_batch_norm(graph)
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            (torch.from_numpy(_create_probe_batch(2, model.size)),),
            input_names=["photos"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    exported = program.model_proto
    # The exporter records each operation's source file, with its local path.
    for node in exported.graph.node:
        del node.metadata_props[:]
    config = model.build_config()
    preprocessing = {key: value for key, value in config["preprocessing"].items() if key not in ("mean", "std")}
    metadata = {
        "format_version": config["format_version"],
        "labels": config["labels"] | {"colors": model.labels.palette[: len(model.labels)].tolist()},
        "preprocessing": preprocessing | {"layout": "NHWC", "dtype": "uint8", "normalisation": "in the graph"},
    }
    onnx.helper.set_model_props(exported, {key: json.dumps(value) for key, value in metadata.items()})

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(exported.SerializeToString())
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        results = np.concatenate([session.run(None, {"photos": probe})[0] for probe in probes])
        difference = float(np.abs(results - np.concatenate(expected)).max())
        if not difference <= TOLERANCE * max(1.0, float(np.abs(results).max())):
            raise UserError(f"ONNX Runtime's logits differ from torch's by {difference:.2g}; nothing was written.")
    return difference
