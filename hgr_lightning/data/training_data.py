"""The files that a network is trained and validated on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hgr_lightning.config.settings import MaskNoise
from hgr_lightning.data.catalog import MaskReader, Sample


@dataclass(frozen=True)
class TrainingData:
    """All data that affects a network's weights. The fields from `input_masks` on are for an R-Net.

    Attributes:
        pseudo_labels: The directory of the masks of `unlabeled`.
        labeled_share: The fraction of labeled images in a batch. None samples all images uniformly.
        input_masks: The directory of an S-Net's masks of `labeled`.
        views: The number of fixed augmentations of each image. None augments every example anew.
    """

    mask_reader: MaskReader
    labeled: Sequence[Sample]
    unlabeled: Sequence[Sample] = ()
    pseudo_labels: Path | None = None
    labeled_share: float | None = None
    input_masks: Path | None = None
    noise: MaskNoise | None = None
    views: int | None = None


@dataclass(frozen=True)
class DataSplits:
    """Training data, and the val samples with an R-Net's input masks for them."""

    train: TrainingData
    val: Sequence[Sample]
    val_input_masks: Path | None = None
