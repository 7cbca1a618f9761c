import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hgr_lightning import Parser, Rectifier, evaluate, predict, rectify
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.imaging.labels import LIP, LabelSet
from hgr_lightning.models.serialization import load_model, remap_classes
from tests.data.test_readers import create_lip_layout
from tests.helpers import call_command, load_image, read_metrics, save_image

EXACT = ("precision=float32", "batch_size=2")


def test_predict_evaluate_and_run_give_equal_scores(completed_run, tmp_path):
    root, output = completed_run
    data = ("data=folder", f"data.root={root}")
    call_command(predict, f"model={output}/model", f"input={root}/images", f"output={tmp_path}/masks", *EXACT)
    call_command(evaluate, f"predictions={tmp_path}/masks", *data, f"output={tmp_path}/a")
    call_command(evaluate, f"model={output}/model", *data, f"output={tmp_path}/b", *EXACT)
    run, first = read_metrics(output), read_metrics(tmp_path / "a")
    assert first == read_metrics(tmp_path / "b") and sum(map(bool, first["iou"].values())) > 2
    for key in ("miou", "iou", "miou_interval", "mean_f1", "swapped_parts", "split_parts"):
        assert first[key] == run[run["selected"]][key]
    assert load_image(tmp_path / "a/confusion.png").ndim == 3

    call_command(
        rectify,
        f"model={output}/rectifier",
        f"input={root}/images",
        f"masks={tmp_path}/masks",
        f"output={tmp_path}/r",
        *EXACT,
    )
    call_command(evaluate, f"predictions={tmp_path}/r", *data, f"output={tmp_path}/c")
    assert read_metrics(tmp_path / "c")["iou"] == run["rnet"]["iou"]
    one = Rectifier.from_pretrained(output / "rectifier", precision="float32")(
        root / "images/p00.png", tmp_path / "masks/p00.png"
    )
    assert (one != load_image(tmp_path / "r/p00.png")).mean() < 1e-3


def test_predict_reports_unreadable_image_and_writes_others(data_directory, model_directory, tmp_path):
    (data_directory / "images/p01.png").write_bytes(b"not an image")
    save_image(data_directory / "images/p02.jpg", load_image(data_directory / "images/p02.png"))
    save_image(data_directory / "images/sub dir/é.v2.JPG", load_image(data_directory / "images/p03.png")[:50])
    arguments = (f"model={model_directory}", f"input={data_directory}/images", f"output={tmp_path}/out")
    with pytest.raises(SystemExit, match=r"(?s)p01\.png: damaged.*p02\.png: two files with one stem"):
        call_command(predict, *arguments, "overlays=true", "probabilities=true")
    assert len(list((tmp_path / "out").rglob("*.png"))) == 13
    stem = tmp_path / "out/sub dir/é.v2"
    assert load_image(f"{stem}.png").shape == load_image(f"{stem}.overlay.jpg").shape[:2] == (50, 96)
    probabilities = np.load(f"{stem}.probabilities.npy")
    assert probabilities.shape == (20, 50, 96) and (probabilities.argmax(0) == load_image(f"{stem}.png")).mean() > 0.98


def test_commands_never_overwrite_input_or_annotation(data_directory, completed_run, tmp_path):
    (tmp_path / "link").symlink_to(data_directory / "images")
    before = {path: path.read_bytes() for path in data_directory.rglob("*.png")}
    images, model = f"input={data_directory}/images", f"model={completed_run[1]}/model"
    with pytest.raises(SystemExit, match="would overwrite these inputs"):
        call_command(predict, model, images, f"output={tmp_path}/link", "overwrite=true")
    with pytest.raises(SystemExit, match="not unedited predictions"):
        call_command(predict, model, images, f"output={data_directory}/masks")
    with pytest.raises(SystemExit, match="would overwrite these inputs"):
        call_command(
            rectify,
            f"model={completed_run[1]}/rectifier",
            images,
            f"masks={data_directory}/masks",
            f"output={data_directory}/masks",
            "overwrite=true",
        )
    with pytest.raises(SystemExit, match="not unedited results of `evaluate`"):
        call_command(evaluate, model, f"data.root={data_directory}", f"output={completed_run[1]}")
    assert before == {path: path.read_bytes() for path in data_directory.rglob("*.png")}


def test_predict_skips_own_output_inside_input_directory(data_directory, model_directory):
    for _ in range(2):
        call_command(
            predict, f"model={model_directory}", f"input={data_directory}/images", f"output={data_directory}/images/out"
        )
    assert len(list((data_directory / "images/out").rglob("*.png"))) == 14


