"""The online baseline, after UniMatch V2 (Yang et al., TPAMI 2025).

An EMA of the student labels a weak view of each unlabeled image. The student learns its confident pixels on
two strong views, with CutMix and complementary channel dropout. It has no R-Net.
"""

import copy
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import albumentations
import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, default_collate

from hgr_lightning.data.datasets import TrainDataset
from hgr_lightning.data.loading import get_worker_start_method, initialize_loader_worker, resolve_num_workers
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.data.transforms import Augmentation
from hgr_lightning.errors import UserError
from hgr_lightning.evaluation.results import StageResult
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.serialization import load_model
from hgr_lightning.selftraining.stages import StageRunner
from hgr_lightning.training.checkpoints import read_checkpoint, write_checkpoint
from hgr_lightning.training.modules import SNetModule
from hgr_lightning.training.optimizer import build_optimizer, build_scheduler
from hgr_lightning.utils.files import compute_file_digest
from hgr_lightning.utils.hardware import choose_device, enable_autocast
from hgr_lightning.utils.progress import create_progress_bar

EMA_DECAY = 0.99


@dataclass
class WeakToStrongDataset(Dataset):
    """Yields one step's batch, with as many images and as many labeled ones as retraining uses."""

    stages: StageRunner

    def __post_init__(self) -> None:
        settings, mask_reader = self.stages.settings, self.stages.data.mask_reader
        self.seed, recipe = settings.seed, settings.retrain
        self.unlabeled_count = int(recipe.batch_size * (1 - (recipe.labeled_share or 0.5)) / 2)
        if not self.unlabeled_count:
            raise UserError(f"retrain.batch_size={recipe.batch_size} is too small for two views of an unlabeled image.")
        self.labeled_count = recipe.batch_size - 2 * self.unlabeled_count
        self.weak = Augmentation(mask_reader.labels, settings.snet.size, recipe.zoom, 0)
        labeled = Augmentation(mask_reader.labels, settings.snet.size, recipe.zoom, recipe.color)
        self.labeled = TrainDataset(TrainingData(mask_reader, self.stages.data.split.labeled), labeled, self.seed)
        self.strong = albumentations.Compose(
            [
                albumentations.ColorJitter(0.5, 0.5, 0.5, 0.25, p=0.8),
                albumentations.ToGray(p=0.2),
                albumentations.GaussianBlur(sigma_limit=(0.1, 2), p=0.5),
            ]
        )

    def _create_views(self, rng: np.random.Generator) -> list[np.ndarray]:
        unlabeled = self.stages.data.split.unlabeled
        image = read_image(unlabeled[int(rng.integers(len(unlabeled)))].image)
        weak, (padding,) = self.weak(image, [np.zeros(image.shape[:2], np.uint8)], rng)
        self.strong.set_random_seed(int(rng.integers(1 << 31)))
        strong = [self.strong(image=weak)["image"] * (padding == 0)[..., None] for _ in range(2)]
        return [np.ascontiguousarray(array) for array in (weak, padding, *strong)]

    def __getitem__(self, step: int) -> list[Tensor]:
        rng = np.random.default_rng([self.seed, step])
        labeled = [self.labeled[step * self.labeled_count + n] for n in range(self.labeled_count)]
        return [
            *default_collate(labeled),
            *default_collate([self._create_views(rng) for _ in range(self.unlabeled_count)]),
        ]


