import cv2
import numpy as np
import pytest
from PIL import Image

from hgr_lightning import UserError
from hgr_lightning.imaging import masks
from hgr_lightning.imaging.labels import LIP, LabelSet
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import is_unedited_prediction, write_mask
from tests.helpers import create_palette_image, load_image, save_image

IDS = np.array([[0, 1, 2], [2, 1, 0]], np.uint8)
ZERO = np.zeros_like(IDS)
COLORS = ((0, 0, 0), (250, 50, 83), (51, 221, 255))
OWN = LabelSet.from_names(["background", "hair", "top"], COLORS)
TWO = LabelSet.from_names(["background", "person"])


def read_mask(path, labels):
    return masks.read_mask(path, MaskFormat.from_labels(labels))


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        (IDS, LIP),
        (IDS.astype(np.uint16), LIP),
        (np.dstack([IDS, ZERO + 255]), LIP),
        (np.dstack([IDS] * 3), LIP),
        (np.dstack([IDS, IDS, IDS, ZERO + 255]), LIP),
        (np.dstack([IDS, ZERO, ZERO]), LIP),
        (np.dstack([IDS, ZERO, ZERO, ZERO + 255]), OWN),
        (LIP.palette[IDS], LIP),
        (OWN.palette[IDS], OWN),
        (np.dstack([OWN.palette[IDS], 255 * (IDS > 0).astype(np.uint8)]), OWN),
        (create_palette_image(IDS, LIP.palette), OWN),
        (create_palette_image(2 - IDS, COLORS[::-1]), OWN),
    ],
)
def test_every_mask_format_decodes_to_same_ids(tmp_path, image, labels):
    ids = read_mask(save_image(tmp_path / "m.png", image), labels)
    assert ids.dtype == np.uint8 and ids.tolist() == IDS.tolist()


def test_16_bit_color_channels_keep_their_ids(tmp_path):
    cv2.imwrite(str(tmp_path / "m.png"), np.dstack([IDS] * 3).astype(np.uint16))
    assert read_mask(tmp_path / "m.png", LIP).tolist() == IDS.tolist()


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m > 0,
        lambda m: m * 255,
        lambda m: np.dstack([m * 255] * 3),
        lambda m: m * np.uint16(65535),
    ],
)
def test_white_is_class_1_with_two_classes(tmp_path, form):
    assert read_mask(save_image(tmp_path / "m.png", form(IDS % 2)), TWO).tolist() == (IDS % 2).tolist()


def test_255_is_otherwise_ignore(tmp_path):
    assert read_mask(save_image(tmp_path / "m.png", np.array([[0, 255]], np.uint8)), LIP).tolist() == [[0, 255]]
    assert read_mask(save_image(tmp_path / "m.png", np.array([[1, 255]], np.uint8)), TWO).tolist() == [[1, 255]]


def test_voc_red_alone_is_class_1(tmp_path):
    assert read_mask(save_image(tmp_path / "m.png", LIP.palette[IDS % 2]), LIP).tolist() == (IDS % 2).tolist()
    assert LIP.palette[[1, 2, 15, 255]].tolist() == [[128, 0, 0], [0, 128, 0], [192, 128, 128], [224, 224, 192]]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (IDS * 20, {}, "values outside the label set: 20, 40"),
        (IDS.astype(np.uint16) * 256, {}, "values outside the label set"),
        (OWN.palette[IDS] // 2, {}, r"colors outside the label set, such as \(25, 110, 127\)"),
        (create_palette_image(IDS, [COLORS[0], COLORS[2], (1, 2, 3)]), {}, "colors outside the label set"),
        (IDS, {"format": "JPEG"}, "a JPEG mask"),
        (np.dstack([ZERO, ZERO, ZERO, IDS]), {}, "only in the transparency"),
    ],
)
def test_invalid_mask_error_names_cause(tmp_path, image, options, message):
    with pytest.raises(UserError, match=f"m.png: .*{message}"):
        read_mask(save_image(tmp_path / "m.png", image, **options), OWN)


def test_masks_from_real_tools_decode(reference_data):
    odd = reference_data / "data/odd"
    assert np.unique(read_mask(odd / "palette/lip_palette_mask.png", LIP)).tolist() == [0, 2, 5, 7, 13, 14, 15]
    paths = list((odd / "ids_in_red_channel").iterdir())
    assert paths and all(np.array_equal(read_mask(path, LIP), load_image(path)[..., 0]) for path in paths)


def test_written_mask_is_palette_png_whose_signature_detects_edits(tmp_path):
    write_mask(tmp_path / "m.png", IDS, OWN)
    assert is_unedited_prediction(tmp_path / "m.png")
    assert read_mask(tmp_path / "m.png", OWN).tolist() == IDS.tolist()
    with Image.open(tmp_path / "m.png") as image:
        assert image.mode == "P" and image.convert("RGB").getpixel((1, 0)) == COLORS[1]
        image.putpixel((0, 0), 2)
        image.save(tmp_path / "edited.png")
    assert not is_unedited_prediction(tmp_path / "edited.png")
