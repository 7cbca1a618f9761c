"""The types that a data set reader returns: samples, their mask reader and their splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.mask_decoding import DecodedMask, decode_mask, detect_shared_palette
from hgr_lightning.imaging.mask_format import MaskFormat

PALETTE_SAMPLE_COUNT = 200


class Sample(NamedTuple):
    """An image and its optional mask. Paths are strings, because a Path takes several times the memory."""

    id: str
    image: str
    mask: str | None = None

    def get_mask_path(self, directory: Path) -> Path:
        return directory / f"{self.id}.png"


@dataclass(frozen=True)
class MaskReader:
    """Reads a sample's ground-truth mask. `decode` must be picklable, because it is sent to the workers."""

    mask_format: MaskFormat
    decode: Callable[[Path, MaskFormat], DecodedMask] = decode_mask

    @classmethod
    def for_benchmark(cls, labels: LabelSet, samples: Sequence[Sample]) -> Self:
        """Return a reader that takes published masks as they are. Their palette is detected from a subset."""
        mask_format = replace(MaskFormat.from_labels(labels), rejects_interpolation=False)
        paths = [Path(sample.mask) for sample in samples[:PALETTE_SAMPLE_COUNT] if sample.mask]
        return cls(detect_shared_palette(paths, mask_format))

    @property
    def labels(self) -> LabelSet:
        return self.mask_format.labels

    def decode_sample(self, sample: Sample) -> DecodedMask:
        assert sample.mask is not None, f"{sample.id} has no ground-truth mask to read"
        return self.decode(Path(sample.mask), self.mask_format)

    def __call__(self, sample: Sample) -> np.ndarray:
        return self.decode_sample(sample).ids


@dataclass(frozen=True)
class Catalog:
    """The samples of a data set, by split.

    Attributes:
        val: In user data without a val list, this is empty until the masks have been validated.
        extra: The images that have no mask.
        errors: The reader's errors, which are raised together with those of the files' contents.
        unscored: Images that are held out like val, but have no usable mask.
    """

    mask_reader: MaskReader
    train: Sequence[Sample]
    val: Sequence[Sample]
    test: Sequence[Sample] = ()
    extra: Sequence[Sample] = ()
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_user_data: bool = False
    unscored: Sequence[Sample] = ()

    @property
    def labels(self) -> LabelSet:
        return self.mask_reader.labels

    def require_split(self, split: str) -> Sequence[Sample]:
        if not (samples := getattr(self, split)):
            raise UserError(f"The data has no {split} images. Check data.root and its id lists.")
        return samples
