"""The checkpoint that an interrupted fit resumes from."""

import io
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from hgr_lightning.config.filenames import CHECKPOINT
from hgr_lightning.errors import UserError
from hgr_lightning.utils.files import write_atomically


class Checkpoint(TypedDict):
    """The state of a fit. The loader, the scheduler and the RNG have none, because they are functions of the step."""

    step: int
    network: dict[str, torch.Tensor]
    optimizer: dict[str, Any]
    is_final: NotRequired[bool]
    precision_plugin: NotRequired[dict[str, Any]]
    callbacks: NotRequired[list[dict[str, Any]]]
    curves: NotRequired[list[dict[str, float]]]


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    # Serialized to memory first, because torch.save reports a full disk as a RuntimeError without its errno.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with write_atomically(directory / CHECKPOINT) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_checkpoint(directory: Path) -> Checkpoint | None:
    path = directory / CHECKPOINT
    if not path.exists():
        return None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler's exception type depends on how the file is damaged.
        raise UserError(
            f"{path} is damaged, or a callback's state_dict holds more than tensors and plain values. "
            "Delete it to train this phase from step 0."
        ) from None
