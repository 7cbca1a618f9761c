"""Decoding of PNG masks, as labeling tools and image editors save them, to class ids.

A file is first reduced to its distinct pixel values. Each interpretation (palette indices, colors, ids in the
channels, black and white) that explains all of them is a candidate. The candidates must agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.images import apply_orientation, open_image
from hgr_lightning.imaging.labels import IGNORE, Color, get_voc_color
from hgr_lightning.imaging.mask_format import MaskFormat, parse_palette
from hgr_lightning.utils.threads import collect_errors, map_in_threads

INDICES, COLORS, IDS, BINARY, SAMPLES = "palette indices", "colors", "ids", "black and white", "low-bit samples"
MAX_DISTINCT_VALUES = 1 << 16
# Pillow expands gray samples of fewer than 8 bits by these factors.
_SAMPLE_SCALES = {"1": 255, "L;2": 85, "L;4": 17}
# Smooth scaling puts a ramp on 30% or more of the id transitions; the masks of LIP, ATR and CCP have almost none.
MIN_RAMP_FRACTION, MIN_RAMP_COUNT = 0.2, 30

Candidates = dict[str, list[int]]


class DecodedMask(NamedTuple):
    ids: np.ndarray
    interpretation: str


class _PixelValues(NamedTuple):
    """An image as one code for each pixel, and the RGBA value of each code that occurs."""

    codes: np.ndarray
    rgba_by_code: dict[int, tuple[int, int, int, int]]


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Convert 16-bit samples, which hold either ids or 8-bit values scaled by 257."""
    if not (values % 257).any():
        return (values // 257).astype(np.uint8)
    values = np.where(values == 65535, IGNORE, values)
    if values.max() > IGNORE:
        raise UserError(f"values outside the label set, from {values.min()} to {values.max()}")
    return values.astype(np.uint8)


def _factorize_channels(rgba: np.ndarray) -> _PixelValues:
    rgba = np.ascontiguousarray(rgba)
    counts = Image.fromarray(rgba).getcolors(MAX_DISTINCT_VALUES)
    if counts is None:
        raise UserError(f"more than {MAX_DISTINCT_VALUES} colors: this is an image or an overlay, not a mask")
    packed_values = np.sort(np.array([value for _, value in counts], np.uint8).view(np.uint32)[:, 0])
    codes = np.empty(rgba.shape[:2], np.uint16)
    for top in range(0, len(codes), 256):
        codes[top : top + 256] = np.searchsorted(packed_values, rgba[top : top + 256].view(np.uint32)[..., 0])
    rows = packed_values.view(np.uint8).reshape(-1, 4).tolist()
    return _PixelValues(codes, {code: (red, green, blue, alpha) for code, (red, green, blue, alpha) in enumerate(rows)})


def _factorize_pixels(path: Path, image: Image.Image, raw_mode: str) -> _PixelValues:
    transparency = image.info.get("transparency")
    if ";16" in raw_mode:
        # Pillow keeps only the high byte of 16-bit color channels, which would turn every id into 0.
        encoded = np.fromfile(path, np.uint8)
        samples = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))
        samples = np.dstack([samples] * 3) if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]
        if samples.shape[2] == 4:
            alpha = samples[..., 3] // 257
        else:
            alpha = 255 * (samples != (-1 if transparency is None else transparency)).any(-1)
        rgb = _convert_to_uint8(samples[..., :3] * (alpha > 0)[..., None])
        rgba = Image.fromarray(np.dstack([rgb, alpha.astype(np.uint8)]))
        return _factorize_channels(np.asarray(apply_orientation(rgba, source=image)))
    image = apply_orientation(image)
    if image.mode not in ("P", "L", "1"):
        return _factorize_channels(np.asarray(image.convert("RGBA")))
    if image.mode == "P":
        colors = (*parse_palette(image.getpalette()), *[(0, 0, 0)] * 256)
    else:
        colors = tuple((value,) * 3 for value in range(256))
        image = image.convert("L") if image.mode == "1" else image
        if raw_mode in ("L;2", "L;4") and transparency is not None:
            transparency *= _SAMPLE_SCALES[raw_mode]
    alphas = dict(enumerate(transparency)) if isinstance(transparency, bytes) else {transparency: 0}
    used_codes = np.flatnonzero(image.histogram()).tolist()
    return _PixelValues(np.asarray(image), {code: (*colors[code], alphas.get(code, 255)) for code in used_codes})


def _select_visible_colors(values: _PixelValues) -> dict[int, Color]:
    """Drop the transparent codes. Alpha is relative to each color's maximum, as a whole layer may be translucent."""
    max_alpha: dict[Color, int] = {}
    for red, green, blue, alpha in values.rgba_by_code.values():
        max_alpha[red, green, blue] = max(alpha, max_alpha.get((red, green, blue), 0))
    return {code: rgba[:3] for code, rgba in values.rgba_by_code.items() if 2 * rgba[3] > max_alpha[rgba[:3]]}


