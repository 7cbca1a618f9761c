"""Variants of GSM and LCM whose nodes pool features by part and are broadcast back to that part's pixels."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.models.graph import Adjacency, GraphConv
from hgr_lightning.models.gsm import GSMOutput, HierarchicalGraphReasoning

# In cells of the encoder's last feature map. The node of a much smaller part is scaled toward zero.
SMALL_AREA = 0.25


def _broadcast_to_pixels(parts: Tensor, nodes: Tensor) -> Tensor:
    """Give each pixel its part's vector: batch × c × h × w and batch × c × k → batch × k × h × w."""
    return (parts.flatten(2).mT @ nodes).unflatten(1, parts.shape[-2:]).permute(0, 3, 1, 2)


class PartPooling(nn.Module):
    """Builds a node for each class from its mean encoder features, its position on the body and its area.

    It pools the encoder's features, because the later layers have overfitted the few labeled images.
    """

    def __init__(self, *, num_classes: int, channels: int, node_size: int) -> None:
        super().__init__()
        self.appearance_projection = nn.Linear(channels, node_size)
        self.position_projection = nn.Linear(4, node_size)
        self.class_embedding = nn.Parameter(torch.randn(num_classes, node_size) * 0.5)

    def forward(self, parts: Tensor, encoded: Tensor) -> Tensor:
        size = encoded.shape[2], encoded.shape[3]
        rows, columns = (torch.linspace(-1, 1, side, device=parts.device) for side in size)
        weights = functional.adaptive_avg_pool2d(parts, size).flatten(2)
        area = weights.sum(-1, keepdim=True)
        weights = weights / (area + SMALL_AREA)
        center = weights @ torch.cartesian_prod(rows, columns)
        present = area / (area + SMALL_AREA)
        # Positions are relative to the person's center, so that they do not depend on the framing.
        body_center = center[:, 1:].sum(1, keepdim=True) / (present[:, 1:].sum(1, keepdim=True) + 1e-3)
        position = torch.cat([4 * (center - present * body_center), area.log1p() / 4, present], -1)
        return present * (
            self.appearance_projection(weights @ encoded.flatten(2).mT)
            + self.position_projection(position)
            + self.class_embedding
        )


class PartGSM(nn.Module):
    """A GSM that adds one vector of class logits to all pixels of each part of the input mask."""

    def __init__(self, *, num_classes: int, channels: int, node_size: int, n_high: int) -> None:
        super().__init__()
        self.pool = PartPooling(num_classes=num_classes, channels=channels, node_size=node_size)
        self.hierarchy = HierarchicalGraphReasoning(num_classes=num_classes, node_size=node_size, n_high=n_high)
        self.relabel = nn.Linear(node_size, num_classes)

    def forward(self, mask: Tensor, encoded: Tensor) -> GSMOutput:
        return self.hierarchy(self.pool(mask, encoded))

    def correct_logits(self, logits: Tensor, z_g: Tensor, mask: Tensor) -> Tensor:
        return logits + _broadcast_to_pixels(mask, self.relabel(z_g))


class PartLCM(nn.Module):
    """An LCM that adds each part's node features to the pixels that an auxiliary head assigns to that part."""

    def __init__(self, *, num_classes: int, channels: int, encoded_channels: int, node_size: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.auxiliary_head = nn.Conv2d(channels, num_classes, 1)
        self.pool = PartPooling(num_classes=num_classes, channels=encoded_channels, node_size=node_size)
        self.adjacency = Adjacency(num_classes)
        self.reason = GraphConv(node_size, node_size)
        self.output_projection = nn.Linear(node_size, channels)
        # Zero-initialized, because random messages would dominate small parts' features early in training.
        nn.init.zeros_(self.output_projection.weight)

    def forward(self, features: Tensor, z_g: Tensor | None, encoded: Tensor) -> tuple[Tensor, Tensor]:
        auxiliary_logits = self.auxiliary_head(features)
        parts = auxiliary_logits.detach().softmax(1)
        z_l = self.reason(self.adjacency(), self.pool(parts, encoded)).relu()
        return features + _broadcast_to_pixels(
            parts, self.output_projection(z_l if z_g is None else z_l + self.alpha * z_g)
        ), auxiliary_logits
