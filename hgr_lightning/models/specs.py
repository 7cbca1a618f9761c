"""Descriptions of models that can be built without importing torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class CacheSpec(NamedTuple):
    """The directory and the size limit of a feature cache."""

    directory: Path
    gigabytes: float


@dataclass(frozen=True)
class ModelInitSpec:
    """A network's initial state: the saved `model` or, without one, a new network.

    `stage_key` is set if `model` is in the stage cache, and then identifies it in place of its contents.
    """

    kind: str
    architecture: dict[str, Any]
    pretrained: bool | str
    model: Path | None = None
    stage_key: str | None = None