def _look_up_all(table: Mapping[Any, int], keys: Sequence[Any]) -> list[int] | None:
    return [table[key] for key in keys] if all(key in table for key in keys) else None


def _is_gray(colors: Sequence[Color]) -> bool:
    return all(red == green == blue for red, green, blue in colors)


def _has_single_channel(colors: Sequence[Color]) -> bool:
    return _is_gray(colors) or not any(green or blue for _, green, blue in colors)


def _interpret_colors(colors: Sequence[Color], mask_format: MaskFormat, *, is_grayscale_file: bool) -> Candidates:
    """Return the class of each color under each valid interpretation."""
    values = [color[0] for color in colors]
    by_id = _look_up_all(mask_format.class_by_id, values) if _has_single_channel(colors) else None
    can_hold_colors = mask_format.has_explicit_colors or not is_grayscale_file
    by_color = _look_up_all(mask_format.class_by_color, colors) if can_hold_colors else None
    has_only_black_and_white = set(values) <= {0, IGNORE}
    if by_color is not None and IGNORE in values and has_only_black_and_white:
        # The label set lists this color, so it is not the ignore id.
        return {COLORS: by_color}
    is_binary = len(mask_format.labels) == 2 and _is_gray(colors) and max(values, default=0) >= 128
    if is_binary and by_color is None and (by_id is None or has_only_black_and_white):
        return {BINARY: [int(value >= 128) for value in values]}
    return {name: ids for name, ids in ((COLORS, by_color), (IDS, by_id)) if ids is not None}


