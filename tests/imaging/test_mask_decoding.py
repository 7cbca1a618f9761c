import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hgr_lightning import UserError
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.data.formats.label_file import read_label_file
from hgr_lightning.imaging.labels import ATR, LIP, LabelSet
from hgr_lightning.imaging.mask_decoding import detect_shared_palette
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import read_mask, write_mask
from tests.helpers import create_palette_image, load_image, save_image

FIGURE = draw_figure(0, 0).mask
LIP_FORMAT = MaskFormat.from_labels(LIP)
LABEL_SETS = [
    LIP,
    LabelSet.from_names(["background", "person"]),
    LabelSet.from_names(["background", "hair", "top"], ((0, 0, 0), (250, 50, 83), (51, 221, 255))),
    LabelSet.from_names(["background", "head", "body"], ((0, 0, 0), (128, 128, 128), (255, 255, 255))),
    # VOC's colors at other ids, and colors that look like ids.
    LabelSet.from_names(["background", "hair", "top"], ((0, 0, 0), (0, 128, 0), (128, 0, 0))),
    LabelSet.from_names(["background", "hair", "top"], ((0, 0, 0), (2, 2, 2), (1, 1, 1))),
]
FOREIGN_PALETTE = [(0, 0, 0), *((250 - 10 * index, 7 * index, 99) for index in range(1, 20))]


def save_as(path, rgb, mode, order, transparent):
    """Save the same image in another PNG mode. `transparent` pixels hide an arbitrary value."""
    is_gray = (rgb == rgb[..., :1]).all()
    if transparent is not None:
        rgb = np.where(transparent[..., None], np.uint8(77), rgb)
    alpha = np.full(rgb.shape[:2], 255, np.uint8) if transparent is None else 255 * (~transparent).astype(np.uint8)
    colors, codes = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True)
    options = {}
    if mode == "P":
        positions = np.array([position for position in order if position < len(colors) + 2][: len(colors)])
        palette = np.zeros((positions.max() + 1, 3), np.uint8)
        palette[positions] = colors
        image = create_palette_image(positions[codes].reshape(rgb.shape[:2]).astype(np.uint8), palette)
        if transparent is not None:
            options["transparency"] = int(np.asarray(image)[transparent][0])
    elif mode in ("RGB;16", "RGBA;16"):
        channels = [rgb[..., ::-1], alpha] if transparent is not None or "A" in mode else [rgb[..., ::-1]]
        cv2.imwrite(str(path), np.dstack(channels).astype(np.uint16) * 257)
        return path
    elif mode in ("L", "1") and is_gray:
        is_bilevel = mode == "1" and np.isin(colors, [0, 255]).all()
        image = Image.fromarray(rgb[..., 0] > 0 if is_bilevel else rgb[..., 0])
        options = {} if transparent is None else {"transparency": 77}
    elif mode == "I;16" and is_gray:
        image = Image.fromarray(rgb[..., 0].astype(np.uint16) * 257)
        options = {} if transparent is None else {"transparency": 77 * 257}
    elif mode == "LA" and is_gray:
        image = Image.fromarray(np.dstack([rgb[..., 0], alpha]))
    elif mode == "RGBA":
        image = Image.fromarray(np.dstack([rgb, alpha]))
    else:
        image, options = Image.fromarray(rgb), {} if transparent is None else {"transparency": (77, 77, 77)}
    return save_image(path, image, **options)


@settings(max_examples=1500)
@given(
    data=st.data(),
    labels=st.sampled_from(LABEL_SETS),
    shows_colors=st.booleans(),
    mode=st.sampled_from(["P", "P", "P", "L", "1", "LA", "I;16", "RGB", "RGBA", "RGB;16", "RGBA;16"]),
    order=st.permutations(range(10)),
    has_transparency=st.booleans(),
)
def test_resaved_mask_gives_same_ids_or_error(
    tmp_path_factory, data, labels, shows_colors, mode, order, has_transparency
):
    foreground = data.draw(st.lists(st.integers(1, len(labels) - 1), min_size=1, max_size=5))
    ids = np.array([[0, *foreground, *[255] * data.draw(st.booleans())]] * 2, np.uint8)
    rgb = labels.palette[ids] if shows_colors else np.dstack([ids] * 3)
    path = save_as(
        tmp_path_factory.getbasetemp() / "mask.png", rgb, mode, order, ids == 0 if has_transparency else None
    )
    try:
        decoded = read_mask(path, MaskFormat.from_labels(labels))
    except UserError as error:
        # A gray file of VOC's class 7 alone cannot be told from gray level 128.
        assert labels in LABEL_SETS[-2:] or (shows_colors and set(foreground) == {7}), error
    else:
        assert decoded.tolist() == ids.tolist()


def test_erased_pixels_are_background_and_translucent_layer_is_not(tmp_path):
    alpha = np.full_like(FIGURE, 100)
    alpha[:30], alpha[30:33] = 0, 20
    decoded = read_mask(save_image(tmp_path / "mask.png", np.dstack([LIP.palette[FIGURE], alpha])), LIP_FORMAT)
    assert np.array_equal(decoded, FIGURE * (alpha == 100))


