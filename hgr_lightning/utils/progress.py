"""Progress bars and log messages that share a terminal or a log file."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _TqdmHandler(logging.Handler):
    """Writes messages to stdout above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))
        sys.stdout.flush()


def configure_logging() -> None:
    """Print this package's INFO messages, unless the caller has given its logger a handler."""
    logger = logging.getLogger("hgr_lightning")
    if not logger.handlers:
        logger.addHandler(_TqdmHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def create_progress_bar(name: str, total: int | None, items: Iterable[Any] | None = None, initial: int = 0) -> tqdm:
    """Return a bar that updates only every 30 seconds if stderr is not a terminal."""
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(
        items,
        desc=name,
        total=total,
        initial=initial,
        leave=False,
        dynamic_ncols=True,
        mininterval=interval,
        maxinterval=interval,
        delay=interval,
    )
