"""The Lightning logger that collects a fit's curves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytorch_lightning.loggers import Logger

Row = dict[str, float]


class CurveLogger(Logger):
    """Appends each logged row, with its "step", to `rows`, and passes it to `on_rows`."""

    name, version = "curves", 0

    def __init__(self, rows: list[Row], on_rows: Callable[[Sequence[Row]], None]) -> None:
        super().__init__()
        self.rows, self.on_rows = rows, on_rows

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.append({"step": step or 0, **metrics})
        self.on_rows(self.rows[-1:])

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Ignore hyperparameters, which a run stores in its config.yaml."""
