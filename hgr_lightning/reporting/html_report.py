"""report.html and the model card."""

import base64
import io
import re
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from hgr_lightning.config.filenames import CURVES
from hgr_lightning.config.settings import RunSettings
from hgr_lightning.data.catalog import Sample
from hgr_lightning.evaluation.results import PhaseResult, RunResult
from hgr_lightning.imaging.geometry import compute_fitted_size, resize_image
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.masks import read_index_mask, resize_mask
from hgr_lightning.imaging.overlays import render_overlay, render_saliency_overlay
from hgr_lightning.reporting.charts import render_curves_svg
from hgr_lightning.reporting.tables import PHASE_TITLES, build_score_table, format_cell
from hgr_lightning.utils.files import read_json

TILE_SIZE = (288, 240)
MAX_REORIENTED_TILES = 24

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["cell"] = format_cell


def _encode_data_url(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def _encode_jpeg(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=88)
    return _encode_data_url("jpeg", buffer.getvalue())


def _read_thumbnail(sample: Sample) -> np.ndarray:
    image = read_image(sample.image)
    return resize_image(image, compute_fitted_size(image.shape, TILE_SIZE))


def _overlay_mask(thumbnail: np.ndarray, mask: np.ndarray, labels: LabelSet) -> np.ndarray:
    return render_overlay(thumbnail, resize_mask(mask, (thumbnail.shape[0], thumbnail.shape[1])), labels)


def render_tile(sample: Sample, mask: np.ndarray, labels: LabelSet) -> np.ndarray:
    """Return a sample's image at tile size, with `mask` overlaid."""
    return _overlay_mask(_read_thumbnail(sample), mask, labels)


def _build_example_tiles(result: RunResult, saliency_path: Path | None, sample: Sample) -> dict[str, str]:
    """Return the data URLs of an image, each phase's mask, the ground truth and the saliency map, by title."""
    masks = {
        PHASE_TITLES[name]: read_index_mask(sample.get_mask_path(phase.val_masks.mask_directory))
        for name, phase in result.phases.items()
    }
    masks["Ground truth"] = result.data.mask_reader(sample)
    thumbnail = _read_thumbnail(sample)
    tiles = {"Image": thumbnail} | {
        title: _overlay_mask(thumbnail, m, result.data.labels) for title, m in masks.items()
    }
    if saliency_path:
        saliency = resize_image(read_index_mask(saliency_path), (thumbnail.shape[0], thumbnail.shape[1]))
        tiles["R-Net saliency"] = render_saliency_overlay(thumbnail, saliency)
    return {title: _encode_jpeg(tile) for title, tile in tiles.items()}


def _read_curve_rows(phase: PhaseResult) -> list[dict[str, float]]:
    final_row = {"step": phase.training.record["steps"], "curve/val_miou": phase.metrics["miou"]}
    return [*read_json(phase.training.directory / CURVES), final_row]


def render_report(result: RunResult, settings: RunSettings) -> str:
    """Return a self-contained HTML page of a run's scores, curves and examples."""
    data = result.data
    saliency = result.phases["rnet"].saliency if "rnet" in result.phases else None
    return _TEMPLATES.get_template("report.html").render(
        name=settings.name,
        split=data.split,
        notes=result.collect_notes(),
        table=build_score_table({name: phase.metrics for name, phase in result.phases.items()}),
        colors=[f"#{color.tobytes().hex()}" for color in data.labels.palette],
        names=data.labels.names,
        curves=_encode_data_url(
            "svg+xml", render_curves_svg({name: _read_curve_rows(phase) for name, phase in result.phases.items()})
        ),
        examples={
            sample.id: _build_example_tiles(result, saliency.directory / f"{index}.png" if saliency else None, sample)
            for index, sample in enumerate(data.examples)
        },
        reoriented={
            sample.id: _encode_jpeg(render_tile(sample, data.mask_reader(sample), data.labels))
            for sample in data.ambiguously_oriented[:MAX_REORIENTED_TILES]
        },
        assignment=saliency and saliency.record["assignment"],
    )


def render_model_card(result: RunResult, phase_name: str, settings: RunSettings) -> str:
    """Return the README.md of a phase's model directory."""
    phase = result.phases[phase_name]
    # Escapes the characters of a class name that Markdown would read as formatting.
    escapes = str.maketrans({character: f"\\{character}" for character in "\\|*_`[]"})
    return _TEMPLATES.get_template("model_card.md").render(
        phase=phase_name,
        encoder=phase.training.record["encoder"],
        data=settings.data.name,
        split=result.data.split,
        scores=phase.metrics,
        classes=[(name.translate(escapes), iou) for name, iou in phase.metrics["iou"].items()],
        # A model card is for sharing, so it omits the examples, which are the user's file names.
        notes=[re.sub(r" \(for example .*\)(?=[.,])", "", note).translate(escapes) for note in result.notes],
    )
