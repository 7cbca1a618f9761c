"""Folding of BatchNorm layers into the preceding convolutions, for inference."""

from itertools import pairwise

from timm.layers import Conv2dSame, ConvNormAct
from timm.models._efficientnet_blocks import ConvBnAct, DepthwiseSeparableConv, EdgeResidual, InvertedResidual
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from hgr_lightning.models.layers import MultiScaleFusionConv
from hgr_lightning.models.pyramid import PooledBatchNorm, PyramidConv

# Types are matched exactly, because a subclass can add an activation or standardize its weights.
_CONVOLUTION_TYPES = (nn.Conv2d, Conv2dSame, MultiScaleFusionConv, PyramidConv)
_NORM_TYPES = (nn.BatchNorm2d, PooledBatchNorm)
# In these, a norm is the only consumer of the layer registered before it. In a pre-activation block it is not.
_SEQUENTIAL_TYPES = (nn.Sequential, ResNet, BasicBlock, Bottleneck, ConvNormAct)
_EFFICIENTNET_TYPES = (ConvBnAct, DepthwiseSeparableConv, EdgeResidual, InvertedResidual)


def _fold_layers(convolution: nn.Module, norm: nn.Module) -> bool:
    if type(convolution) not in _CONVOLUTION_TYPES or type(norm) not in _NORM_TYPES:
        return False
    assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return True


def fold_batch_norm(network: nn.Module) -> None:
    """Fold in place each BatchNorm that is known to follow a convolution directly. Others stay as they are."""
    for parent in list(network.modules()):
        if type(parent) not in (*_SEQUENTIAL_TYPES, *_EFFICIENTNET_TYPES):
            continue
        for (_, previous), (name, current) in pairwise(list(parent.named_children())):
            convolution = previous[-1] if type(previous) is nn.Sequential and len(previous) else previous
            if type(current) is nn.Sequential and len(current):
                if _fold_layers(convolution, current[0]):
                    current[0] = nn.Identity()
            elif _fold_layers(convolution, current):
                setattr(parent, name, nn.Identity())
