"""A trained R-Net's gradient maps, as in the paper, and its grouping of classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from hgr_lightning.data.catalog import Sample
from hgr_lightning.imaging.geometry import Letterbox
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.masks import read_index_mask
from hgr_lightning.models.serialization import load_model
from hgr_lightning.utils.files import write_atomically


def _normalize_saliency(gradient: np.ndarray) -> np.ndarray:
    smoothed = cv2.GaussianBlur(gradient, (0, 0), max(gradient.shape) / 80)
    return (255 * (smoothed / max(np.percentile(smoothed, 99.5), 1e-30)).clip(0, 1)).astype(np.uint8)


def compute_saliency_maps(
    model_directory: Path, samples: Sequence[Sample], input_masks: Path, output_directory: Path, device: str
) -> list[list[float]] | None:
    """Write N.png for sample N. Return GSM's C_agg averaged over the samples, or None without a GSM."""
    model = load_model(model_directory, "rnet")
    network: Any = model.network.requires_grad_(False).to(device)
    assignments = []
    for index, sample in enumerate(samples):
        image, input_mask = read_image(sample.image), read_index_mask(sample.get_mask_path(input_masks))
        box = Letterbox((image.shape[0], image.shape[1]), model.size)
        pixels = torch.tensor(box.transform_image(image)[None], device=device).float().requires_grad_()
        output = network.forward_all_heads(pixels, torch.tensor(box.transform_mask(input_mask)[None], device=device))
        # The gradient of the predicted classes' log-probabilities with respect to the input pixels.
        output.logits.log_softmax(1).amax(1).sum().backward()
        assert pixels.grad is not None
        saliency = _normalize_saliency(pixels.grad[0].norm(dim=-1)[box.window].cpu().numpy())
        with write_atomically(output_directory / f"{index}.png") as temporary_path:
            Image.fromarray(saliency).save(temporary_path, "PNG")
        if output.graph:
            assignments.append(output.graph.assignment[0].detach())
    return torch.stack(assignments).mean(0).tolist() if assignments else None
