"""The optimizer and its learning rate schedule."""

import torch
from torch.optim.lr_scheduler import LambdaLR

from hgr_lightning.config.settings import Recipe
from hgr_lightning.models.ce2p import CE2P
from hgr_lightning.models.rnet import RNet

MOMENTUM = 0.9
POLY_POWER = 0.9


def build_optimizer(network: CE2P | RNet, recipe: Recipe) -> torch.optim.Optimizer:
    """Return an optimizer whose second parameter group is the pretrained part of the encoder."""
    pretrained = set(network.get_encoder().backbone.parameters())
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter not in pretrained], "lr": recipe.lr},
        {
            "params": [parameter for parameter in trainable if parameter in pretrained],
            "lr": recipe.lr * recipe.encoder_lr_scale,
        },
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
    optimizer = torch.optim.SGD(groups, momentum=MOMENTUM, weight_decay=recipe.weight_decay, fused=True)
    # Fused SGD leaves its momentum buffers uninitialized if the float16 loss scaler skips the first step.
    for parameter in trainable:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def compute_lr_factor(step: int, total_steps: int, warmup: float) -> float:
    """Return the product of a linear warm-up over the fraction `warmup` of the steps and the poly decay."""
    return min(1, (step + 1) / max(1, warmup * total_steps)) * max(0, 1 - step / total_steps) ** POLY_POWER


def build_scheduler(optimizer: torch.optim.Optimizer, warmup: float, total_steps: int, first_step: int = 0) -> LambdaLR:
    """Return the schedule from `first_step` on. It has no other state, so it resumes exactly."""
    return LambdaLR(optimizer, lambda step: compute_lr_factor(first_step + step, total_steps, warmup))
