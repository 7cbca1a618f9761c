"""The Local Consistency Module. Shapes omit the batch: c classes, node size d, c′ channels."""

import torch
from torch import Tensor, nn

from hgr_lightning.models.graph import Adjacency, GraphConv
from hgr_lightning.models.layers import average_pool


class LCM(nn.Module):
    """The paper's LCM: features are projected to c nodes, and the output is a weight for each channel."""

    def __init__(self, *, num_classes: int, channels: int, node_size: int, grid: int, alpha: float) -> None:
        super().__init__()
        self.grid, self.alpha = grid, alpha
        self.omega_1 = nn.Parameter(torch.randn(num_classes, channels) / channels**0.5)
        self.omega_2 = nn.Parameter(torch.randn(grid * grid, node_size) / grid)
        self.adjacency = Adjacency(num_classes)
        self.reason = GraphConv(node_size, node_size)

    def forward(self, features: Tensor, z_g: Tensor | None, encoded: Tensor) -> tuple[Tensor, None]:
        """Return the rectified features. `encoded` and the second result are part of the interface of PartLCM."""
        x_l = self.omega_1 @ average_pool(features, self.grid).flatten(2) @ self.omega_2  # Eq. 13: c × d
        z_l = self.reason(self.adjacency(), x_l).relu()  # Eq. 13: c × d
        theta = (z_l if z_g is None else z_l + self.alpha * z_g).mean(-1).softmax(-1)  # Eq. 15: c
        # θ has c entries for c′ channels. Ω_1 projects it back, centered so that uniform weights are the identity.
        gate = 1 + (theta.shape[-1] * theta - 1) @ self.omega_1  # c′
        return features * gate[..., None, None].to(features.dtype), None  # Eq. 14: c′ × h × w
