"""The losses of both networks. None of them synchronizes with the device."""

import torch
from torch import Tensor
from torch.nn import functional

from hgr_lightning.imaging.geometry import build_upsampling_matrix
from hgr_lightning.imaging.labels import IGNORE


def compute_edge_targets(masks: Tensor) -> Tensor:
    """Return 1 within one pixel of a label boundary, 0 elsewhere, and IGNORE where the mask is ignored."""
    height, width = masks.shape[-2:]
    padded = functional.pad(masks, (1, 1, 1, 1), value=IGNORE)
    edges = torch.zeros_like(masks, dtype=torch.bool)
    # Each pair of neighbors is compared once: above, right, below right, and below left.
    for row, column in ((0, 1), (1, 2), (2, 2), (2, 0)):
        neighbor = padded[:, row : row + height, column : column + width]
        edges |= (masks != neighbor) & (neighbor != IGNORE)
    edges = functional.pad(edges & (masks != IGNORE), (1, 1, 1, 1))
    edges = edges[:, :-2] | edges[:, 1:-1] | edges[:, 2:]
    edges = edges[:, :, :-2] | edges[:, :, 1:-1] | edges[:, :, 2:]
    return edges.to(masks.dtype).masked_fill(masks == IGNORE, IGNORE)


def _compute_log_probabilities(logits: Tensor, size: torch.Size, stride: int) -> Tensor:
    """Upsample the logits with two matrix products, whose backward pass is faster, and apply log_softmax."""
    with torch.autocast(logits.device.type, enabled=False):
        rows, columns = (
            build_upsampling_matrix(logits.shape[axis], size[axis], logits.device)[::stride] for axis in (-2, -1)
        )
        return (rows @ (logits.float().contiguous() @ columns.T)).log_softmax(1)


def _compute_dice_loss(
    log_probabilities: Tensor, target_probabilities: Tensor, ids: Tensor, valid_mask: Tensor
) -> Tensor:
    """Return one minus the mean Dice coefficient of the classes in the batch."""
    predicted = (log_probabilities + valid_mask.log()).exp().sum((0, 2, 3))
    # Summed by column first, because atomic adds to a single total for each class contend on a GPU.
    zeros = torch.zeros_like(log_probabilities[:, :, 0])
    overlap, true = (
        zeros.scatter_add(1, ids[:, 0], pixels[:, 0]).sum((0, 2))
        for pixels in (target_probabilities * valid_mask, valid_mask)
    )
    present = true > 0
    return ((1 - 2 * overlap / (true + predicted + 1)) * present).sum() / present.sum().clamp(min=1)


def compute_parsing_loss(
    logits: Tensor, targets: Tensor, class_weights: Tensor, dice: float = 0.0, stride: int = 1
) -> Tensor:
    """Return weighted cross-entropy plus `dice` times the Dice loss, over every `stride`th row and column."""
    log_probabilities = _compute_log_probabilities(logits, targets.shape, stride)
    targets = targets[:, None, ::stride, ::stride]
    valid_mask = (targets != IGNORE).float()
    ids = (targets * valid_mask).long()
    target_log_probabilities = log_probabilities.gather(1, ids)
    weights = class_weights[ids] * valid_mask
    # The denominator is clamped, because a crop can contain no labeled pixel.
    loss = -(target_log_probabilities * weights).sum() / weights.sum().clamp(min=1)
    return (
        loss + dice * _compute_dice_loss(log_probabilities, target_log_probabilities.exp(), ids, valid_mask)
        if dice
        else loss
    )


def compute_edge_loss(logits: Tensor, masks: Tensor, stride: int = 1) -> Tensor:
    """Return the cross-entropy of edge and non-edge pixels, each weighted by the other class's frequency."""
    edges = compute_edge_targets(masks)[:, ::stride, ::stride].long()
    counts = torch.stack([(edges == 0).sum(), (edges == 1).sum()]).float()
    weights = counts.flip(0) / counts.sum().clamp(min=1)
    log_probabilities = _compute_log_probabilities(logits, masks.shape, stride)
    total = functional.nll_loss(log_probabilities, edges, weights, ignore_index=IGNORE, reduction="sum")
    return total / (weights * counts).sum().clamp(min=1e-6)
