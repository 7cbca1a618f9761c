import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import numpy as np
import psutil
import torch
from PIL import Image

from hgr_lightning.commands.app import compose_config, validate_run_config
from hgr_lightning.data.catalog import MaskReader, Sample
from hgr_lightning.data.formats.figures import draw_figure
from hgr_lightning.data.formats.registry import read_catalog
from hgr_lightning.data.history import RunHistory
from hgr_lightning.data.preparation import prepare_data
from hgr_lightning.data.training_data import TrainingData
from hgr_lightning.imaging.geometry import resize_image
from hgr_lightning.imaging.labels import LIP, LabelSet
from hgr_lightning.imaging.mask_decoding import IDS, DecodedMask
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import resize_mask
from hgr_lightning.models.serialization import create_model

TINY_SNET = {"encoder": "test_resnet", "width": 16, "output_stride": 16}
TINY_RNET = TINY_SNET | {
    "frozen": False,
    "reads_mask": True,
    "nodes": "channels",
    "gsm": True,
    "lcm": True,
    "n_high": 3,
    "alpha": 0.5,
    "node_size": 8,
    "grid": 4,
}
SMOKE_OVERRIDES = ["+debug=smoke", "wandb.mode=disabled", "trainer.precision=float32", "trainer.accelerator=cpu"]
# Enough training for a smoke S-Net to predict several classes.
LEARNING_OVERRIDES = ["snet.steps=60", "snet.optimizer=adamw", "snet.lr=0.03", "snet.dice=10", "snet.zoom=[1,1]"]


def load_run_settings(*overrides):
    return validate_run_config(compose_config("run", *overrides))


def build_smoke_overrides(root, output, *overrides, experiment="lip_semi"):
    """Return the overrides of a smoke run on a directory from `create_data_directory`."""
    data = ["data=folder", f"data.root={root}", "data.labeled_fraction=0.5"]
    return [f"+experiment={experiment}", *SMOKE_OVERRIDES, *data, f"output={output}", *overrides]


def prepare_directory(root, *overrides, history=None):
    """Check and split a data directory as a run does."""
    settings = load_run_settings("data=folder", f"data.root={root}", *overrides).data
    return prepare_data(read_catalog(settings, root), settings, root.parent / "checks", history or RunHistory())


def list_ids(samples):
    return [sample.id for sample in samples]


def call_command(command, *overrides):
    """Call a command's `main` in this process."""
    return command.main(compose_config(command.__name__.split(".")[-1], *overrides))


def read_metrics(output):
    return json.loads((output / "metrics.json").read_text(encoding="utf-8"))


def read_weights(output):
    """Return the bytes of each phase's trained weights."""
    metrics = read_metrics(output)
    directories = {phase: metrics[phase]["folder"] for phase in ("snet", "rnet", "retrain") if phase in metrics}
    return {
        phase: (output / "store" / name / "model/model.safetensors").read_bytes() for phase, name in directories.items()
    }


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def create_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def load_image(path):
    with Image.open(path) as image:
        return np.asarray(image)


def create_data_directory(root, masks=11, extra=3, val=3, names=LIP.names):
    root.mkdir(exist_ok=True)
    for index in range(masks + extra):
        figure = draw_figure(7, index)
        save_image(root / "images" / f"p{index:02}.png", figure.image)
        if index < masks:
            save_image(root / "masks" / f"p{index:02}.png", figure.mask)
    (root / "labels.yaml").write_text(json.dumps({"classes": names}, ensure_ascii=False), encoding="utf-8")
    if val:
        (root / "val_id.txt").write_text("".join(f"p{index:02}\n" for index in range(val)))
    return root


def create_training_data(rows, num_classes):
    """Return training data of one labeled image, whose mask has these rows."""
    mask_format = MaskFormat.from_labels(LabelSet.from_names(LIP.names[:num_classes]))
    reader = MaskReader(mask_format, lambda *_: DecodedMask(np.array(rows, np.uint8), IDS))
    return TrainingData(reader, [Sample("a", "a.jpg", "a.png")])


def create_tiny_model(kind="snet", labels=LIP, size=(64, 48), **architecture):
    """Return an untrained model with calibrated BatchNorm statistics, so that it predicts several classes."""
    torch.manual_seed(0)
    model = create_model(kind, (TINY_SNET if kind == "snet" else TINY_RNET) | architecture, labels, size)
    for module in model.network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            module.momentum = 1.0
    with torch.no_grad():
        model.network(*create_figure_batch(4, size)[: 1 if kind == "snet" else 2])
    model.network.eval()
    return model


def create_figure_batch(count, size=(64, 48)):
    figures = [draw_figure(3, index) for index in range(count)]
    images = np.stack([resize_image(figure.image, size) for figure in figures])
    return torch.from_numpy(images), torch.from_numpy(np.stack([resize_mask(f.mask, size) for f in figures]))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Command:
    """A subprocess. Its descendants, even orphaned ones, are identified by an environment variable."""

    def __init__(self, module, *arguments, directory, **variables):
        self.marker = uuid.uuid4().hex
        self.log = directory / f"{self.marker}.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | variables | {"HGR_TEST_MARK": self.marker},
                cwd=directory,
                start_new_session=True,
            )

    @property
    def text(self):
        return self.log.read_text(encoding="utf-8")

    def find_descendants(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HGR_TEST_MARK") == self.marker:
                    found.append(process)
        return found

    def wait_for_exit(self, seconds=300):
        """Wait until the process and all its descendants have exited, and return its exit status."""
        try:
            status = self.process.wait(seconds)
            wait_until(lambda: not self.find_descendants(), 15)
        finally:
            self.kill_processes()
        return status

    def kill_processes(self):
        """Print the output, which pytest shows if the test fails or times out, and kill all processes."""
        print(f"--- {self.process.args}, status {self.process.poll()}\n{self.text}")
        for process in self.find_descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
