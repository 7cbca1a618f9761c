"""Graph convolution and its learned adjacency matrix."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def normalize_adjacency(adjacency: Tensor) -> Tensor:
    """Return D^-½ A D^-½."""
    scale = adjacency.sum(-1).clamp(min=1e-6).rsqrt()
    return scale[..., :, None] * adjacency * scale[..., None, :]


class Adjacency(nn.Module):
    """A learned, symmetric and non-negative adjacency matrix with self-loops."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.edge_logits = nn.Parameter(torch.empty(nodes, nodes))
        self.initialize_from_counts(torch.ones(nodes, nodes))

    @torch.no_grad()
    def initialize_from_counts(self, adjacency_counts: Tensor) -> None:
        """Initialize each node's edges to a total weight near that of its self-loop, which keeps nodes distinct."""
        off_diagonal = adjacency_counts * (1 - torch.eye(len(adjacency_counts), device=adjacency_counts.device))
        # The inverse of softplus. The lower bound keeps a gradient for absent edges.
        self.edge_logits.copy_(normalize_adjacency(off_diagonal).clamp(min=0.005).expm1().log())

    def forward(self) -> Tensor:
        edge_weights = functional.softplus((self.edge_logits + self.edge_logits.T) / 2)
        return normalize_adjacency(edge_weights + torch.eye(len(edge_weights), device=edge_weights.device))


class GraphConv(nn.Module):
    """Computes A X W for nodes X of shape batch × nodes × size."""

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(in_size, out_size) * (2 / in_size) ** 0.5)

    def forward(self, adjacency: Tensor, nodes: Tensor) -> Tensor:
        return adjacency @ nodes @ self.weight
