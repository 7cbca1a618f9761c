"""What later runs on an output directory must know about earlier ones."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hgr_lightning.errors import UserError
from hgr_lightning.utils.files import create_lock, read_json, write_json

HISTORY_FILE = "run_history.json"


def find_run_directory(model_path: Path) -> Path:
    """Return the `output` that holds a model, which is up to four levels below it (jobs/NAME/earlier/NNN/model)."""
    parents = model_path.absolute().parents
    return next((p for p in parents[:5] if (p / HISTORY_FILE).is_file()), parents[0])


@dataclass
class RunHistory:
    """The contents of run_history.json.

    Attributes:
        draft_digests: The mask digests of the published drafts, which identify a draft after an editor re-saved it.
        pinned_splits: "train" or "val" for each image id that was assigned against its hash, and must stay there.
    """

    draft_digests: set[str] = field(default_factory=set)
    pinned_splits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, output_directory: Path) -> Self:
        path = output_directory / HISTORY_FILE
        if not path.exists():
            return cls()
        try:
            stored = read_json(path)
            return cls(set(stored["draft_digests"]), dict(stored["pinned_splits"]))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is not a run's history. Move it, or choose another `output`.") from None

    def merge_into(self, output_directory: Path) -> None:
        """Add this history to the stored one, which concurrent sweep jobs share."""
        with create_lock(output_directory / ".history.lock"):
            stored = self.read(output_directory)
            merged = {
                "draft_digests": sorted(stored.draft_digests | self.draft_digests),
                "pinned_splits": self.pinned_splits | stored.pinned_splits,
            }
            write_json(output_directory / HISTORY_FILE, merged)
