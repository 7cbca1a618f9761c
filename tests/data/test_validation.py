import os

import numpy as np
import pytest

from hgr_lightning import UserError
from hgr_lightning.data import validation
from tests.helpers import create_data_directory, load_image, prepare_directory, save_image
from tests.imaging.test_images import write_png_header


def validate_directory(root):
    prepared = prepare_directory(root)
    return prepared.fingerprints, prepared.split


def test_all_data_errors_are_in_one_message(data_directory):
    mask = load_image(data_directory / "masks/p03.png")
    save_image(data_directory / "masks/p03.png", mask + 77)
    save_image(data_directory / "masks/p04.png", np.dstack([mask, mask + 1, mask]))
    (data_directory / "masks/p05.png").unlink()
    save_image(data_directory / "masks/p05.jpg", mask)
    save_image(data_directory / "masks/p06.png", mask.T)
    save_image(data_directory / "masks/orphan.png", mask)
    save_image(data_directory / "images/p07.jpg", mask)
    (data_directory / "images/p08.png").write_bytes((data_directory / "images/p08.png").read_bytes()[:999])
    (data_directory / "images/p11.png").write_bytes(b"")
    write_png_header(data_directory / "images/p12.png", 20_000, 20_000)
    (data_directory / "images/gone.jpg").symlink_to("nowhere")
    (data_directory / "images/iphone.HEIC").write_bytes(b"ftypheic")
    save_image(data_directory / "images" / os.fsdecode(b"caf\xe9.png"), mask)
    (data_directory / "train_id.txt").write_text("".join(f"p{index:02}\n" for index in range(2, 11)) + "ghost\n")
    with pytest.raises(UserError) as caught:
        validate_directory(data_directory)
    for expected in (
        "p03.png: values outside the label set",
        "p04.png: colors outside the label set",
        "p05.jpg: a JPEG mask",
        "p06.png: its size is 144×96, but the upright image is 96×144",
        "orphan.png: a mask with no image",
        "p07.png: two files with one stem",
        "p08.png: truncated",
        "p11.png: the file is empty",
        "p12.png: 20000×20000 is over the limit",
        ".png: its name is not UTF-8",
        "gone.jpg: No such file",
        "iphone.HEIC: damaged, or not one of",
        "line 10: 'ghost' is listed, but has no image",
        "p02: an id in both train and val",
    ):
        assert expected in str(caught.value)


def test_data_set_with_no_foreground_is_rejected(data_directory):
    for path in (data_directory / "masks").iterdir():
        save_image(path, np.zeros_like(load_image(path)))
    with pytest.raises(UserError, match="11 images whose mask has no foreground"):
        validate_directory(data_directory)
    with pytest.raises(UserError, match="training masks have no foreground"):
        prepare_directory(data_directory, "data.empty_masks=negative")


def test_two_class_set_rejects_inconsistent_use_of_255(tmp_path):
    root = create_data_directory(tmp_path / "data", names=["background", "person"])
    for path in (root / "masks").iterdir():
        save_image(path, (load_image(path) > 0).astype(np.uint8) * 255)
    data, split = validate_directory(root)
    assert data.count_masks_per_class(split.labeled) == [8, 8]
    mask = load_image(root / "masks/p05.png") // 255
    mask[0] = 255
    save_image(root / "masks/p05.png", mask)
    with pytest.raises(UserError, match=r"255 could be class 1 here, but means ignore in .*p05"):
        validate_directory(root)


def test_only_changed_files_are_read_again_and_fingerprints_follow_content(data_directory, monkeypatch):
    first, split = validate_directory(data_directory)
    inspected, inspect = [], validation._compute_fingerprint
    monkeypatch.setattr(
        validation,
        "_compute_fingerprint",
        lambda sample, **rest: inspected.append(sample.id) or inspect(sample, **rest),
    )
    path = data_directory / "masks/p05.png"
    mask, status = load_image(path), path.stat()
    save_image(path, mask.astype(np.uint16))
    assert validate_directory(data_directory)[0].hash_masks(split.labeled) == first.hash_masks(split.labeled)
    save_image(path, mask[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert validate_directory(data_directory)[0].hash_masks(split.labeled) != first.hash_masks(split.labeled)
    assert inspected == ["p05", "p05"]
