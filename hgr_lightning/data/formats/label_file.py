"""labels.yaml."""

import re
import reprlib
from pathlib import Path
from typing import Any

import yaml
from PIL import ImageColor

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import ATR, IGNORE, LIP, Color, LabelSet, get_voc_color, normalize_class_name
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.utils.files import read_text

_EXAMPLE = "classes: [background, hair, left-arm, right-arm]"
_KEYS = ("classes", "colors", "flip_pairs", "ignore")
MAX_FILE_BYTES = 100_000
_BACKGROUND_KEYS = ("background", "bg")
# Labeling tools list these beside the classes, for pixels that have no class.
_PSEUDO_CLASS_KEYS = ("ignore", "ignored", "void", "unlabeled", "unlabelled")
# labelme lists this first, with id -1.
_LABELME_IGNORE = "__ignore__"
# YAML aliases let a small file describe a value whose full repr is gigabytes long.
_format_value = reprlib.Repr(maxlevel=2).repr


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so that `no` and `007` stay class names, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key occurs twice", problem_mark=node.start_mark)
        return mapping


def _parse_names(value: Any, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise UserError(f"`{key}` must be a list of names, as in `{_EXAMPLE}`.")
    return [name.strip() for name in value]


def _parse_color(value: Any) -> Color:
    try:
        channels = ImageColor.getrgb(value)[:3] if isinstance(value, str) else [int(part) for part in value]
        red, green, blue = bytes(channels)
    except (ValueError, TypeError):
        raise UserError(f'{_format_value(value)} is not a color. Write [255, 0, 0], or "#ff0000" in quotes.') from None
    return red, green, blue


def _parse_colors(value: Any, names: list[str]) -> list[Color] | None:
    if not value:
        return None
    if isinstance(value, dict):
        if unmatched := sorted(value.keys() ^ set(names)):
            raise UserError(f"`colors` must name every class and nothing else: {unmatched}.")
        value = [value[name] for name in names]
    colors = [_parse_color(entry) for entry in value]
    if not len(colors) == len(set(colors)) == len(names):
        raise UserError(f"`colors` must give a different color to each of the {len(names)} classes.")
    return colors


def _parse_ignore(value: Any, names: list[str]) -> tuple[list[int], list[Color]]:
    """Return the ignored file ids and colors. An entry is a class name, an id or a color."""
    entries = value if isinstance(value, list) else [value] if value else []
    if len(entries) == 3 and all(isinstance(entry, str) and entry.isdecimal() for entry in entries):
        raise UserError(
            f"`ignore: [{', '.join(entries)}]` could be one color or three ids. Write a color as "
            f"[[{', '.join(entries)}]], and ids as [{', '.join(f'id {entry}' for entry in entries)}]."
        )
    ids, colors = [], []
    for entry in entries:
        if entry in names:
            ids.append(names.index(entry))
        elif (match := isinstance(entry, str) and re.fullmatch(r"(?:id )?(\d{1,3})", entry)) and int(
            match[1]
        ) <= IGNORE:
            ids.append(int(match[1]))
        else:
            try:
                colors.append(_parse_color(entry))
            except UserError:
                raise UserError(
                    f"`ignore` has {_format_value(entry)}, which is not a class name, an id up to {IGNORE} or a color."
                ) from None
    return ids, colors


def _order_classes(names: list[str], ignored_ids: list[int]) -> list[int]:
    """Return the file ids of the real classes, background first."""
    keys = {file_id: normalize_class_name(name) for file_id, name in enumerate(names) if file_id not in ignored_ids}
    if not keys:
        return []
    named_background = (file_id for known in _BACKGROUND_KEYS for file_id, key in keys.items() if key == known)
    background_id = next(named_background, min(keys))
    if keys[background_id] in {normalize_class_name(name) for name in (*LIP.names[1:], *ATR.names[1:])}:
        raise UserError(
            f"No class is named background, and the first, {names[background_id]!r}, is a part. "
            "Add background to `classes`, at its id."
        )
    return [background_id, *(i for i, key in keys.items() if i != background_id and key not in _PSEUDO_CLASS_KEYS)]


def _apply_flip_pairs(value: Any, labels: LabelSet) -> LabelSet:
    if value == "":
        if unpaired := labels.find_unpaired_sides():
            raise UserError(
                f"These classes name a side but have no partner: {unpaired}. Training mirrors images, so correct the "
                "spelling, or list the pairs in `flip_pairs` (`flip_pairs: []` for none)."
            )
        return labels
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise UserError("`flip_pairs` must be a list of pairs, as in `flip_pairs: [[left-arm, right-arm]]`.")
    explicit_pairs = [(first, second) for first, second in (_parse_names(pair, "flip_pairs") for pair in value)]
    # Explicit pairs add to the inferred ones. Only an empty list disables pairing.
    named = {name for pair in explicit_pairs for name in pair}
    inferred_pairs = [pair for pair in labels.flip_pairs if explicit_pairs and not named & set(pair)]
    return LabelSet(labels.names, (*explicit_pairs, *inferred_pairs), labels.colors)


def _parse_fields(fields: Any) -> MaskFormat:
    if not isinstance(fields, dict) or "classes" not in fields:
        raise UserError(f"It needs a line such as `{_EXAMPLE}`.")
    if unknown := sorted(fields.keys() - set(_KEYS)):
        raise UserError(f"Unknown keys {unknown}. The keys are {', '.join(_KEYS)}.")
    names = _parse_names(fields["classes"], "classes")
    if len(names) > IGNORE + 1:
        raise UserError(f"There must be 2 to {IGNORE} classes, not {len(names)}.")
    colors = _parse_colors(fields.get("colors"), names)
    ignored_colors = []
    if names[:1] == [_LABELME_IGNORE]:
        names, ignored_colors, colors = names[1:], (colors or [])[:1], colors and colors[1:]
    ignored_ids, listed_colors = _parse_ignore(fields.get("ignore"), names)
    file_ids = _order_classes(names, ignored_ids)
    # Classes keep their colors when they are renumbered, so that drafts can be read by color.
    class_colors = tuple(colors[i] if colors else get_voc_color(i) for i in file_ids)
    has_default_colors = colors is None and file_ids == list(range(len(file_ids)))
    labels = LabelSet.from_names([names[i] for i in file_ids], None if has_default_colors else class_colors)
    labels = _apply_flip_pairs(fields.get("flip_pairs", ""), labels)
    class_ids = [file_ids.index(i) if i in file_ids else IGNORE for i in range(len(names))]
    return MaskFormat.from_file_order(labels, class_ids, colors, ignored_ids, [*ignored_colors, *listed_colors])


def read_label_file(path: Path) -> MaskFormat:
    """Return the classes of a labels.yaml, and how its mask files encode them."""
    if not path.is_file():
        raise UserError(f"{path} is missing. It names the classes in id order, as in `{_EXAMPLE}`.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(f"{path} has {size} bytes, over the limit of {MAX_FILE_BYTES}.")
    text = read_text(path)
    try:
        # YAML forbids tabs as indentation, but editors insert them.
        return _parse_fields(yaml.load(text.expandtabs(4), _TextLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{location}: not valid YAML ({getattr(error, 'problem', error)}).") from None
    except RecursionError:
        raise UserError(f"{path}: its lists are nested too deeply.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
