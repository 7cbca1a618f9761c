"""Layers that both networks use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.imaging.geometry import build_upsampling_matrix


class ChannelStatistics(NamedTuple):
    """The RGB mean and standard deviation that an encoder's input is normalized by, on a scale of 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET_STATISTICS = ChannelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Normalize(nn.Module):
    """Maps uint8 batch × height × width × RGB to normalized float NCHW, channels-last in memory."""

    mean: Tensor
    std: Tensor

    def __init__(self, statistics: ChannelStatistics) -> None:
        super().__init__()
        self.statistics = statistics
        self.register_buffer("mean", 255 * torch.tensor(statistics.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(statistics.std), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images.to(self.mean.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)


def upsample(features: Tensor, size: Sequence[int]) -> Tensor:
    if features.shape[-2:] == tuple(size):
        return features
    return functional.interpolate(features, tuple(size), mode="bilinear", align_corners=True)


def upsample_with_matmul(features: Tensor, size: Sequence[int]) -> Tensor:
    """Compute `upsample` of a channels-last map as two matrix products, whose backward pass is faster on a GPU."""
    batch, channels, height, width = features.shape
    rows = build_upsampling_matrix(height, size[0], features.device).expand(batch, -1, -1)
    columns = build_upsampling_matrix(width, size[1], features.device).expand(batch * height, -1, -1)
    resized_columns = torch.bmm(columns, features.permute(0, 2, 3, 1).reshape(batch * height, width, channels))
    return torch.bmm(rows, resized_columns.view(batch, height, -1)).view(batch, *size, channels).permute(0, 3, 1, 2)


def build_pooling_matrix(source: int, target: int, like: Tensor) -> Tensor:
    """Return the target × source matrix of adaptive average pooling along one axis."""
    cell = torch.arange(target, device=like.device)[:, None]
    pixel = torch.arange(source, device=like.device)
    inside = (((pixel + 1) * target > cell * source) & (pixel * target < (cell + 1) * source)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


def average_pool(features: Tensor, grid: int) -> Tensor:
    """Compute adaptive average pooling as one matrix product, which exports to ONNX at any input size."""
    batch, channels, height, width = features.shape
    rows, columns = build_pooling_matrix(height, grid, features), build_pooling_matrix(width, grid, features)
    windows = (rows[:, None, :, None] * columns[None, :, None, :]).reshape(grid * grid, height * width)
    pooled = windows @ features.permute(0, 2, 3, 1).reshape(batch, height * width, channels)
    return pooled.reshape(batch, grid, grid, channels).permute(0, 3, 1, 2)


class MultiScaleFusionConv(nn.Conv2d):
    """A 1×1 convolution of feature maps that are upsampled to the largest size and concatenated.

    Both operations are linear, so each map is convolved at its own size and the concatenation is never allocated.
    """

    def __init__(self, channels: Sequence[int], out_channels: int, *, bias: bool = False) -> None:
        super().__init__(sum(channels), out_channels, 1, bias=bias)
        self.channels = list(channels)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        by_size: dict[tuple[int, ...], Tensor] = {}
        for index, (features, weight) in enumerate(zip(maps, self.weight.split(self.channels, 1), strict=True)):
            size = tuple(features.shape[-2:])
            part = functional.conv2d(features, weight, self.bias if index == 0 else None)
            # In place, because on a CPU allocating a map at stride 4 takes longer than the addition.
            by_size[size] = by_size[size].add_(part) if size in by_size else part
        # torch.compile cannot trace `max` over sizes.
        largest = sorted(by_size)[-1]
        fused = by_size.pop(largest)
        upsample_function = upsample_with_matmul if fused.is_cuda and self.training else upsample
        for part in by_size.values():
            fused += upsample_function(part, largest)
        return fused


def build_conv_norm_act(convolution: nn.Conv2d, norm: type[nn.BatchNorm2d] = nn.BatchNorm2d) -> nn.Sequential:
    return nn.Sequential(convolution, norm(convolution.out_channels), nn.LeakyReLU(0.01, inplace=True))


def build_conv_block(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return build_conv_norm_act(nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False))


def one_hot(masks: Tensor, num_classes: int) -> Tensor:
    """Return a batch × classes × height × width encoding, channels-last in memory. Ignored pixels are all zero."""
    return functional.embedding(masks.int(), torch.eye(256, num_classes, device=masks.device)).permute(0, 3, 1, 2)
