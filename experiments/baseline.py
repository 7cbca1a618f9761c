"""Training and prediction with the reference network in eager float32 and NCHW."""

import time
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader

from experiments.reference import compute_reference_loss, run_reference_network
from hgr_lightning.data.datasets import TrainDataset
from hgr_lightning.data.loading import get_worker_start_method
from hgr_lightning.imaging.geometry import Letterbox
from hgr_lightning.models.ce2p import CE2P
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.serialization import ModelBundle
from hgr_lightning.training.losses import compute_edge_targets


def time_training_steps(
    model: ModelBundle, dataset: TrainDataset, batch_size: int, steps: int, device: str, num_workers: int
) -> list[float]:
    """Train the reference network, and return each step's duration in seconds, including data loading."""
    network = model.network.to(device).train()
    assert isinstance(network, CE2P)
    optimizer = torch.optim.SGD(network.parameters(), 0.007, 0.9, weight_decay=5e-4)
    torch.backends.cudnn.benchmark = True
    loader = DataLoader(
        dataset,
        batch_size,
        sampler=range(batch_size * steps),
        num_workers=num_workers,
        multiprocessing_context=get_worker_start_method(num_workers),
        pin_memory=device != "cpu",
    )
    timestamps = [time.perf_counter()]
    for images, masks in loader:
        images, masks = images.to(device), masks.to(device)
        output = run_reference_network(network, network.normalize(images).contiguous())
        loss = compute_reference_loss(output, masks.long(), compute_edge_targets(masks).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        timestamps.append(time.perf_counter())
    return np.diff(timestamps).tolist()


@torch.no_grad()
def predict_files(model: ModelBundle, images: list[Path], output: Path, batch_size: int, device: str) -> None:
    network = model.network.to(device).eval()
    assert isinstance(network, CE2P)
    for first in range(0, len(images), batch_size):
        paths = images[first : first + batch_size]
        pixels = [np.asarray(cv2.imread(str(path)))[..., ::-1] for path in paths]
        boxes = [Letterbox((image.shape[0], image.shape[1]), model.size) for image in pixels]
        batch = np.stack([box.transform_image(image) for box, image in zip(boxes, pixels, strict=True)])
        normalized = network.normalize(torch.from_numpy(batch).to(device)).contiguous()
        logits = upsample(run_reference_network(network, normalized).fused, model.size)
        for path, box, image_logits in zip(paths, boxes, logits, strict=True):
            rows, columns = box.window
            resized = functional.interpolate(image_logits[None, :, rows, columns], box.image_size, mode="bilinear")[0]
            mask = Image.fromarray(resized.max(0).indices.byte().cpu().numpy())
            mask.putpalette(model.labels.palette.tobytes())
            mask.save(output / f"{path.stem}.png")
