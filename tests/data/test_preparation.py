import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from hgr_lightning import UserError
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.data.history import RunHistory
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.imaging.masks import compute_mask_digest, write_mask
from tests.helpers import create_data_directory, list_ids, load_image, prepare_directory, save_image


def add_drafts(root, names):
    for name in names:
        write_mask(root / f"masks/{name}.png", load_image(root / f"masks/{name}.png"), LIP)


def test_unedited_drafts_and_empty_masks_are_unlabeled_and_counted(tmp_path):
    root = create_data_directory(tmp_path / "data", masks=30, extra=0, val=0)
    names = [f"p{index:02}" for index in range(30)]
    add_drafts(root, names[10:20])
    for name in names[25:]:
        save_image(root / f"masks/{name}.png", np.zeros((144, 96), np.uint8))
    resaved = RunHistory({compute_mask_digest(load_image(root / f"masks/{name}.png")) for name in names[20:25]})
    _, split, _, notes = prepare_directory(root, history=resaved)
    assert sorted(list_ids([*split.labeled, *split.val])) == names[:10] and list_ids(split.unlabeled) == names[10:]
    assert not any(sample.mask for sample in split.unlabeled)
    assert "15 images whose mask is an unedited" in notes[0] and "5 images whose mask has no foreground" in notes[1]

    overrides = ("data.unedited_drafts=train", "data.empty_masks=negative")
    split = prepare_directory(root, *overrides, history=resaved).split
    assert not split.unlabeled and set(names[10:25]) <= set(list_ids(split.labeled))
    # Correcting a draft that has been trained on does not move it to val.
    resaved.draft_digests.clear()
    for name in names[10:20]:
        save_image(root / f"masks/{name}.png", load_image(root / f"masks/{name}.png"))
    assert prepare_directory(root, *overrides, history=resaved).split.val == split.val


@pytest.mark.parametrize("setting", ["unlabeled", "train"])
def test_draft_in_val_list_is_neither_scored_nor_trained_on(data_directory, setting):
    add_drafts(data_directory, ["p00"])
    shutil.copy(data_directory / "images/p00.png", data_directory / "images/copy.png")
    split = prepare_directory(data_directory, f"data.unedited_drafts={setting}").split
    assert list_ids(split.val) == ["p01", "p02"]
    assert not {"p00", "copy"} & set(list_ids([*split.labeled, *split.unlabeled]))


@pytest.mark.parametrize("val_fraction", [0.02, 0.2, 0.9])
def test_no_image_moves_between_train_and_val_as_masks_are_added(tmp_path, val_fraction):
    root = create_data_directory(tmp_path / "data", masks=60, extra=0, val=0)
    pending = (root / "masks").rename(tmp_path / "pending")
    (root / "masks").mkdir()
    history, train, val = RunHistory(), set(), set()
    for count in (2, 3, 5, 10, 30, 60):
        for index in range(count):
            shutil.copy(pending / f"p{index:02}.png", root / "masks")
        split = prepare_directory(root, f"data.val_fraction={val_fraction}", history=history).split
        assert split.val and split.labeled and train <= set(split.labeled) and val <= set(split.val)
        train, val = set(split.labeled), set(split.val)
    assert abs(len(val) - 60 * val_fraction) < 8


@pytest.mark.parametrize("list_name", ["test_id.txt", "test_ids.txt", "Test.txt.txt", "testing_list.txt"])
def test_held_out_images_and_their_copies_are_dropped_from_training(data_directory, list_name):
    (data_directory / list_name).write_text("p10\np13\n")
    val, test = (Image.open(data_directory / f"images/{name}.png").convert("RGB") for name in ("p00", "p13"))
    shutil.copy(data_directory / "images/p01.png", data_directory / "images/identical.png")
    save_image(data_directory / "images/reencoded.jpg", val, quality=70)
    save_image(data_directory / "images/enlarged.webp", val.resize((200, 300)))
    save_image(data_directory / "images/mirrored.png", val.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    save_image(data_directory / "images/labeled.jpg", test.resize((80, 120)), quality=90)
    shutil.copy(data_directory / "masks/p05.png", data_directory / "masks/labeled.png")
    _, split, _, notes = prepare_directory(data_directory)
    assert list_ids([*split.labeled, *split.unlabeled]) == [f"p{index:02}" for index in (*range(3, 10), 11, 12)]
    assert "Dropped from training: 5 images" in notes[-1]


def test_same_pose_in_another_garment_is_not_copy(data_directory):
    figure = draw_figure(7, 0)
    garment = figure.mask == np.bincount(figure.mask.ravel())[1:].argmax() + 1
    darker = np.where(garment[..., None], cv2.absdiff(figure.image, (20, 20, 20, 0)), figure.image)
    row, column = np.argwhere(garment)[garment.sum() // 2]
    with_logo = figure.image.copy()
    with_logo[row : row + 4, column : column + 4] ^= 128
    save_image(data_directory / "images/darker.png", darker)
    save_image(data_directory / "images/with_logo.png", with_logo)
    assert {"darker", "with_logo"} <= set(list_ids(prepare_directory(data_directory).split.unlabeled))


def test_benchmark_split_keeps_copies_and_counts_them(data_directory):
    shutil.copy(data_directory / "images/p00.png", data_directory / "images/p05.png")
    for index in range(11, 14):
        (data_directory / f"images/p{index}.png").unlink()
    for path in (data_directory / "masks").iterdir():
        save_image(path, load_image(path) % 18)
    (data_directory / "images").rename(data_directory / "JPEGImages")
    (data_directory / "masks").rename(data_directory / "SegmentationClassAug")
    _, split, _, notes = prepare_directory(data_directory, "data=atr")
    assert "p05" in list_ids(split.labeled) and "The published split trains on 1 image" in notes[-1]


def test_mask_name_suffixes_and_two_column_lists_are_matched(data_directory):
    for index, suffix in enumerate(["_mask", "-seg", ".png", ".PNG_Mask"]):
        (data_directory / f"masks/p0{index}.png").rename(data_directory / f"masks/p0{index}{suffix}.png")
    lines = [
        "images/p00.png masks/p00_mask.png",
        "/data/images/p01.png\t/data/masks/p01-seg.png",
        '"p02","p02.png"',
        "p03;;",
    ]
    (data_directory / "val_id.txt").write_text("\n".join(lines))
    assert list_ids(prepare_directory(data_directory).split.val) == ["p00", "p01", "p02", "p03"]
    (data_directory / "val_id.txt").write_text("p00 (1)\nother/p01.png\n")
    shutil.copy(data_directory / "masks/p04.png", data_directory / "masks/p04_mask.png")
    with pytest.raises(UserError, match=r"(?s)two masks for one image.*line 1.*line 2"):
        prepare_directory(data_directory)
