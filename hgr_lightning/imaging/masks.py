"""Mask files: reading, writing as palette PNGs, and matching them with images."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hgr_lightning.errors import UserError, raise_if_errors
from hgr_lightning.imaging.images import IMAGE_SUFFIXES, open_image
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.mask_decoding import decode_mask
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.utils.files import write_atomically
from hgr_lightning.utils.threads import map_in_threads

_IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_MASK_NAME_SUFFIX = re.compile(
    rf"({_IMAGE_SUFFIX_PATTERN})?([-_. ](masks?|seg|segmentation|labels?|gt|parse|parsing))?$", re.IGNORECASE
)
MAX_ASPECT_RATIO_ERROR = 0.02


def count_values(ids: np.ndarray) -> np.ndarray:
    """Return the histogram of a uint8 mask over its 256 values."""
    return np.array(Image.fromarray(ids).histogram())


def read_mask(path: Path, mask_format: MaskFormat) -> np.ndarray:
    """Return the class ids of a mask that any tool saved."""
    return decode_mask(path, mask_format).ids


def match_masks(image_ids: Collection[str], masks: Mapping[str, Path], errors: list[str]) -> dict[str, Path]:
    """Key masks by their image's id, which a mask's name may extend (`a_mask`, `a.jpg`). Others keep their name."""
    matches = defaultdict(list)
    for name, path in masks.items():
        stripped = name if name in image_ids else _MASK_NAME_SUFFIX.sub("", name, count=1)
        matches[stripped if stripped in image_ids else name].append(path)
    for paths in matches.values():
        if len(paths) > 1:
            errors.append(f"{' and '.join(map(str, paths))}: two masks for one image; remove one")
    return {name: paths[0] for name, paths in matches.items()}


def read_index_mask(path: Path) -> np.ndarray:
    """Return the palette indices of a file that `write_mask` wrote."""
    with open_image(path) as image:
        return np.asarray(image)


def compute_mask_digest(ids: np.ndarray) -> str:
    return hashlib.sha256(str(ids.shape).encode() + ids.tobytes()).hexdigest()[:16]


def _compute_signature(ids: np.ndarray) -> str:
    return f"hgr_lightning, model-labelled, {zlib.crc32(np.ascontiguousarray(ids).data):08x}"


def write_mask(path: Path, ids: np.ndarray, labels: LabelSet) -> None:
    image = Image.fromarray(ids)
    image.putpalette(labels.palette.tobytes())
    png_info = PngInfo()
    png_info.add_text("Software", _compute_signature(ids))
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", compress_level=3, pnginfo=png_info)


def is_unedited_prediction(path: Path) -> bool:
    """Return whether `write_mask` wrote this file and its pixels are unchanged, so that it is safe to replace."""
    try:
        with open_image(path) as image:
            signature = image.info.get("Software")
            return (
                bool(signature)
                and not image.has_transparency_data
                and signature == _compute_signature(np.asarray(image))
            )
    except UserError:
        return False


def check_masks_replaceable(targets: Iterable[Path], hint: str) -> None:
    """Raise if any target exists and is not an unedited prediction, since an annotation cannot be regenerated."""
    existing = [path for path in targets if path.exists()]
    annotations = [
        str(p)
        for p, is_unedited in zip(existing, map_in_threads(is_unedited_prediction, existing), strict=True)
        if not is_unedited
    ]
    raise_if_errors(f"These files are not unedited predictions, and would be overwritten. {hint}:", annotations)


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    # Plain INTER_NEAREST shifts the mask by half a pixel against its image.
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def check_aspect_ratio(name: Path | str, mask_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
    """Raise unless the mask is the image at some scale, up to the rounding of its sides."""
    (mask_height, mask_width), (height, width) = mask_shape[:2], image_shape[:2]
    error = abs(mask_height * width - mask_width * height)
    if error >= max(height, width, mask_height, mask_width) or error > MAX_ASPECT_RATIO_ERROR * mask_height * width:
        raise UserError(
            f"{name}: its size is {mask_width}×{mask_height}, but the upright image is {width}×{height}, "
            "which is another aspect ratio"
        )
