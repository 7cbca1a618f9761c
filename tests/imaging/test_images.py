import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hgr_lightning import UserError
from hgr_lightning.imaging.images import read_image, read_image_size
from hgr_lightning.models.sources import locate_model
from tests.helpers import save_image

RGB = np.kron(np.random.default_rng(0).integers(0, 256, (3, 2, 3)), np.ones((16, 16, 1))).astype(np.uint8)
GRAY = np.dstack([RGB[..., 0]] * 3)


def write_png_header(path, width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize(
    ("name", "image", "options", "expected", "tolerance"),
    [
        *[(f"a.{suffix}", RGB, {}, RGB, 0) for suffix in ("png", "bmp", "tiff")],
        ("a.webp", RGB, {"lossless": True}, RGB, 0),
        ("a.jpg", RGB, {"quality": 100, "subsampling": 0}, RGB, 3),
        ("cmyk.jpg", Image.fromarray(RGB).convert("CMYK"), {"quality": 100}, RGB, 3),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), {}, RGB, 0),
        ("rgba.png", Image.fromarray(RGB).convert("RGBA"), {}, RGB, 0),
        ("palette.png", Image.fromarray(RGB).quantize(), {}, RGB, 0),
        ("grey.png", RGB[..., 0], {}, GRAY, 0),
        ("grey_alpha.png", Image.fromarray(RGB[..., 0]).convert("LA"), {}, GRAY, 0),
        *[(f"deep.{suffix}", RGB[..., 0].astype(np.uint16) * 257, {}, GRAY, 0) for suffix in ("png", "tiff")],
        ("cutout.png", np.dstack([RGB, np.zeros_like(RGB[..., 0])]), {}, np.full_like(RGB, 255), 0),
    ],
)
def test_every_image_format_decodes_to_same_pixels(tmp_path, name, image, options, expected, tolerance):
    path = save_image(tmp_path / name, image, **options)
    image = read_image(path)
    assert image.dtype == np.uint8 and np.abs(image.astype(int) - expected).max() <= tolerance
    assert read_image_size(path) == (48, 32)


def test_16_bit_color_image_is_scaled_to_8_bits(tmp_path):
    import cv2

    cv2.imwrite(str(tmp_path / "a.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    path = save_image(tmp_path / f"a.{suffix}", np.rot90(RGB, turns), exif=exif, **options)
    with Image.open(path) as image:
        for source in (path, image):
            assert np.abs(read_image(source).astype(int) - RGB).max() <= 3
    assert read_image_size(path) == (48, 32)


@pytest.mark.parametrize("read", [read_image, read_image_size])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_truncated_and_empty_files_are_named(tmp_path, read, suffix):
    path = save_image(
        tmp_path / f"cut.{suffix}", np.random.default_rng(0).integers(0, 256, (99, 99, 3), dtype=np.uint8)
    )
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(UserError, match=f"cut.{suffix}: truncated"):
        read(path)
    path.write_bytes(b"")
    with pytest.raises(UserError, match="the file is empty"):
        read(path)


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_image_over_limit_is_rejected_from_its_header(tmp_path, side):
    with pytest.raises(UserError, match="over the limit of 250 megapixels"):
        read_image(write_png_header(tmp_path / "huge.png", side, side))


def test_200_megapixel_image_is_not_over_limit(tmp_path):
    with pytest.raises(UserError, match="truncated"):
        read_image(write_png_header(tmp_path / "phone.png", 16_320, 12_240))


@pytest.mark.parametrize("array", [RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB[0, 0], RGB[:0], None])
def test_arrays_that_are_not_images_are_rejected(array):
    with pytest.raises(UserError, match=r"must be|no pixels"):
        read_image(array)


def test_heic_is_read_upright():
    path = Path(__file__).with_name("fixtures") / "rotated.heic"
    image = read_image(path)
    assert read_image_size(path) == image.shape[:2] == (32, 16)
    assert np.abs(image[[4, 28], 8].astype(int) - [[255, 0, 0], [0, 0, 255]]).max() < 10


def test_exif_tag_of_wrong_type_is_harmless(tmp_path):
    entries = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + entries + bytes(4)
    path = save_image(tmp_path / "a.jpg", np.rot90(RGB), exif=exif, quality=100, subsampling=0)
    assert np.abs(read_image(path).astype(int) - RGB).max() <= 3


def test_very_long_image_is_rejected_from_its_header(tmp_path):
    with pytest.raises(UserError, match="over the limit of 32768 pixels a side"):
        read_image(write_png_header(tmp_path / "long.png", 1, 20_000_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\0\0\0\x1cftypisom" + bytes(40), "a video"),
    ],
)
def test_wrong_file_type_is_named(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    for read in (read_image, locate_model):
        with pytest.raises(UserError, match=message):
            read(tmp_path / "a.jpg")