@pytest.mark.parametrize("scale", [0.5, 0.9, 2])
def test_smooth_scaling_is_error_and_nearest_neighbor_is_not(tmp_path, scale):
    smooth, nearest = (cv2.resize(FIGURE, None, fx=scale, fy=scale, interpolation=method) for method in (1, 0))
    assert np.array_equal(read_mask(save_image(tmp_path / "mask.png", nearest), LIP_FORMAT), nearest)
    with pytest.raises(UserError, match="smooth scaling"):
        read_mask(save_image(tmp_path / "mask.png", smooth), LIP_FORMAT)


def test_two_differing_interpretations_are_both_named(tmp_path):
    path = save_image(tmp_path / "mask.png", create_palette_image(FIGURE % 3, LIP.palette))
    with pytest.raises(UserError, match=r"'hair' if read as palette indices, and 'top' if read as colors"):
        read_mask(path, MaskFormat.from_labels(LABEL_SETS[4]))
    with pytest.raises(UserError, match=r"ignore if read as ids, and 'hat' if read as low-bit samples"):
        read_mask(save_image(tmp_path / "mask.png", FIGURE > 0), LIP_FORMAT)


def test_two_class_mask_is_split_at_128(tmp_path):
    path = save_image(tmp_path / "mask.png", np.uint8([[0, 1, 127, 128, 254, 255]]))
    assert read_mask(path, MaskFormat.from_labels(LABEL_SETS[1])).tolist() == [[0, 0, 0, 1, 1, 1]]


def test_foreign_palette_is_index_table_only_if_shared(tmp_path):
    paths = [save_image(tmp_path / f"{n}.png", create_palette_image(FIGURE[n:], FOREIGN_PALETTE)) for n in range(2)]
    write_mask(tmp_path / "draft.png", FIGURE, LIP)
    shared = detect_shared_palette([*paths, tmp_path / "draft.png"], LIP_FORMAT)
    assert all(np.array_equal(read_mask(path, shared), FIGURE) for path in (paths[0], tmp_path / "draft.png"))
    reordered = save_image(tmp_path / "reordered.png", create_palette_image(19 - FIGURE, FOREIGN_PALETTE[::-1]))
    for group in (paths[:1], [*paths, reordered]):
        with pytest.raises(UserError, match="colors outside the label set"):
            read_mask(paths[0], detect_shared_palette(group, LIP_FORMAT))


def test_reordered_label_palette_with_stray_color_is_error_even_if_shared(tmp_path):
    image = create_palette_image(19 - FIGURE, [*LIP.palette[19:0:-1], (1, 2, 3)])
    paths = [save_image(tmp_path / f"{n}.png", image) for n in range(2)]
    with pytest.raises(UserError, match=r"such as \(1, 2, 3\)"):
        read_mask(paths[0], detect_shared_palette(paths, LIP_FORMAT))


def read_format(tmp_path, text):
    (tmp_path / "labels.yaml").write_text(text)
    return read_label_file(tmp_path / "labels.yaml")


@pytest.mark.parametrize(
    ("text", "file_ids", "expected"),
    [
        ("classes: [hair, Background, top]", [0, 1, 2, 255], [1, 0, 2, 255]),
        ("classes: [__ignore__, _background_, hair, top]", [0, 1, 2], [0, 1, 2]),
        ("classes: [background, void, hair, top]", [0, 1, 2, 3], [0, 255, 1, 2]),
        ("classes: [unlabeled, hair, top]", [0, 1, 2], [0, 1, 2]),
        ("classes: [background, hair, mirror, top]\nignore: [mirror, 9]", [0, 1, 2, 3, 9], [0, 1, 255, 2, 255]),
    ],
)
def test_background_comes_first_and_pseudo_classes_are_ignored(tmp_path, text, file_ids, expected):
    mask_format, ids = read_format(tmp_path, text), np.uint8([file_ids])
    assert mask_format.labels.names[1:] == ("hair", "top")
    write_mask(tmp_path / "draft.png", np.uint8([expected]), mask_format.labels)
    forms = (ids, LIP.palette[ids], create_palette_image(ids, LIP.palette))
    for path in (tmp_path / "draft.png", *(save_image(tmp_path / f"{n}.png", form) for n, form in enumerate(forms))):
        assert read_mask(path, mask_format).tolist() == [expected]


@pytest.mark.parametrize("entry", ["[[90, 200, 140]]", '"#5ac88c"'])
def test_ignored_color(tmp_path, entry):
    path = save_image(tmp_path / "mask.png", np.uint8([[[0, 0, 0], [128, 0, 0], [90, 200, 140]]]))
    assert read_mask(path, read_format(tmp_path, f"classes: [bg, hair]\nignore: {entry}")).tolist() == [[0, 1, 255]]


def test_draft_resaved_by_real_editors(reference_data):
    editors, mask_format = reference_data / "cases/editors", MaskFormat.from_labels(ATR)
    draft = load_image(editors / "draft.png")
    for name in ("gimp_rgb_then_indexed", "optipng_grey", "white_under_transparent"):
        assert np.array_equal(read_mask(editors / f"{name}.png", mask_format), draft), name
    for name in ("gimp_indexed_erased", "gimp_grey_erased"):
        erased = read_mask(editors / f"{name}.png", mask_format)
        assert not erased[:40].any() and np.array_equal(erased[40:], draft[40:]), name
    with pytest.raises(UserError, match="smooth scaling"):
        read_mask(editors / "gimp_grey_scaled.png", mask_format)
