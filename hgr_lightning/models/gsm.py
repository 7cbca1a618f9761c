"""The Global Structure Module. Shapes omit the batch: c classes, node size d, n high-level nodes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hgr_lightning.models.graph import Adjacency, GraphConv, normalize_adjacency
from hgr_lightning.models.layers import average_pool


class GSMOutput(NamedTuple):
    nodes: Tensor
    assignment: Tensor
    high_nodes: Tensor


class HierarchicalGraphReasoning(nn.Module):
    """Graph reasoning over classes, then over groups of classes, and back. Eq. 9's Â_low is unused, and omitted."""

    def __init__(self, *, num_classes: int, node_size: int, n_high: int) -> None:
        super().__init__()
        self.adjacency = Adjacency(num_classes)
        self.reason_low = GraphConv(node_size, node_size)
        self.aggregate = GraphConv(node_size, n_high)
        self.reason_high = GraphConv(node_size, node_size)
        self.decouple = GraphConv(node_size, num_classes)

    def forward(self, x_low: Tensor) -> GSMOutput:
        a_low = self.adjacency()
        z_low = self.reason_low(a_low, x_low).relu()  # Eq. 2: c × d
        c_agg = self.aggregate(a_low, x_low).softmax(-1)  # Eq. 6: c × n
        x_high = c_agg.mT @ z_low  # Eq. 3: n × d
        a_high = normalize_adjacency(c_agg.mT @ a_low @ c_agg)  # Eq. 4: n × n
        z_high = self.reason_high(a_high, x_high).relu()  # Eq. 5: n × d
        c_dec = self.decouple(a_high, z_high).softmax(-1)  # Eq. 7: n × c
        z_reverted = c_dec.mT @ z_high  # Eq. 8: c × d
        return GSMOutput(z_low + z_reverted, c_agg, z_high)  # Eq. 10: c × d


class GSM(nn.Module):
    """The paper's GSM: each node is one class's channel of the mask, and the output is a weight for each class."""

    def __init__(self, *, num_classes: int, node_size: int, n_high: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        # A part covers a few percent of the grid, so this scale gives its node about unit variance.
        self.omega = nn.Parameter(torch.randn(num_classes, grid * grid, node_size) * (4 / grid))
        self.hierarchy = HierarchicalGraphReasoning(num_classes=num_classes, node_size=node_size, n_high=n_high)

    def forward(self, mask: Tensor, encoded: Tensor) -> GSMOutput:
        """Reason over the one-hot `mask`. `encoded` is unused, and is part of the interface of PartGSM."""
        x_low = torch.einsum("bcp,cpd->bcd", average_pool(mask, self.grid).flatten(2), self.omega)  # Eq. 1: c × d
        return self.hierarchy(x_low)

    def correct_logits(self, logits: Tensor, z_g: Tensor, mask: Tensor) -> Tensor:
        log_theta = z_g.mean(-1).log_softmax(-1)  # Eq. 12: c
        # Eq. 11 weights probabilities: a larger weight on a negative logit would suppress its class.
        return logits + (log_theta + math.log(logits.shape[1]))[..., None, None]
