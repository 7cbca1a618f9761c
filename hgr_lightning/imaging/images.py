"""Decoding of images in any supported format to upright 8-bit RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hgr_lightning.errors import UserError
from hgr_lightning.utils.file_types import describe_wrong_file_type
from hgr_lightning.utils.files import format_duplicate_stem_error, group_by_id, normalize_unicode

# Phone cameras reach 200 megapixels.
MAX_PIXELS = 250_000_000
# The matrices that restore a mask grow with the length of each side.
MAX_SIDE = 32_768
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"}
)
_OVER_LIMIT = f"over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"

# Pillow's default limit is below that of phone cameras. MAX_PIXELS is checked from the header, before decoding.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = str | Path | Image.Image | np.ndarray


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"{width}×{height} is {_OVER_LIMIT}")
    if max(width, height) > MAX_SIDE:
        raise UserError(f"{width}×{height} is over the limit of {MAX_SIDE} pixels a side; scale it down")
    if width * height == 0:
        raise UserError("the image has no pixels")


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image, and convert any error in the block to a UserError that names the file."""
    try:
        if path.stat().st_size == 0:
            raise UserError("the file is empty")
        with Image.open(path, formats=FORMATS) as image:
            _check_size(*image.size)
            yield image
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path}: {_OVER_LIMIT}") from None
    except UnidentifiedImageError:
        cause = describe_wrong_file_type(path) or f"damaged, or not one of {', '.join(FORMATS)}"
        raise UserError(f"{path}: {cause}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or f"truncated or damaged ({error})"
        raise UserError(f"{path}: {cause}") from None


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise UserError("floating-point pixels have no known brightness; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray(((np.asarray(image, np.int32).clip(0, 65535) + 128) // 257).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError as error:
            raise UserError(f"its CMYK color profile is unusable ({error}); save it as RGB") from None
        return np.asarray(converted)
    elif image.has_transparency_data:
        # The color of transparent pixels is arbitrary, so they are composited on white as in image viewers.
        cutout = image.convert("RGBA")
        image = Image.new("RGB", cutout.size, "white")
        image.paste(cutout, mask=cutout)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _get_transpose(image: Image.Image) -> Image.Transpose | None:
    # Pillow's TIFF reader applies the orientation when it loads, and then removes the tag.
    image.load()
    return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def apply_orientation(image: Image.Image, source: Image.Image | None = None) -> Image.Image:
    """Return `image` upright, by the EXIF orientation of `source`, which defaults to `image`.

    `ImageOps.exif_transpose` also rewrites the other tags, and raises if one has an unexpected type.
    """
    transpose = _get_transpose(source or image)
    return image if transpose is None else image.transpose(transpose)


class ImagePreview(NamedTuple):
    """An upright image, possibly reduced, and the height and width of the full one.

    `has_ambiguous_orientation` is true if its EXIF orientation moves the pixels but keeps the size.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    has_ambiguous_orientation: bool


def read_preview(path: Path, min_side: int = 1) -> ImagePreview:
    """Decode a whole image file, reducing a JPEG by up to 8 while its sides stay at least `min_side`."""
    with open_image(path) as image:
        width, height = stored_size = image.size
        reduced = image
        if is_jpeg := image.format in ("JPEG", "MPO"):
            _, box = image.draft(None, (min_side, min_side)) or (None, None)
            # The reduced size is rounded up, so the image covers only a fraction of the last row and column.
            reduced = image.resize(image.size, Image.Resampling.BILINEAR, box)
        upright = apply_orientation(reduced, source=image)
        if not is_jpeg:
            width, height = upright.size
        elif image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        return ImagePreview(
            _convert_to_rgb(upright), (height, width), upright is not reduced and (width, height) == stored_size
        )


def read_image_size(path: Path) -> tuple[int, int]:
    """Return an image's upright height and width. It raises for the same files as `read_image`, but is faster."""
    return read_preview(path).size


def read_image(image: ImageSource) -> np.ndarray:
    """Return an image as a uint8 height × width × RGB array."""
    if isinstance(image, str | Path):
        with open_image(Path(image)) as opened:
            return _convert_to_rgb(apply_orientation(opened))
    if isinstance(image, Image.Image):
        _check_size(*image.size)
        return _convert_to_rgb(apply_orientation(image))
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image must be a path, a PIL image or a NumPy array, not {type(image).__name__}.")
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            "An image array must be uint8, of shape (height, width) or (height, width, 3 or 4) in RGB order; "
            f"got {image.dtype}, of shape {image.shape}."
        )
    _check_size(image.shape[1], image.shape[0])
    if image.shape[2:] == (3,):
        return image
    return _convert_to_rgb(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))


def find_images(source: Path, errors: list[str], excluded_directory: Path | None = None) -> dict[str, Path]:
    """Return one file, or the images below a directory and outside `excluded_directory`, by id."""
    if source.is_file():
        return {normalize_unicode(source.stem): source}
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    groups = group_by_id(source, IMAGE_SUFFIXES)
    if excluded_directory and source.resolve() in excluded_directory.resolve().parents:
        # An output directory inside the input contains an earlier run's masks, which are not inputs.
        prefix = normalize_unicode(excluded_directory.resolve().relative_to(source.resolve()).as_posix()) + "/"
        groups = {name: paths for name, paths in groups.items() if not name.startswith(prefix)}
    if not groups:
        raise UserError(f"There are no images in {source}.")
    errors.extend(format_duplicate_stem_error(paths) for paths in groups.values() if len(paths) > 1)
    return {name: paths[0] for name, paths in groups.items() if len(paths) == 1}