def test_rectify_reports_missing_mask_and_wrong_aspect_ratio(data_directory, completed_run, tmp_path):
    save_image(data_directory / "masks/p00.png", np.zeros((5, 5), np.uint8))
    with pytest.raises(SystemExit, match=r"(?s)p11\.png: it has no mask.*p00\.png: its size is 5×5"):
        call_command(
            rectify,
            f"model={completed_run[1]}/rectifier",
            f"input={data_directory}/images",
            f"masks={data_directory}/masks",
            f"output={tmp_path}/out",
        )
    assert len(list((tmp_path / "out").iterdir())) == 10


def test_evaluate_reads_color_masks_and_rejects_incomplete_set(data_directory, tmp_path):
    for path in (data_directory / "masks").iterdir():
        save_image(tmp_path / "theirs" / path.name, LIP.palette[LIP.flip_lookup_table[load_image(path)]])
    arguments = (f"predictions={tmp_path}/theirs", f"data.root={data_directory}", f"output={tmp_path}/out")
    call_command(evaluate, *arguments)
    record = read_metrics(tmp_path / "out")
    assert (record["iou"]["hair"], record["iou"]["left-arm"], record["swapped_parts"]["percent"]) == (100, 0, 100)
    (tmp_path / "theirs/p01.png").unlink()
    with pytest.raises(SystemExit, match=r"p01\.png: missing"):
        call_command(evaluate, *arguments)


def test_evaluate_matches_classes_by_name(data_directory, model_directory, tmp_path):
    model = load_model(model_directory, "snet")
    remap_classes(model, LabelSet.from_names(LIP.names[::-1]), model.size).save(tmp_path / "reversed")
    remap_classes(model, LabelSet.from_names(["cape", *LIP.names[1:]]), model.size).save(tmp_path / "other")
    for name, path in {"a": model_directory, "b": tmp_path / "reversed"}.items():
        call_command(evaluate, f"model={path}", f"data.root={data_directory}", f"output={tmp_path}/{name}", *EXACT)
    assert read_metrics(tmp_path / "a") == read_metrics(tmp_path / "b")
    with pytest.raises(SystemExit, match="are not the data's"):
        call_command(evaluate, f"model={tmp_path}/other", f"data.root={data_directory}", f"output={tmp_path}/c")


def test_evaluate_writes_submission_for_lip_test(model_directory, tmp_path):
    data = ("data=lip", f"data.root={create_lip_layout(tmp_path / 'lip', '', '', 'test_images', None)}", "split=test")
    call_command(evaluate, f"model={model_directory}", *data, f"output={tmp_path}/a")
    save_image(tmp_path / "theirs/d.png", np.full((4, 4), 7, np.uint8))
    call_command(evaluate, f"predictions={tmp_path}/theirs", *data, f"output={tmp_path}/b")
    for name in "ab":
        path = tmp_path / name / "submission/d.png"
        with Image.open(path) as image:
            assert (image.mode, image.size, path.read_bytes()[24]) == ("P", (4, 4), 8)
    assert (load_image(path) == 7).all()


def test_predict_with_loader_processes_matches_parser_and_reports_bad_image(model_directory, tmp_path):
    paths = [save_image(tmp_path / f"in/{index}.png", draw_figure(5, index).image[index:]) for index in range(30)]
    (tmp_path / "in/bad.png").write_bytes(b"")
    overrides = (f"model={model_directory}", f"input={tmp_path}/in", f"output={tmp_path}/out")
    with pytest.raises(SystemExit, match=r"bad\.png: the file is empty"):
        call_command(predict, *overrides, "precision=float32", "batch_size=2", "workers=2", "cuda_graph=true")
    expected = Parser.from_pretrained(model_directory, device="cpu", precision="float32")(paths)
    for path, mask in zip(paths, expected, strict=True):
        assert (load_image(tmp_path / "out" / path.name) != mask).mean() < 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses libgomp only on Linux")
@pytest.mark.parametrize(("variables", "spin_count"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_command_limits_openmp_spinning_unless_user_set_policy(completed_run, tmp_path, variables, spin_count):
    root, output = completed_run
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    arguments = (f"model={output}/model", f"input={root}/images/p00.png", f"output={tmp_path}/masks")
    result = subprocess.run(
        [sys.executable, "-m", "hgr_lightning.predict", *arguments],
        env={**inherited, **variables, "OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in result.stderr
