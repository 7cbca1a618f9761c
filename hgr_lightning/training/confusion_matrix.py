"""The confusion matrix of the validation curve."""

import torch
from torch import Tensor
from torchmetrics import Metric

from hgr_lightning.imaging.labels import IGNORE


class ConfusionMatrix(Metric):
    """Counts pixels by true class (rows) and predicted class (columns).

    torchmetrics' own class calls `unique` in every update, which takes hundreds of megabytes for a large mask.
    """

    counts: Tensor
    full_state_update = False

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.add_state("counts", torch.zeros(num_classes * num_classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, target: Tensor, is_valid: bool = True) -> None:
        valid_mask = (target != IGNORE).flatten() & is_valid
        indices = (target.flatten().int() * self.num_classes + predicted.flatten()) * valid_mask
        self.counts.index_add_(0, indices, valid_mask.long())

    def compute(self) -> Tensor:
        return self.counts.view(self.num_classes, self.num_classes)
