"""Tables for the terminal, and as CSV."""

import csv
import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.utils.files import write_atomically

logger = logging.getLogger(__name__)
Row = Sequence[Any]
PHASE_TITLES = {"snet": "S-Net", "rnet": "Rectified", "retrain": "Retrained"}
_METRIC_TITLES = {
    "miou": "mIoU",
    "pixel_accuracy": "Pixel accuracy",
    "foreground_accuracy": "Foreground accuracy",
    "mean_accuracy": "Mean accuracy (recall)",
    "mean_precision": "Mean precision",
    "mean_f1": "Mean F1",
    "f1_of_means": "F1 of the means",
}


class ScoreTable(NamedTuple):
    header: list[str]
    summary_rows: list[Row]
    class_rows: list[Row]


def format_cell(value: Any) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def print_table(header: Sequence[str], *sections: Sequence[Row], title: str) -> None:
    # Cells are Text objects, so that brackets in class names are not parsed as markup.
    table = Table(title=Text(title), title_justify="left", box=box.SQUARE, min_width=len(title))
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for rows in sections:
        for row in rows:
            table.add_row(*(Text(format_cell(value)) for value in row))
        table.add_section()
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    """Write a CSV file, escaping the text that a spreadsheet would evaluate as a formula."""

    def escape_formula(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([escape_formula(value) for value in row] for row in (header, *rows))


def print_classes(labels: LabelSet, labeled_counts: Sequence[int], val_counts: Sequence[int]) -> None:
    """Print how many masks contain each class, the background class and the flip pairs."""
    rows = list(zip(labels.names, labeled_counts, val_counts, strict=True))
    print_table(["Class", "Labeled", "Val"], rows, title="Masks with each class")
    if missing_classes := [name for name, count, _ in rows if not count]:
        logger.info(f"No labeled mask has these classes, so they cannot be learned: {', '.join(missing_classes)}.")
    pairs = ", ".join(" and ".join(pair) for pair in labels.flip_pairs) or "none"
    logger.info(f"Background class: {labels.names[0]}. Flip pairs: {pairs}.")


def build_score_table(metrics_by_column: dict[str, dict[str, Any]]) -> ScoreTable:
    """Tabulate metrics side by side. With a "retrain" column, the last column is its change from the first."""
    columns = list(metrics_by_column.values())
    has_change = "retrain" in metrics_by_column

    def build_row(name: str, values: list[float | None]) -> Row:
        first, last = values[0], values[-1]
        change = None if first is None or last is None else f"{last - first:+.2f}"
        return [name, *values, change] if has_change else [name, *values]

    summary_rows = [build_row(title, [metrics[key] for metrics in columns]) for key, title in _METRIC_TITLES.items()]
    intervals = ["{:.1f} to {:.1f}".format(*metrics["miou_interval"]) for metrics in columns]
    summary_rows.insert(1, ["mIoU, 95% interval", *intervals, *[""] * has_change])
    for key, title in (("swapped_parts", "Parts swapped left/right, %"), ("split_parts", "Parts split, %")):
        if columns[0][key]["of"]:
            summary_rows.append(build_row(title, [metrics[key]["percent"] for metrics in columns]))
    class_rows = [build_row(name, [metrics["iou"][name] for metrics in columns]) for name in columns[0]["iou"]]
    header = ["", *(PHASE_TITLES.get(name, name) for name in metrics_by_column), *["Change"] * has_change]
    return ScoreTable(header, summary_rows, class_rows)


def print_scores(metrics_by_column: dict[str, dict[str, Any]], split_name: str, notes: Sequence[str]) -> None:
    table, image_count = build_score_table(metrics_by_column), next(iter(metrics_by_column.values()))["photos"]
    title = f"IoU by class, and scores, on {image_count} {split_name} images"
    print_table(table.header, table.class_rows, table.summary_rows, title=title)
    for note in notes:
        logger.info(note)
