"""The R-Net, which maps an image and an erroneous mask to a rectified mask."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.models.cascade import Cascade, RNetOutput
from hgr_lightning.models.encoders import Encoder, build_encoder
from hgr_lightning.models.feature_cache import FeatureCache
from hgr_lightning.models.graph import Adjacency
from hgr_lightning.models.gsm import GSM
from hgr_lightning.models.layers import (
    MultiScaleFusionConv,
    Normalize,
    build_conv_block,
    build_conv_norm_act,
    one_hot,
)
from hgr_lightning.models.lcm import LCM
from hgr_lightning.models.part_graphs import PartGSM, PartLCM
from hgr_lightning.models.timm_models import EncoderSpec

# Channel dropout on a frozen encoder's features, which repeat in training and would otherwise be overfitted.
FROZEN_DROPOUT = 0.3


def _subsample_masks(masks: Tensor, size: torch.Size) -> Tensor:
    """Sample the nearest pixels on the corner-aligned grid that the logits are upsampled from."""
    rows, columns = (
        torch.linspace(0, full - 1, side, device=masks.device).round().long()
        for full, side in zip(masks.shape[-2:], size, strict=True)
    )
    return masks[:, rows][:, :, columns]


class Backbone(nn.Module):
    """Computes joint features of an image and its mask at stride 4.

    A trainable encoder takes the mask as extra input channels. A frozen one takes only the image.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        encoder: EncoderSpec,
        width: int,
        output_stride: int,
        frozen: bool,
    ) -> None:
        super().__init__()
        self.num_classes, self.frozen = num_classes, frozen
        self.cache: FeatureCache | None = None
        self.normalize = Normalize(encoder.statistics)
        self.encoder = build_encoder(
            encoder,
            extra_channels=0 if frozen else num_classes,
            output_stride=output_stride,
        )
        if frozen:
            self.encoder.backbone.requires_grad_(False)
        detail, *deep = self.encoder.channels
        self.context = nn.Sequential(
            build_conv_norm_act(MultiScaleFusionConv(deep, 2 * width)), build_conv_block(2 * width, 2 * width, 3)
        )
        self.join = build_conv_norm_act(MultiScaleFusionConv([2 * width, detail, num_classes], width))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.backbone.train(mode and not self.frozen)
        return self

    def _extract_frozen_features(self, images: Tensor) -> list[Tensor]:
        # Rounded to the cache's float16, so that the results are the same with and without the cache.
        return [stage.half() for stage in self.encoder.extract_backbone_features(self.normalize(images))]

    def forward(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, the one-hot mask at their size, and the encoder's last feature map."""
        pixels = self.normalize(images)
        if self.frozen:
            stages = (
                self.cache(images, self._extract_frozen_features)
                if self.cache
                else self._extract_frozen_features(images)
            )
            detail, *deep = self.encoder.add_detail(pixels, [stage.float() for stage in stages])
            deep = [functional.dropout2d(stage, FROZEN_DROPOUT, self.training) for stage in deep]
        else:
            detail, *deep = self.encoder(torch.cat([pixels, one_hot(masks, self.num_classes)], 1))
        mask = one_hot(_subsample_masks(masks, detail.shape[-2:]), self.num_classes)
        return self.join([self.context(deep), detail, mask]), mask, deep[-1]


class RNet(nn.Module):
    def __init__(
        self,
        *,
        num_classes: int,
        encoder: EncoderSpec,
        width: int,
        output_stride: int,
        frozen: bool,
        reads_mask: bool,
        nodes: str,
        gsm: bool,
        lcm: bool,
        n_high: int,
        alpha: float,
        node_size: int,
        grid: int,
    ) -> None:
        super().__init__()
        self.reads_mask = reads_mask
        self.backbone = Backbone(
            num_classes=num_classes,
            encoder=encoder,
            width=width,
            output_stride=output_stride,
            frozen=frozen,
        )
        structure: GSM | PartGSM
        consistency: LCM | PartLCM
        if nodes == "parts":
            encoded = self.backbone.encoder.channels[-1]
            structure = PartGSM(num_classes=num_classes, channels=encoded, node_size=node_size, n_high=n_high)
            consistency = PartLCM(
                num_classes=num_classes, channels=width, encoded_channels=encoded, node_size=node_size, alpha=alpha
            )
        else:
            structure = GSM(num_classes=num_classes, node_size=node_size, n_high=n_high, grid=grid)
            consistency = LCM(num_classes=num_classes, channels=width, node_size=node_size, grid=grid, alpha=alpha)
        self.cascade = Cascade(
            num_classes=num_classes, channels=width, gsm=structure if gsm else None, lcm=consistency if lcm else None
        )

    def get_encoder(self) -> Encoder:
        return self.backbone.encoder

    def initialize_adjacency(self, adjacency_counts: Tensor) -> None:
        """Initialize the graphs from the number of labeled masks in which each pair of classes is adjacent."""
        for module in self.modules():
            if isinstance(module, Adjacency):
                module.initialize_from_counts(adjacency_counts)

    def forward_all_heads(self, images: Tensor, masks: Tensor) -> RNetOutput:
        return self.cascade(*self.backbone(images, masks if self.reads_mask else torch.full_like(masks, IGNORE)))

    def forward(self, images: Tensor, masks: Tensor) -> Tensor:
        """Map uint8 batch × height × width × RGB images and batch × height × width class ids to logits at stride 4."""
        return self.forward_all_heads(images, masks).logits
