"""The W&B dashboard, as code: python -m hgr_lightning.commands.dashboard [PROJECT] [--entity NAME]."""

import argparse
import os
from typing import Any

from hgr_lightning.commands.app import exit_on_user_error
from hgr_lightning.errors import UserError

CURVES = ("train/loss", "train/loss_parsing", "train/lr", "train/photos_per_second", "curve/val_miou")
SCORES = ("val/miou", "val/pixel_accuracy", "val/mean_accuracy")
PSEUDO_LABELS = ("pseudo_labels/raw_miou", "pseudo_labels/rectified_miou")
PER_CLASS = "iou/.*"
SWEPT = ("rnet.n_high", "rnet.alpha", "data.labeled_fraction", "seed")


def build_workspace(entity: str, project: str) -> Any:
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as panels
    except ImportError:
        raise UserError("The dashboard requires wandb-workspaces: pip install wandb-workspaces") from None

    miou = panels.SummaryMetric("val/miou")
    axes: list[Any] = [*map(panels.Config, SWEPT), miou]
    sections: dict[str, list[Any]] = {
        "Phases": [
            *(panels.BarPlot(title=name, metrics=[name], groupby="phase") for name in SCORES),
            panels.BarPlot(title="Pseudo-labels against hidden masks", metrics=list(PSEUDO_LABELS)),
            panels.LinePlot(title="IoU by class", x="step", metric_regex=PER_CLASS),
        ],
        "Training": [panels.LinePlot(title=name, x="step", y=[name]) for name in CURVES],
        "Sweep jobs": [
            panels.ParallelCoordinatesPlot(columns=[panels.ParallelCoordinatesPlotColumn(axis) for axis in axes]),
            *(panels.ScatterPlot(title=key, x=panels.Config(key), y=miou) for key in SWEPT),
        ],
    }
    return workspaces.Workspace(
        name="Self-training",
        entity=entity,
        project=project,
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Save the dashboard in your W&B project.")
    parser.add_argument("project", nargs="?", default="hgr_lightning")
    parser.add_argument("--entity", help="a team or user; yours by default")
    arguments = parser.parse_args()
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    with exit_on_user_error():
        if not wandb.login(prompt=False, verify=False):
            raise UserError("The dashboard is saved in your W&B account. Run `wandb login` first.")
        try:
            print(build_workspace(arguments.entity or wandb.Api().default_entity or "", arguments.project).save().url)
        except wandb.Error as error:
            raise UserError(f"W&B did not save the dashboard: {error}") from None


if __name__ == "__main__":
    main()
