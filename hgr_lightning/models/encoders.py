"""timm models behind one interface: four feature maps, the first at stride 4."""

from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.errors import UserError
from hgr_lightning.models.layers import MultiScaleFusionConv, build_conv_block, build_conv_norm_act
from hgr_lightning.models.timm_models import EncoderSpec, create_timm_model, get_dynamic_size_options

DETAIL_STRIDE, DETAIL_CHANNELS = 4, 48


def _add_input_channels(convolution: nn.Conv2d, extra_channels: int) -> None:
    """Append zero-initialized input channels, which leave the pretrained features unchanged."""
    convolution.weight = nn.Parameter(functional.pad(convolution.weight.data, (0, 0, 0, 0, 0, extra_channels)))
    convolution.in_channels += extra_channels


def _resize_pixels(pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    return pixels if size == pixels.shape[-2:] else functional.interpolate(pixels, size, mode="bilinear")


def _round_size(pixels: Tensor, multiple: int) -> tuple[int, ...]:
    return tuple(max(1, round(side / multiple)) * multiple for side in pixels.shape[-2:])


class Encoder(nn.Module):
    """Maps normalized batch × channels × height × width pixels to four feature maps.

    Attributes:
        backbone: The timm model, which holds all weights that can be pretrained.
        channels: The channel count of each feature map.
    """

    backbone: Any
    channels: list[int]
    has_detail_stem = False

    def create_detail_stem(self, input_channels: int) -> None:
        """Add the convolutions that bring the first feature map to stride 4."""
        self.stem = nn.Sequential(
            build_conv_block(input_channels, DETAIL_CHANNELS // 2, 3, stride=2),
            build_conv_block(DETAIL_CHANNELS // 2, DETAIL_CHANNELS, 3, stride=2),
        )
        self.join = build_conv_norm_act(MultiScaleFusionConv([DETAIL_CHANNELS, self.channels[0]], DETAIL_CHANNELS))
        self.channels, self.has_detail_stem = [DETAIL_CHANNELS, *self.channels[1:]], True

    def freeze_unused_parameters(self) -> None:
        """Freeze the parameters that no feature map depends on. DDP would wait for their gradients."""

    def extract_backbone_features(self, pixels: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def add_detail(self, pixels: Tensor, features: list[Tensor]) -> list[Tensor]:
        return [self.join([self.stem(pixels), features[0]]), *features[1:]] if self.has_detail_stem else features

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.add_detail(pixels, self.extract_backbone_features(pixels))


class ResNetEncoder(Encoder):
    """A ResNet's four stages. At output stride 16, the last one is dilated as in CE2P."""

    def __init__(self, spec: EncoderSpec, extra_channels: int, output_stride: int) -> None:
        super().__init__()
        self.backbone = create_timm_model(spec, output_stride=output_stride)
        self.channels = [stage["num_chs"] for stage in self.backbone.feature_info[1:]]
        _add_input_channels(next(m for m in self.backbone.conv1.modules() if isinstance(m, nn.Conv2d)), extra_channels)
        if output_stride == 16:
            # timm leaves the first convolution of the stage undilated.
            for module in self.backbone.layer4.modules():
                if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
                    module.dilation = module.padding = (2, 2)

    def extract_backbone_features(self, pixels: Tensor) -> list[Tensor]:
        return self.backbone.forward_intermediates(pixels, indices=[1, 2, 3, 4], intermediates_only=True)


class ViTEncoder(Encoder):
    """The normalized tokens of a ViT, such as DINOv2 or DINOv3, at four depths."""

    def __init__(self, spec: EncoderSpec, extra_channels: int) -> None:
        super().__init__()
        self.backbone = create_timm_model(spec, dynamic_img_size=True)
        if (block_count := len(self.backbone.blocks)) < 4:
            raise UserError(f"encoder={spec.name} has {block_count} blocks, but features are taken from four.")
        _add_input_channels(self.backbone.patch_embed.proj, extra_channels)
        self.depths = [block_count * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        self.channels = [self.backbone.embed_dim] * 4
        self.create_detail_stem(3 + extra_channels)

    def freeze_unused_parameters(self) -> None:
        for module in (self.backbone.fc_norm, self.backbone.attn_pool):
            if isinstance(module, nn.Module):
                module.requires_grad_(False)

    def extract_backbone_features(self, pixels: Tensor) -> list[Tensor]:
        patch_size = self.backbone.patch_embed.patch_size[0]
        size = _round_size(pixels, patch_size)
        tokens = self.backbone.forward_intermediates(
            _resize_pixels(pixels, size), indices=self.depths, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return [t.unflatten(1, (size[0] // patch_size, size[1] // patch_size)).permute(0, 3, 1, 2) for t in tokens]


def _split_batchnorm_activations(model: nn.Module) -> None:
    """Replace each BatchNormAct2d with plain layers. torch's SyncBatchNorm conversion would drop its activation."""
    for parent in list(model.modules()):
        for name, fused in parent.named_children():
            if type(fused) is BatchNormAct2d:
                norm = nn.BatchNorm2d(fused.num_features, fused.eps, fused.momentum, fused.affine)
                norm.load_state_dict({key: fused.state_dict()[key] for key in norm.state_dict()})
                setattr(parent, name, nn.Sequential(norm, fused.drop, fused.act))


class FeatureMapEncoder(Encoder):
    """Any timm model that supports `features_only`.

    The input is resized to a multiple of the largest stride, or to the model's own size if that is fixed.
    """

    def __init__(self, spec: EncoderSpec, extra_channels: int) -> None:
        super().__init__()
        dynamic_options = get_dynamic_size_options(spec)
        try:
            self.backbone = create_timm_model(spec, features_only=True, **dynamic_options)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UserError(f"encoder={spec.name} does not provide feature maps: {error}") from None
        _split_batchnorm_activations(self.backbone)
        self.input_channels = 3 + extra_channels
        strides, channels = self.backbone.feature_info.reduction(), self.backbone.feature_info.channels()
        # The finest map from stride 4 on, and the last three. A model with fewer maps repeats its first.
        first = next((index for index, stride in enumerate(strides) if stride >= DETAIL_STRIDE), 0)
        self.indices = [first, *(max(first, len(strides) - offset) for offset in (3, 2, 1))]
        self.channels, self.max_stride = [channels[index] for index in self.indices], strides[-1]
        self.is_channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
        config = timm.models.get_pretrained_cfg(spec.name)
        self.fixed_size: tuple[int, ...] | None = None
        if config and config.fixed_input_size and not dynamic_options:
            self.fixed_size = tuple(timm.layers.to_2tuple(spec.options.get("img_size", config.input_size[1:])))
        if extra_channels:
            convolutions = (module for module in self.backbone.modules() if isinstance(module, nn.Conv2d))
            if not (stems := [conv for conv in convolutions if conv.in_channels == 3 and conv.groups == 1]):
                raise UserError(
                    f"rnet.encoder={spec.name} has no input convolution for the mask. Set rnet.frozen=true."
                )
            for convolution in stems:
                _add_input_channels(convolution, extra_channels)
        if strides[first] > DETAIL_STRIDE:
            self.create_detail_stem(self.input_channels)

    def freeze_unused_parameters(self) -> None:
        if not (trainable := [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]):
            return
        was_training = self.backbone.training
        self.backbone.eval()
        with torch.enable_grad():
            features = self.extract_backbone_features(trainable[0].new_zeros(1, self.input_channels, 64, 64))
            gradients = torch.autograd.grad([feature.sum() for feature in features], trainable, allow_unused=True)
        self.backbone.train(was_training)
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def extract_backbone_features(self, pixels: Tensor) -> list[Tensor]:
        features = self.backbone(_resize_pixels(pixels, self.fixed_size or _round_size(pixels, self.max_stride)))
        selected = [features[index] for index in self.indices]
        return [feature.permute(0, 3, 1, 2) for feature in selected] if self.is_channels_last else selected


def build_encoder(spec: EncoderSpec, *, extra_channels: int = 0, output_stride: int = 16) -> Encoder:
    """Create an encoder whose input has 3 + `extra_channels` channels. Only ResNets use `output_stride`."""
    if timm.models.is_model_in_modules(spec.architecture, ["resnet"]):
        return ResNetEncoder(spec, extra_channels, output_stride)
    if timm.models.is_model_in_modules(spec.architecture, ["vision_transformer", "eva"]):
        return ViTEncoder(spec, extra_channels)
    return FeatureMapEncoder(spec, extra_channels)
