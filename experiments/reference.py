"""CE2P and its loss as published: every feature map is upsampled, concatenated and then convolved.

It uses the layers of the optimized network, so that both can be compared on the same weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.models.ce2p import CE2P, CE2POutput
from hgr_lightning.models.layers import upsample
from hgr_lightning.models.pyramid import GRIDS


def _concatenate_and_convolve(layers: nn.Module, maps: list[Tensor]) -> Tensor:
    convolution, *rest = layers if isinstance(layers, nn.Sequential) else [layers]
    size = max(features.shape[-2:] for features in maps)
    features = nn.Conv2d.forward(convolution, torch.cat([upsample(features, size) for features in maps], 1))  # type: ignore[arg-type]
    return nn.Sequential(*rest)(features)


def run_reference_network(network: CE2P, pixels: Tensor) -> CE2POutput:
    """Run the unoptimized forward pass on normalized batch × RGB × height × width `pixels`."""
    stages = network.encoder(pixels)
    levels = [
        upsample(level(functional.adaptive_avg_pool2d(stages[3], grid)), stages[3].shape[-2:])
        for grid, level in zip(GRIDS, network.context.levels, strict=True)
    ]
    context = _concatenate_and_convolve(network.context.join, [*levels, stages[3]])
    decoder = network.decoder
    decoded = decoder.refine(
        _concatenate_and_convolve(decoder.join, [decoder.context(context), decoder.detail(stages[0])])
    )
    edges = network.edge(stages[:3])
    edge = _concatenate_and_convolve(network.edge.join, [network.edge.detect(features) for features in edges])
    fused = network.classify(network.dropout(_concatenate_and_convolve(network.fusion, [decoded, *edges])))
    return CE2POutput(fused, decoder.classify(decoded), edge)


def compute_reference_loss(output: CE2POutput, masks: Tensor, edges: Tensor) -> Tensor:
    fused, parsing, edge = (upsample(logits, masks.shape[-2:]) for logits in output)
    on, off = (edges == 1).sum().item(), (edges == 0).sum().item()
    weights = edge.new_tensor([on, off]) / (on + off)
    return (
        functional.cross_entropy(fused, masks, ignore_index=IGNORE)
        + functional.cross_entropy(parsing, masks, ignore_index=IGNORE)
        + functional.cross_entropy(edge, edges, weights, ignore_index=IGNORE)
    )