def _interpret_values(visible: dict[int, Color], mode: str, raw_mode: str, mask_format: MaskFormat) -> Candidates:
    codes, colors = list(visible), list(visible.values())
    candidates = _interpret_colors(colors, mask_format, is_grayscale_file=mode in ("1", "L", "LA", "I;16"))
    if mode == "P":
        by_index = _look_up_all(mask_format.class_by_id, codes)
        if by_index is not None and colors == [get_voc_color(code) for code in codes]:
            # VOC's gray (128, 128, 128) is not a gray level here.
            return {INDICES: by_index} | {name: ids for name, ids in candidates.items() if name == COLORS}
        # Tools give the ignore index any color.
        class_colors = [color for code, color in visible.items() if code != IGNORE]
        class_indices = _look_up_all(mask_format.class_by_id, [code for code in codes if code != IGNORE])
        if by_index is not None and class_indices == _look_up_all(mask_format.class_by_color, class_colors):
            return candidates if IGNORE not in codes or BINARY in candidates else {INDICES: by_index}
    elif raw_mode in _SAMPLE_SCALES and candidates.keys() <= {IDS}:
        by_sample = _look_up_all(mask_format.class_by_id, [code // _SAMPLE_SCALES[raw_mode] for code in codes])
        candidates |= {SAMPLES: by_sample} if by_sample is not None else {}
    return candidates


def _raise_uninterpretable(visible: dict[int, Color], mode: str, mask_format: MaskFormat) -> None:
    colors, valid_ids = list(visible.values()), mask_format.class_by_id
    is_voc_palette = mode == "P" and colors == [get_voc_color(code) for code in visible]
    if is_voc_palette or _is_gray(colors):
        values = sorted(set(visible if is_voc_palette else (color[0] for color in colors)) - valid_ids.keys())
        raise UserError(
            f"values outside the label set: {', '.join(map(str, values[:8]))} "
            f"(valid ids are 0 to {max(valid_ids.keys() - {IGNORE})}, and {IGNORE} means ignore)"
        )
    unknown = sorted(set(colors) - mask_format.class_by_color.keys())
    raise UserError(
        f"colors outside the label set, such as {', '.join(map(str, unknown[:3]))}; "
        "list them under `colors` or `ignore` in labels.yaml, and export masks without smoothing"
    )


def _select_candidate(candidates: Candidates, has_transparent_pixels: bool, mask_format: MaskFormat) -> str:
    if len(candidates) > 1 and not has_transparent_pixels:
        # An all-black file is background even where id 0 or black is another class: no part fills a whole image.
        candidates = {name: ids for name, ids in candidates.items() if ids == [0]} or candidates
    (first, first_ids), *others = candidates.items()
    for other, other_ids in others:
        if differing := [pair for pair in zip(first_ids, other_ids, strict=True) if pair[0] != pair[1]]:
            names = ["ignore" if i == IGNORE else repr(mask_format.labels.names[i]) for i in differing[0]]
            raise UserError(
                f"ambiguous: the same pixels are {names[0]} if read as {first}, and {names[1]} if read as {other}; "
                "save it as an 8-bit grayscale PNG of ids, or as an RGB PNG in the label set's colors"
            )
    return first


def _check_not_interpolated(values: np.ndarray) -> None:
    """Raise if many id transitions are ramps: pixels whose value lies strictly between their two neighbors'."""
    steps = np.sign(np.diff(values[:: max(1, len(values) // 200)].astype(np.int16), axis=1))
    ramp_count = np.count_nonzero(steps[:, 1:] * steps[:, :-1] > 0)
    if ramp_count >= max(MIN_RAMP_COUNT, MIN_RAMP_FRACTION * np.count_nonzero(steps)):
        raise UserError(
            "smooth scaling or a soft brush blended its ids, which creates other classes along the borders; "
            "scale masks with nearest-neighbor interpolation, and draw without anti-aliasing"
        )


def _apply_table(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return cv2.LUT(codes, table[:256]) if codes.dtype == np.uint8 else table[codes]


def decode_mask(path: Path, mask_format: MaskFormat) -> DecodedMask:
    """Return a mask file's upright class ids. Raise UserError if it has no interpretation, or several that differ."""
    with open_image(path) as image:
        if not isinstance(image, PngImageFile):
            raise UserError(f"a {image.format} mask; export masks as PNG, which keeps every id exact")
        raw_mode = str(image.tile[0][3])
        values = _factorize_pixels(path, image, raw_mode)
        visible = _select_visible_colors(values)
        has_transparent_pixels = len(visible) < len(values.rgba_by_code)
        if not visible and len(values.rgba_by_code) > 1:
            raise UserError("all of its pixels are transparent; save it without the alpha channel")
        palette = _trim_palette(parse_palette(image.getpalette()), mask_format) if image.mode == "P" else ()
        by_index = _look_up_all(mask_format.class_by_id, list(visible))
        if palette and by_index is not None and _is_prefix(palette, mask_format.shared_palette):
            candidates = {INDICES: by_index}
        elif not (candidates := _interpret_values(visible, image.mode, raw_mode, mask_format)):
            _raise_uninterpretable(visible, image.mode, mask_format)
        interpretation = _select_candidate(candidates, has_transparent_pixels, mask_format)
        class_ids = candidates[interpretation]
        has_one_color = len({rgba[:3] for rgba in values.rgba_by_code.values()}) == 1
        if has_one_color and len(values.rgba_by_code) > 1 and set(class_ids) <= {0, IGNORE}:
            raise UserError("it has one color, so its shapes are only in the transparency or the palette indices")
        table = np.zeros(max(256, len(values.rgba_by_code)), np.uint8)
        if interpretation == IDS and mask_format.rejects_interpolation:
            table[list(visible)] = [color[0] for color in visible.values()]
            _check_not_interpolated(_apply_table(table, values.codes))
        table[list(visible)] = class_ids
        return DecodedMask(_apply_table(table, values.codes), interpretation)


def _trim_palette(palette: tuple[Color, ...], mask_format: MaskFormat) -> tuple[Color, ...]:
    """Keep the entries of the valid class indices, without the black that pads a short palette."""
    length = min(len(palette), max(mask_format.class_by_id.keys() - {IGNORE}) + 1)
    while length > 1 and palette[length - 1] == (0, 0, 0):
        length -= 1
    return palette[:length]


def _is_prefix(palette: tuple[Color, ...], other: tuple[Color, ...] | None) -> bool:
    return other is not None and other[: len(palette)] == palette


def _is_foreign(palette: tuple[Color, ...], mask_format: MaskFormat) -> bool:
    """Return whether a palette is not VOC's, not readable by color, and not a reordered one with stray colors."""
    if palette == tuple(map(get_voc_color, range(len(palette)))):
        return False
    known = mask_format.class_by_color
    moved = [c for index, c in enumerate(palette) if c in known and known[c] != mask_format.class_by_id.get(index)]
    return not _interpret_colors(palette, mask_format, is_grayscale_file=False) and 2 * len(moved) < len(palette) - 1


def detect_shared_palette(paths: Sequence[Path], mask_format: MaskFormat) -> MaskFormat:
    """Return `mask_format` with the foreign palette, if any, that all masks with a foreign palette share.

    An editor renumbers each file's palette separately, so one file alone is no evidence of an index table.
    """

    def read_palette(path: Path) -> tuple[Color, ...]:
        with open_image(path) as image:
            # `getpalette` would decode the pixels.
            raw_palette = (
                image.palette.palette if image.format == "PNG" and image.mode == "P" and image.palette else b""
            )
            return _trim_palette(parse_palette(list(raw_palette)), mask_format)

    # Unreadable files are reported when they are decoded.
    palettes = [palette for palette in map_in_threads(collect_errors(read_palette, []), paths, 64) if palette]
    foreign = {palette for palette in set(palettes) if _is_foreign(palette, mask_format)}
    longest = max(foreign, key=len, default=None)
    is_shared = sum(palette in foreign for palette in palettes) > 1 and all(_is_prefix(p, longest) for p in foreign)
    return replace(mask_format, shared_palette=longest if is_shared else None)
