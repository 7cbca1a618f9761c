"""How the ids and colors in a data set's mask files map to class ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hgr_lightning.imaging.labels import IGNORE, Color, LabelSet, get_voc_color


@dataclass(frozen=True)
class MaskFormat:
    """The encoding of a set of mask files.

    Attributes:
        labels: The classes that the files are decoded to.
        class_by_id: The class id, or IGNORE, of each valid id in a file.
        class_by_color: The class id, or IGNORE, of each valid color in a file.
        has_explicit_colors: Whether the user listed the colors. Only then can a grayscale file hold colors.
        shared_palette: A palette of other colors that the files share, which makes it an index table.
        rejects_interpolation: Whether ids that smooth scaling blended are an error.
    """

    labels: LabelSet
    class_by_id: Mapping[int, int]
    class_by_color: Mapping[Color, int]
    has_explicit_colors: bool
    shared_palette: tuple[Color, ...] | None = None
    rejects_interpolation: bool = True

    @classmethod
    def from_labels(cls, labels: LabelSet) -> Self:
        """Return the format of files whose ids are the class ids."""
        return cls.from_file_order(labels, range(len(labels)), labels.colors)

    @classmethod
    def from_file_order(
        cls,
        labels: LabelSet,
        class_ids: Sequence[int],
        colors: Sequence[Color] | None,
        ignored_ids: Sequence[int] = (),
        ignored_colors: Sequence[Color] = (),
    ) -> Self:
        """Return the format in which id `i`, and `colors[i]` or by default VOC's color `i`, mean `class_ids[i]`."""
        class_by_id = {IGNORE: IGNORE} | dict(enumerate(class_ids)) | dict.fromkeys(ignored_ids, IGNORE)
        class_by_color = {get_voc_color(file_id): IGNORE for file_id in (IGNORE, *ignored_ids)}
        for file_id in range(len(class_ids)):
            class_by_color[colors[file_id] if colors else get_voc_color(file_id)] = class_by_id[file_id]
        return cls(labels, class_by_id, class_by_color | dict.fromkeys(ignored_colors, IGNORE), colors is not None)

    def to_key(self) -> list[object]:
        """Return everything that determines a decoded mask, as JSON data."""
        tables = sorted(self.class_by_id.items()), sorted(self.class_by_color.items())
        return [len(self.labels), *tables, self.has_explicit_colors, self.shared_palette, self.rejects_interpolation]


def parse_palette(flat_palette: Sequence[int] | None) -> tuple[Color, ...]:
    """Convert Pillow's flat list of channel values to colors."""
    return tuple(map(tuple, np.reshape(flat_palette or [], (-1, 3)).tolist()))
