"""Charts of training curves, sweeps and confusion matrices."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hgr_lightning.evaluation.sweeps import Statistic, SweepResult
from hgr_lightning.reporting.tables import PHASE_TITLES
from hgr_lightning.utils.files import write_atomically

# Class names are never parsed as TeX. An SVG keeps them as text, so the viewer's fonts cover any script.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
_CURVE_TITLES = {"train/loss": "Training loss", "curve/val_miou": "Val mIoU", "train/lr": "Learning rate"}
_MISSING = Statistic(math.nan, None)


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(temporary_path, format=path.suffix[1:], dpi=130)


def _plot_heat_map(
    axes: Axes, values: np.ndarray, row_names: Sequence[str], column_names: Sequence[str], decimals: int
) -> None:
    """Plot a matrix, and annotate each cell that is at least one unit of its last decimal."""
    image = axes.imshow(values, cmap="Blues", aspect="auto")
    axes.set_xticks(range(len(column_names)), column_names)
    axes.set_yticks(range(len(row_names)), row_names)
    for row, column in np.argwhere(values >= 10**-decimals).tolist():
        color = "white" if np.asarray(image.norm(values[row, column])) > 0.6 else "black"
        axes.text(column, row, f"{values[row, column]:.{decimals}f}", ha="center", va="center", color=color)


@matplotlib.rc_context(_STYLE)
def render_curves_svg(curves: dict[str, list[dict[str, float]]]) -> bytes:
    """Render the logged rows of each phase as loss, val mIoU and learning rate by step."""
    figure = Figure((11, 2.8))
    figure.subplots_adjust(0.05, 0.17, 0.99, 0.9, 0.25)
    for axes, (key, title) in zip(figure.subplots(1, len(_CURVE_TITLES)), _CURVE_TITLES.items(), strict=True):
        for phase, rows in curves.items():
            steps, values = ([row[name] for row in rows if key in row] for name in ("step", key))
            axes.plot(steps, values, marker="." if len(steps) < 15 else "", label=PHASE_TITLES[phase])
        axes.set(title=title, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _plot_two_key_sweep(sweep: SweepResult, phases: Sequence[str]) -> Figure:
    rows, columns = (list(dict.fromkeys(group.values[axis] for group in sweep.groups)) for axis in (0, 1))
    figure = Figure((4.2 * len(phases), 3.6), layout="constrained")
    for axes, phase in zip(figure.subplots(1, len(phases), squeeze=False)[0], phases, strict=True):
        means = np.full((len(rows), len(columns)), np.nan)
        for group in sweep.groups:
            position = rows.index(group.values[0]), columns.index(group.values[1])
            means[position] = group.metrics.get(f"{phase}_miou", _MISSING).mean
        _plot_heat_map(axes, means, rows, columns, decimals=2)
        axes.set(title=f"{PHASE_TITLES[phase]}: val mIoU", ylabel=sweep.grouping_keys[0], xlabel=sweep.grouping_keys[1])
    return figure


def _plot_sweep_groups(sweep: SweepResult, phases: Sequence[str]) -> Figure:
    figure = Figure((max(5.0, 0.7 * len(sweep.groups)), 3.8), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(sweep.groups))
    # Lines join the points only along a single key.
    style = "o-" if len(sweep.grouping_keys) == 1 else "o"
    for index, phase in enumerate(phases):
        means, stds = zip(*(group.metrics.get(f"{phase}_miou", _MISSING) for group in sweep.groups), strict=True)
        offset = 0.05 * (index - (len(phases) - 1) / 2)
        errors = [std or math.nan for std in stds]
        axes.errorbar(positions + offset, means, errors, fmt=style, capsize=3, label=PHASE_TITLES[phase])
    axes.set_xticks(positions, ["\n".join(value[-24:] for value in group.values) for group in sweep.groups])
    axes.set(xlabel=", ".join(sweep.grouping_keys), ylabel="Val mIoU", xlim=(-0.5, len(positions) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(phases))
    return figure


@matplotlib.rc_context(_STYLE)
def plot_sweep(sweep: SweepResult, phases: Sequence[str], path: Path) -> None:
    """Plot val mIoU as heat maps over two swept keys, and otherwise as means with standard deviations."""
    plot = _plot_two_key_sweep if len(sweep.grouping_keys) == 2 else _plot_sweep_groups
    _save_figure(plot(sweep, phases), path)


@matplotlib.rc_context(_STYLE)
def plot_confusion(confusion: np.ndarray, names: Sequence[str], paths: Sequence[Path]) -> None:
    """Plot a row-normalized confusion matrix, and save it to each of `paths`."""
    percentages = 100 * confusion[:, : len(names)] / np.maximum(confusion.sum(1, keepdims=True), 1)
    side = min(3 + 0.32 * len(names), 30)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    ticks = [f"{name[:30]} ({index})" for index, name in enumerate(names)]
    _plot_heat_map(axes, percentages, ticks, ticks, decimals=0)
    axes.tick_params("x", labelrotation=90)
    axes.set(title="Percentage of each true class's pixels", xlabel="Predicted", ylabel="True")
    for path in paths:
        _save_figure(figure, path)
