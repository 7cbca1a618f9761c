"""Label sets: class names in id order, flip pairs and colors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from hgr_lightning.errors import UserError

IGNORE = 255
Color = tuple[int, int, int]
_SIDE_WORDS = frozenset({"left", "right", "l", "r"})


@cache
def get_voc_color(index: int) -> Color:
    """Return PASCAL VOC's color, which distributes the bits of `index` over the channels from the top bit down."""
    red, green, blue = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3)
    )
    return red, green, blue


def normalize_class_name(name: str) -> str:
    """Remove case and separators from a name, so that Left_Arm equals left-arm."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def _split_words(name: str) -> list[str]:
    """Split at punctuation and at case changes: `LShoe`, `l_shoe` and `shoe.L` all contain the word `l`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).casefold())


def _list_right_side_keys(name: str) -> list[str]:
    """Return the keys that a left-side name's partner could have."""
    key = normalize_class_name(name)
    if "left" in key:
        return [key.replace("left", "right")]
    # A leading l needs no separator, as in PASCAL's `luarm`.
    positions = [i for i, letter in enumerate(key) if letter == "l" and (i == 0 or "l" in _split_words(name))]
    return [f"{key[:i]}r{key[i + 1 :]}" for i in positions]


@dataclass(frozen=True)
class LabelSet:
    names: tuple[str, ...]
    flip_pairs: tuple[tuple[str, str], ...]
    colors: tuple[Color, ...] | None = None

    def __post_init__(self) -> None:
        if not 2 <= len(self.names) <= IGNORE:
            raise UserError(f"There must be 2 to {IGNORE} classes, background first, not {len(self.names)}.")
        keys = [normalize_class_name(name) for name in self.names]
        if invalid := [
            name for name in self.names if not normalize_class_name(name) or keys.count(normalize_class_name(name)) > 1
        ]:
            raise UserError(f"Class names must be distinct and not empty: {invalid}.")
        paired = [name for pair in self.flip_pairs for name in pair]
        if invalid := [name for name in paired if name not in self.names or paired.count(name) > 1]:
            raise UserError(f"Each name in flip_pairs must be a class, and occur once: {invalid}.")
        if self.colors is not None and not len(self.colors) == len(set(self.colors)) == len(self.names):
            raise UserError(f"colors must give a different color to each of the {len(self.names)} classes.")

    @classmethod
    def from_names(cls, names: Sequence[str], colors: tuple[Color, ...] | None = None) -> Self:
        """Pair the names that differ only in left and right, or in l and r."""
        unpaired, pairs = {normalize_class_name(name): name for name in names}, []
        for name in names:
            partner_key = next((key for key in _list_right_side_keys(name) if key in unpaired), None)
            if partner_key and normalize_class_name(name) in unpaired:
                pairs.append((unpaired.pop(normalize_class_name(name)), unpaired.pop(partner_key)))
        return cls(tuple(names), tuple(pairs), colors)

    def find_unpaired_sides(self) -> list[str]:
        """Return the names that state a side but are in no flip pair."""
        paired = {name for pair in self.flip_pairs for name in pair}
        return [name for name in self.names if name not in paired and _SIDE_WORDS & set(_split_words(name))]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        colors = tuple(map(tuple, fields["colors"])) if fields["colors"] else None
        return cls(tuple(fields["classes"]), tuple(map(tuple, fields["flip_pairs"])), colors)

    def to_dict(self) -> dict[str, Any]:
        return {"classes": self.names, "flip_pairs": self.flip_pairs, "colors": self.colors}

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def flip_lookup_table(self) -> np.ndarray:
        """The value of each of the 256 mask values after a horizontal flip."""
        table = np.arange(256, dtype=np.uint8)
        for pair in self.flip_pairs:
            first, second = map(self.names.index, pair)
            table[first], table[second] = second, first
        return table

    @cached_property
    def palette(self) -> np.ndarray:
        table = np.array([get_voc_color(index) for index in range(256)], np.uint8)
        if self.colors:
            table[: len(self)] = self.colors
        return table

    def map_class_ids(self, other: "LabelSet") -> dict[int, int]:
        """Map this set's ids to the ids of `other`, for the classes that both contain."""
        other_ids = {normalize_class_name(name): index for index, name in enumerate(other.names)}
        return {
            index: other_ids[key] for index, key in enumerate(map(normalize_class_name, self.names)) if key in other_ids
        }


def _create_label_set(names: str) -> LabelSet:
    return LabelSet.from_names(names.split())


LIP = _create_label_set(
    "background hat hair glove sunglasses upper-clothes dress coat socks pants jumpsuits scarf skirt face "
    "left-arm right-arm left-leg right-leg left-shoe right-shoe"
)
ATR = _create_label_set(
    "background hat hair sunglasses upper-clothes skirt pants dress belt left-shoe right-shoe face "
    "left-leg right-leg left-arm right-arm bag scarf"
)
PASCAL_PERSON_PART = _create_label_set("background head torso upper-arms lower-arms upper-legs lower-legs")
