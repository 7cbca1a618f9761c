import shutil
import threading
import unicodedata
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from scipy.io import savemat

from hgr_lightning import UserError
from hgr_lightning.data.catalog import Sample
from hgr_lightning.data.formats.atr import create_default_split, read_atr
from hgr_lightning.data.formats.ccp import read_ccp
from hgr_lightning.data.formats.directory import read_directory
from hgr_lightning.data.formats.lip import read_lip
from hgr_lightning.data.formats.registry import read_catalog
from hgr_lightning.data.splits import Split, create_run_split, select_labeled_subset
from tests.helpers import create_data_directory, load_run_settings, save_image

PIXELS = np.ones((4, 4), np.uint8)


def list_ids(samples):
    return [sample.id for sample in samples]


def create_lip_layout(root, images, masks, test, lists):
    for split, names in {"train": ["a", "b"], "val": ["c"]}.items():
        for name in names:
            save_image(root / images / f"{split}_images/{name}.jpg", PIXELS)
            save_image(root / masks / f"{split}_segmentations/{name}.png", PIXELS)
        if lists is not None:
            (root / lists / f"{split}_id.txt").write_text("\n".join(names))
    save_image(root / test / "d.jpg", PIXELS)
    save_image(root / masks / "train_segmentations_reversed/a.png", PIXELS)
    save_image(root / "Train_parsing_reversed_labels/a.png", PIXELS)
    return root


@pytest.mark.parametrize(
    "layout",
    [
        (
            "TrainVal_images/TrainVal_images",
            "TrainVal_parsing_annotations/TrainVal_parsing_annotations",
            "Testing_images/testing_images",
            "TrainVal_images",
        ),
        (
            "trainval_images/" * 3,
            "TRAINVAL_PARSING_ANNOTATIONS/" * 3,
            "Testing_images/" * 3 + "Testing_Images",
            "trainval_images",
        ),
        ("", "", "test_images", ""),
        ("TrainVal_images", "TrainVal_parsing_annotations", "Testing_images/testing_images", None),
    ],
    ids=["official", "three deep", "CE2P and SCHP", "HRNet"],
)
def test_every_lip_layout_is_found(tmp_path, layout):
    catalog = read_lip(create_lip_layout(tmp_path, *layout))
    assert (list_ids(catalog.train), list_ids(catalog.val), list_ids(catalog.test), catalog.errors) == (
        ["a", "b"],
        ["c"],
        ["d"],
        [],
    )
    assert catalog.train[0].mask.endswith("train_segmentations/a.png")


def test_run_output_below_root_is_not_read_as_id_list(tmp_path):
    catalog = read_lip(create_lip_layout(tmp_path, "", "", "test_images", None))
    Split(catalog.train, [], [], catalog.train).write_ids(tmp_path / "outputs/run/splits")
    assert read_lip(tmp_path) == catalog


def test_only_lip_full_trains_on_val_and_test_images_without_masks(tmp_path):
    catalog = read_lip(create_lip_layout(tmp_path, "", "", "test_images", None))
    semi, full = (create_run_split(catalog, load_run_settings(f"+experiment=lip_{n}").data) for n in ("semi", "full"))
    assert sorted(list_ids(semi.labeled) + list_ids(semi.unlabeled)) == ["a", "b"]
    assert (list_ids(full.labeled), list_ids(full.unlabeled)) == (["a", "b"], ["c", "d"])
    assert not any(sample.mask for sample in (*semi.unlabeled, *full.unlabeled))


def test_real_data_sets_have_their_sizes(reference_data):
    data = reference_data / "data"
    catalogs = read_lip(data / "lip"), read_atr(data / "atr"), read_ccp(data / "ccp")
    sizes = [[len(part) for part in (c.train, c.val, c.test, c.extra, c.errors)] for c in catalogs]
    assert sizes == [[37, 14, 406, 0, 0], [30, 1, 2, 0, 0], [717, 144, 0, 1094, 0]]
    assert "33 of 17706" in catalogs[1].notes[0]
    names = (data / "ids/atr_all.txt").read_text().split()
    split = create_default_split([Sample(name, name) for name in names])
    assert list_ids(split["test"]) == sorted(names)[:1000] and (len(split["val"]), len(split["train"])) == (700, 16006)


