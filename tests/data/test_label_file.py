import pytest

from hgr_lightning import UserError
from hgr_lightning.data.formats.label_file import read_label_file
from hgr_lightning.imaging.labels import ATR, LIP

ALIASES = ", ".join(f"&{level + 1} [{', '.join([f'*{level}'] * 10)}]" for level in range(12))


def read_labels(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.yaml").write_bytes(text.encode(encoding))
    return read_label_file(tmp_path / "labels.yaml").labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", ["  ", "\t"])
def test_label_file_accepts_windows_encodings_and_any_script(tmp_path, encoding, indent):
    names = ("фон", "上衣", "écharpe", "حذاء", "no", "007", "null")
    text = "classes:\r\n" + "".join(f"{indent}- {name} \r\n" for name in names) + "\r\n"
    assert read_labels(tmp_path, text, encoding).names == names


def test_legacy_encoding_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"line 2: not UTF-8.*Save the file as UTF-8"):
        read_labels(tmp_path, "classes:\n  [fond, écharpe]", "cp1252")


def test_left_and_right_names_are_paired(tmp_path):
    classes = "classes: [bg, Left Arm, right_arm, shoeLeft, shoeRight, bright, 左, 右]\n"
    assert read_labels(tmp_path, classes).flip_lookup_table[:8].tolist() == [0, 2, 1, 4, 3, 5, 6, 7]
    assert read_labels(tmp_path, classes + "flip_pairs: [[左, 右]]").flip_lookup_table[:8].tolist() == [
        0,
        2,
        1,
        4,
        3,
        5,
        7,
        6,
    ]
    assert read_labels(tmp_path, classes + "flip_pairs: []").flip_pairs == ()
    assert LIP.flip_lookup_table[14:20].tolist() == [15, 14, 17, 16, 19, 18]
    assert ATR.flip_lookup_table[9:16].tolist() == [10, 9, 11, 13, 12, 15, 14]


@pytest.mark.parametrize(
    "pair", ["l_arm, r_arm", "Arm_L, Arm_R", "LShoe, RShoe", "lower.l.leg, lower.r.leg", "luarm, ruarm"]
)
def test_abbreviated_sides_are_paired(tmp_path, pair):
    assert read_labels(tmp_path, f"classes: [bg, lace, {pair}, t-shirt]").flip_lookup_table[:5].tolist() == [
        0,
        1,
        3,
        2,
        4,
    ]


@pytest.mark.parametrize("colors", ['[[0, 0, 0], "#ff8000"]', "{b: [255, 128, 0], a: black}"])
def test_colors_parse_from_list_and_mapping(tmp_path, colors):
    assert read_labels(tmp_path, f"classes: [a, b]\ncolors: {colors}").colors == ((0, 0, 0), (255, 128, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a line such as"),
        ("classes: a, b", "must be a list of names"),
        ("classes: [bg, left-arm, rigth-arm]", r"no partner: \['left-arm'\]"),
        ("classes: [hair, face]", "No class is named background"),
        ("classes: [a, b]\nignore: [1, 2, 3]", "one color or three ids"),
        ("classes: [a, b]\nignore: [c]", "not a class name"),
        pytest.param("classes: " + "[" * 5000, "nested too deeply", id="nested"),
        pytest.param(f"classes: [a, b]\ncolors: [[&0 x, {ALIASES}]]", "not a color", id="aliases"),
        ("classes: [a]", "2 to 255 classes"),
        ("classes: [a, b, B]", "distinct"),
        ("classes: [a, b\nx: 1", "line 2: not valid YAML"),
        ("classes: [a, b]\nclasses: [c, d]", "occurs twice"),
        ("classes: [a, b]\npalette: []", "Unknown keys"),
        ("classes: [a, b]\nflip_pairs: [[a, c]]", "must be a class"),
        ("classes: [a, b]\nflip_pairs: [a, b]", "list of pairs"),
        ("classes: [a, b]\ncolors: [[0, 0, 0]]", "different color to each"),
        ("classes: [a, b]\ncolors: [[0, 0, 0], [1, 2, 300]]", "not a color"),
        ("classes: [a, b]\ncolors:\n- #000000\n- #ff0000", "in quotes"),
    ],
)
def test_invalid_label_file_error_names_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=f"labels.yaml.*{message}"):
        read_labels(tmp_path, text)
