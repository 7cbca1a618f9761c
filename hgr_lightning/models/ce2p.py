"""The S-Net: CE2P (Ruan et al., AAAI 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from hgr_lightning.models.encoders import Encoder, build_encoder
from hgr_lightning.models.layers import (
    MultiScaleFusionConv,
    Normalize,
    build_conv_block,
    build_conv_norm_act,
)
from hgr_lightning.models.pyramid import PyramidPooling
from hgr_lightning.models.timm_models import EncoderSpec


class CE2POutput(NamedTuple):
    """Logits at stride 4. `fused` is the prediction, and the others are used only in the loss."""

    fused: Tensor
    parsing: Tensor
    edge: Tensor


class Decoder(nn.Module):
    def __init__(self, context_channels: int, detail_channels: int, width: int, num_classes: int) -> None:
        super().__init__()
        narrow = width * 3 // 16
        self.context = build_conv_block(context_channels, width)
        self.detail = build_conv_block(detail_channels, narrow)
        self.join = build_conv_norm_act(MultiScaleFusionConv([width, narrow], width))
        self.refine = build_conv_block(width, width)
        self.classify = nn.Conv2d(width, num_classes, 1)

    def forward(self, context: Tensor, detail: Tensor) -> Tensor:
        return self.refine(self.join([self.context(context), self.detail(detail)]))


class EdgeBranch(nn.Module):
    def __init__(self, stage_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(build_conv_block(channels, width) for channels in stage_channels)
        self.detect = nn.Conv2d(width, 2, 3, padding=1)
        self.join = MultiScaleFusionConv([2] * len(stage_channels), 2, bias=True)

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        return [project(stage) for project, stage in zip(self.stages, stages, strict=True)]

    def classify(self, features: Sequence[Tensor]) -> Tensor:
        return self.join([self.detect(stage) for stage in features])


class CE2P(nn.Module):
    """The S-Net. `width` is the decoder's channel count, 256 in the published network; the context has twice that."""

    # The layers with one output channel for each class.
    CLASSIFIER_NAMES = ("classify", "decoder.classify")

    def __init__(self, *, num_classes: int, encoder: EncoderSpec, width: int, output_stride: int) -> None:
        super().__init__()
        self.normalize = Normalize(encoder.statistics)
        self.encoder = build_encoder(encoder, output_stride=output_stride)
        channels = self.encoder.channels
        self.context = PyramidPooling(channels[3], 2 * width)
        self.decoder = Decoder(2 * width, channels[0], width, num_classes)
        self.edge = EdgeBranch(channels[:3], width)
        self.fusion = build_conv_norm_act(MultiScaleFusionConv([width] * 4, width))
        self.dropout = nn.Dropout2d(0.1)
        self.classify = nn.Conv2d(width, num_classes, 1)

    def get_encoder(self) -> Encoder:
        return self.encoder

    def _compute_features(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        stages = self.encoder(self.normalize(images))
        decoded = self.decoder(self.context(stages[3]), stages[0])
        edges = self.edge(stages[:3])
        return self.classify(self.dropout(self.fusion([decoded, *edges]))), decoded, edges

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 batch × height × width × RGB images to the fused logits."""
        return self._compute_features(images)[0]

    def forward_all_heads(self, images: Tensor) -> CE2POutput:
        fused, decoded, edges = self._compute_features(images)
        return CE2POutput(fused, self.decoder.classify(decoded), self.edge.classify(edges))