def test_atr_id_lists_take_precedence(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"ATR/humanparsing/JPEGImages/{name}.jpg", PIXELS)
        save_image(tmp_path / f"ATR/humanparsing/SegmentationClassAug/{name}.png", PIXELS)
    (tmp_path / "val_id.txt").write_text("a\n")
    (tmp_path / "test_id.txt").write_text("d\n")
    catalog = read_atr(tmp_path)
    assert (list_ids(catalog.train), list_ids(catalog.val), list_ids(catalog.test)) == (["b", "c"], ["a"], ["d"])


def test_fractions_are_seeded_and_nested():
    train = [Sample(str(index), "") for index in range(717)]

    def select_labeled(fraction, seed=0, samples=train):
        return set(
            select_labeled_subset(samples, load_run_settings(f"data.labeled_fraction={fraction}", f"seed={seed}").data)[
                0
            ]
        )

    assert len(select_labeled(0.125)) == 90
    assert select_labeled(0.125) < select_labeled(0.25) < select_labeled(1) == set(train)
    assert select_labeled(0.125) == select_labeled(0.125, samples=train[::-1]) != select_labeled(0.125, seed=1)


def test_ccp_is_downloaded_once_at_its_pinned_commit(tmp_path, monkeypatch):
    source = tmp_path / "source/clothing-co-parsing-fe34"
    (source / "annotations/pixel-level").mkdir(parents=True)
    savemat(source / "label_list.mat", {"label_list": np.array([["null", "jeans", "tie"]], object)})
    for name in ("0001", "0002", "0007", "1005"):
        save_image(source / f"photos/{name}.jpg", PIXELS)
        if name != "1005":
            savemat(source / f"annotations/pixel-level/{name}.mat", {"groundtruth": np.uint8([[0, 1], [2, 1]])})
    default_url = load_run_settings("data=ccp").data.url
    assert default_url.endswith("/archive/fe34fb77721a9973fbae92c05f7f12b664d10110.zip")
    shutil.make_archive(tmp_path / "ccp", "zip", source.parent)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "ccp.zip").read_bytes()[:200])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def download_catalog(name):
            settings = load_run_settings("data=ccp", f"data.url=http://127.0.0.1:{server.server_port}/{name}")
            return read_catalog(settings.data, tmp_path)

        for name in ("missing.zip", "cut.zip"):
            with pytest.raises(UserError, match=r"Could not download CCP.*data\.root=DIRECTORY"):
                download_catalog(name)
        download_catalog("ccp.zip")
        (tmp_path / "ccp.zip").unlink()
        catalog = download_catalog("ccp.zip")
        server.shutdown()
    assert [list_ids(s) for s in (catalog.train, catalog.val, catalog.test, catalog.extra)] == [
        ["0002"],
        ["0001"],
        ["0007"],
        ["1005"],
    ]
    assert catalog.mask_reader(catalog.val[0]).tolist() == [[0, 9], [13, 9]]


def test_special_names_and_links_are_matched_and_hidden_files_ignored(tmp_path):
    root = create_data_directory(tmp_path / "data", masks=0, extra=0, val=0)
    names = ["a b (1).v2", "café", "sub/[x]", "linked/y"]
    save_image(tmp_path / "elsewhere/y.jpeg", PIXELS)
    for name in ("a b (1).v2.JPG", unicodedata.normalize("NFD", "café.jpg"), "sub/[x].jpeg", "__MACOSX/z.jpg"):
        save_image(root / "images" / name, PIXELS)
    (root / "images/linked").symlink_to(tmp_path / "elsewhere")
    (root / "images/sub/loop").symlink_to(root / "images")
    for name in names:
        save_image(root / "masks" / f"{name}.png", PIXELS)
    for ignored_name in ("images/.DS_Store", "images/._café.jpg", "masks/._a.png", "masks/Thumbs.db"):
        (root / ignored_name).write_bytes(b"x")
    catalog = read_directory(root)
    assert (list_ids(catalog.train), catalog.extra, catalog.errors) == (sorted(names), [], [])

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (root / "val_id.txt").write_bytes("a b (1).v2\r\n\r\n café.JPG \r\nsub\\[x].png\r\n".encode(encoding))
        catalog = read_directory(root)
        assert (list_ids(catalog.val), list_ids(catalog.train), catalog.errors) == (names[:3], names[3:], [])


@pytest.mark.parametrize("name", ["lip", "atr", "ccp", "folder"])
def test_wrong_root_error_names_expected_layout(tmp_path, name):
    with pytest.raises(UserError, match=r"must be below|is below|It needs images/"):
        read_catalog(load_run_settings(f"data={name}", f"data.root={tmp_path}").data, tmp_path)