def apply_cutmix(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Paste a box of 2% to 40% of the area from the previous image, with probability 0.5."""
    boxes = torch.zeros_like(masks, dtype=torch.bool)
    for box in boxes:
        is_mixed, area, aspect, top, left = torch.rand(5).tolist()
        area, aspect = (0.02 + 0.38 * area) * (is_mixed < 0.5), 0.4 ** (2 * aspect - 1)
        height, width = int(box.shape[0] * (area * aspect) ** 0.5), int(box.shape[1] * (area / aspect) ** 0.5)
        top, left = int(top * (box.shape[0] - height)), int(left * (box.shape[1] - width))
        box[top : top + height, left : left + width] = True
    return torch.where(boxes[..., None], images.roll(1, 0), images), torch.where(boxes, masks.roll(1, 0), masks)


def _apply_complementary_dropout(stage: Tensor, pairs: int) -> Tensor:
    """Apply complementary channel dropout to half of the pairs. The batch ends with `pairs` first and second views."""
    kept = torch.randint(2, (pairs, stage.shape[1])) * 2.0
    kept[torch.rand(pairs) < 0.5] = 1
    scale = torch.cat([torch.ones(len(stage) - 2 * pairs, stage.shape[1]), kept, 2 - kept])
    return stage * scale.to(stage)[..., None, None]


def _train_student(
    dataset: WeakToStrongDataset, snet: StageResult, total_steps: int, threshold: float, directory: Path
) -> dict[str, Any]:
    settings = dataset.stages.settings
    device, recipe = choose_device(settings.trainer.accelerator), settings.retrain
    # This loop has no loss scaler, which float16 needs.
    precision = "bf16" if dataset.stages.context.precision == "bf16" else "float32"
    model = load_model(snet.model_directory, "snet")
    student = SNetModule(model, recipe, dataset.labeled.data).to(device)
    teacher = copy.deepcopy(student.network).eval().requires_grad_(False)
    networks, optimizer = torch.nn.ModuleList([student.network, teacher]), build_optimizer(student.network, recipe)
    pairs, first_step = dataset.unlabeled_count, 0
    student.network.encoder.register_forward_hook(
        lambda *call: [_apply_complementary_dropout(s, pairs) for s in call[2]]
    )
    if checkpoint := read_checkpoint(directory):
        networks.load_state_dict(checkpoint["network"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_step = checkpoint["step"]
    scheduler = build_scheduler(optimizer, recipe.warmup, total_steps, first_step)
    averaged = [[t for t in network.state_dict().values() if t.is_floating_point()] for network in reversed(networks)]

    num_workers, last_save_time = resolve_num_workers(settings.trainer.workers, device.type), time.monotonic()
    loader = DataLoader(
        dataset,
        None,
        sampler=range(first_step, total_steps),
        num_workers=num_workers,
        worker_init_fn=initialize_loader_worker,
        multiprocessing_context=get_worker_start_method(num_workers),
    )
    for step, batch in enumerate(create_progress_bar("weak to strong", total_steps - first_step, loader), first_step):
        torch.manual_seed(hash((settings.seed, step)))
        images, masks, weak, padding, *strong = (tensor.to(device) for tensor in batch)
        with enable_autocast(precision, device):
            confidence, pseudo_labels = upsample(teacher(weak).float(), weak.shape[1:3]).softmax(1).max(1)
            pseudo_labels = pseudo_labels.byte().masked_fill((confidence < threshold) | (padding == IGNORE), IGNORE)
            inputs, targets = zip((images, masks), *(apply_cutmix(view, pseudo_labels) for view in strong), strict=True)
            loss = torch.stack(list(student.compute_losses([torch.cat(inputs)], torch.cat(targets)).values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        get_ema_multi_avg_fn(EMA_DECAY)(*averaged, step)
        if time.monotonic() - last_save_time >= settings.trainer.checkpoint_seconds:
            last_save_time = time.monotonic()
            state = {"network": networks.state_dict(), "optimizer": optimizer.state_dict()}
            write_checkpoint(directory, {"step": step + 1, **state})  # type: ignore[typeddict-item]
    replace(model, network=teacher).save(directory / "model")
    return {"steps": total_steps}


def train_weak_to_strong(stages: StageRunner, snet: StageResult, threshold: float) -> StageResult:
    """Continue from `snet` on the schedule of retraining, and return the stage of the EMA teacher."""
    recipe, split = stages.settings.retrain, stages.data.split
    total_steps = stages.count_steps(recipe, len(split.labeled) + len(split.unlabeled))
    key_fields = {
        "init": snet.key,
        "recipe": recipe.model_dump(),
        "threshold": threshold,
        "code": compute_file_digest(Path(__file__)),
        "images": stages.fingerprints.hash_images(split.unlabeled),
    }
    compute = partial(_train_student, WeakToStrongDataset(stages), snet, total_steps, threshold)
    return stages.cache.get_or_compute("weak_to_strong", "train", key_fields, compute)
