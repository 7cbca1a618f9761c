import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from hgr_lightning import Parser, Rectifier, UserError
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.imaging.labels import LIP
from hgr_lightning.inference.process_loader import map_in_processes
from tests.helpers import Command, create_tiny_model, save_image

IMAGE = draw_figure(0, 0).image


@pytest.fixture
def parser(model_directory):
    return Parser.from_pretrained(model_directory, precision="float32", batch_size=2)


def test_paths_images_arrays_lists_and_directories_agree(parser, tmp_path):
    path = save_image(tmp_path / "sub/a.png", IMAGE)
    mask = parser(IMAGE)
    assert (mask.dtype, mask.shape) == (np.uint8, (144, 96)) and len(np.unique(mask)) > 3
    *same, narrow = parser([path, str(path), Image.fromarray(IMAGE), IMAGE[:, :21]])
    assert all((other != mask).mean() < 1e-3 for other in same) and narrow.shape == (144, 21)
    assert np.array_equal(parser(tmp_path)["sub/a"], mask) and parser([]) == []


def test_probabilities_and_overlay_show_mask(parser):
    mask, probabilities, overlay = parser(IMAGE), parser.probabilities(IMAGE), parser.overlay(IMAGE)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert np.array_equal(probabilities.argmax(0), mask)
    expected = np.where(mask[..., None] == 0, IMAGE, 0.35 * IMAGE + 0.65 * LIP.palette[mask])
    assert np.abs(overlay - expected).max() <= 1


@pytest.mark.parametrize("kind", [Parser, Rectifier])
def test_with_flip_averaging_mirrored_image_gives_mirrored_mask(kind):
    model = kind(create_tiny_model(kind.kind, size=(144, 96)), flip=True, precision="float32")
    input_masks = [draw_figure(0, 0).mask] if kind is Rectifier else []
    mirrored = model(IMAGE[:, ::-1], *(LIP.flip_lookup_table[mask[:, ::-1]] for mask in input_masks))
    assert (LIP.flip_lookup_table[mirrored[:, ::-1]] != model(IMAGE, *input_masks)).mean() < 1e-3


def test_scales_are_averaged(model_directory):
    def compute_logits(scales):
        parser = Parser.from_pretrained(model_directory, scales=scales, precision="float32")
        return parser.compute_logits([parser.preprocess(IMAGE)])

    small = torch.nn.functional.interpolate(compute_logits([1]), (24, 18), mode="bilinear", align_corners=True)
    torch.testing.assert_close(compute_logits([1, 1.5]), (small + compute_logits([1.5])) / 2)


def test_bf16_gives_nearly_same_mask(completed_run):
    masks = [Parser.from_pretrained(completed_run[1] / "model", precision=p)(IMAGE) for p in ("bf16", "float32")]
    assert (masks[0] != masks[1]).mean() < 0.03


def test_parser_needs_neither_lightning_nor_hydra_and_parses_48_megapixels_in_2_gb(model_directory, tmp_path):
    save_image(tmp_path / "big.jpg", Image.fromarray(IMAGE).resize((6000, 8000), Image.Resampling.NEAREST))
    script = f"""
import sys, pathlib
from hgr_lightning import Parser
assert Parser.from_pretrained({str(model_directory)!r})({str(tmp_path / "big.jpg")!r}).shape == (8000, 6000)
assert not {{"pytorch_lightning", "lightning_fabric", "hydra", "omegaconf"}} & sys.modules.keys()
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    kilobytes = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
    assert int(kilobytes) < 2e6


def test_hub_id_is_downloaded_but_mistyped_path_is_not(model_directory, monkeypatch, tmp_path):
    requested = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: requested.append(name) or model_directory
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    assert Parser.from_pretrained("someone/parser").labels == LIP
    for path in ("outputs/modle", "a/b/c", "weights/lip.pth", "model"):
        with pytest.raises(UserError, match="There is no model at"):
            Parser.from_pretrained(path)
    assert requested == ["someone/parser"]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_never_run(tmp_path):
    torch.save({"state_dict": Payload(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="pickled code"):
        Parser.from_pretrained(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_wrong_models_are_named(completed_run, tmp_path):
    with pytest.raises(UserError, match="is a rectifier"):
        Parser.from_pretrained(completed_run[1] / "rectifier")
    with pytest.raises(UserError, match="Did you mean"):
        Parser.from_pretrained(completed_run[1])
    model = shutil.copytree(completed_run[1] / "model", tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="is damaged"):
        Parser.from_pretrained(model)
    (model / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade hgr_lightning"):
        Parser.from_pretrained(model)


def test_loader_processes_preserve_order_while_reusing_buffers():
    results = map_in_processes(lambda n: np.full(100, n), range(101), chunk_size=2, result_bytes=2000, num_workers=2)
    assert [array.tolist() for array in list(results)] == [[n] * 100 for n in range(101)]


@pytest.mark.parametrize(
    ("section", "key", "value"), [("preprocessing", "size", [100_000] * 2), ("architecture", "width", 10**6)]
)
def test_oversized_config_is_rejected_before_allocation(model_directory, tmp_path, section, key, value):
    config = json.loads((shutil.copytree(model_directory, tmp_path / "model") / "config.json").read_text())
    config[section][key] = value
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"config.json: {key}.*less than or equal"):
        Parser.from_pretrained(tmp_path / "model")


def test_onnx_file_is_named(tmp_path):
    (tmp_path / "parser.onnx").write_bytes(b"\x08\x0a")
    with pytest.raises(UserError, match="is an ONNX file"):
        Parser.from_pretrained(tmp_path / "parser.onnx")


def test_private_or_mistyped_hub_id_is_explained(tmp_path):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        environment |= {"HF_HOME": str(tmp_path), "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        command = Command(
            "hgr_lightning.export", "model=someone/parser", "output=a.onnx", directory=tmp_path, **environment
        )
        assert command.wait_for_exit() == 1 and "Check the spelling. If it is private" in command.text
        server.shutdown()
