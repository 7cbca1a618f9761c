"""CE2P's context module: pyramid pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.imaging.geometry import build_upsampling_matrix
from hgr_lightning.models.layers import average_pool, build_conv_norm_act

GRIDS = (1, 2, 3, 6)


class PooledBatchNorm(nn.BatchNorm2d):
    """A BatchNorm that uses its running statistics for a single 1×1 input, which has no variance."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training and features.numel() == self.num_features:
            assert self.running_mean is not None and self.running_var is not None
            statistics = self.running_mean.clone(), self.running_var.clone()
            return functional.batch_norm(features, *statistics, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


def _build_tap_matrices(grid: int, length: int, device: torch.device) -> Tensor:
    """Return the 3 × length × grid upsampling matrices for the three taps of a zero-padded kernel."""
    padded = functional.pad(build_upsampling_matrix(grid, length, device), (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + length] for tap in range(3)])


class PyramidConv(nn.Conv2d):
    """A 3×3 convolution of the upsampled pyramid levels concatenated with the input features.

    The levels have 50 cells in total. Each kernel tap is applied to those cells, and one matrix product upsamples,
    shifts and sums the results, which avoids convolving the levels at full resolution.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__(len(GRIDS) * channels + in_channels, channels, 3, padding=1, bias=False)
        self.channels = [channels] * len(GRIDS) + [in_channels]

    def forward(self, maps: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        *levels, features = maps
        # Split in channels-last order, so that concatenating the gradients of the parts is a contiguous copy.
        *level_weights, feature_weight = self.weight.permute(0, 2, 3, 1).split(self.channels, 3)
        height, width = features.shape[-2:]
        taps, upsampling_matrices = [], []
        for grid, level, weight in zip(GRIDS, levels, level_weights, strict=True):
            kernel = weight.reshape(9 * self.out_channels, -1)
            cells = level.permute(0, 2, 3, 1).flatten(1, 2)
            taps.append((cells @ kernel.T).unflatten(2, (self.out_channels, 9)).transpose(2, 3).flatten(1, 2))
            rows = _build_tap_matrices(grid, height, features.device).permute(1, 2, 0)[:, None, :, None, :, None]
            columns = _build_tap_matrices(grid, width, features.device).permute(1, 2, 0)[None, :, None, :, None, :]
            upsampling_matrices.append((rows * columns).reshape(height * width, grid * grid * 9))
        context = torch.cat(upsampling_matrices, 1).to(taps[0].dtype) @ torch.cat(taps, 1)
        context = context.unflatten(1, (height, width)).permute(0, 3, 1, 2)
        return functional.conv2d(features, feature_weight.permute(0, 3, 1, 2), self.bias, padding=1) + context


class PyramidPooling(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            build_conv_norm_act(nn.Conv2d(in_channels, channels, 1, bias=False), PooledBatchNorm) for _ in GRIDS
        )
        self.join = build_conv_norm_act(PyramidConv(in_channels, channels))

    def forward(self, features: Tensor) -> Tensor:
        levels = [level(average_pool(features, grid)) for grid, level in zip(GRIDS, self.levels, strict=True)]
        return self.join([*levels, features])
