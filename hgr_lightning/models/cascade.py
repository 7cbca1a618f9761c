"""The cascade of Eq. 16, which corrects local errors and then global ones."""

from typing import NamedTuple

from torch import Tensor, nn

from hgr_lightning.models.gsm import GSM, GSMOutput
from hgr_lightning.models.layers import build_conv_block
from hgr_lightning.models.lcm import LCM
from hgr_lightning.models.part_graphs import PartGSM, PartLCM


class RNetOutput(NamedTuple):
    logits: Tensor
    auxiliary_logits: Tensor | None
    graph: GSMOutput | None


class Cascade(nn.Module):
    def __init__(
        self, *, num_classes: int, channels: int, gsm: GSM | PartGSM | None, lcm: LCM | PartLCM | None
    ) -> None:
        super().__init__()
        self.gsm, self.lcm = gsm, lcm
        self.phi = nn.Sequential(build_conv_block(channels, channels, 3), nn.Conv2d(channels, num_classes, 1))

    def forward(self, features: Tensor, mask: Tensor, encoded: Tensor) -> RNetOutput:
        # LCM is applied first but needs Z_g, which depends only on the input mask.
        graph = self.gsm(mask, encoded) if self.gsm else None
        auxiliary_logits = None
        if self.lcm:
            features, auxiliary_logits = self.lcm(features, graph.nodes if graph else None, encoded)
        logits = self.phi(features)
        if self.gsm and graph:
            logits = self.gsm.correct_logits(logits, graph.nodes, mask)
        return RNetOutput(logits, auxiliary_logits, graph)
