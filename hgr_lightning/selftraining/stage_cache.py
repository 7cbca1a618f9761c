"""The stage cache. A stage's directory is named by digests of the inputs and the code that determine its result."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, Timeout

from hgr_lightning import __version__
from hgr_lightning.config.filenames import CHECKPOINT
from hgr_lightning.distributed.context import DistributedContext
from hgr_lightning.evaluation.results import StageResult
from hgr_lightning.utils.code_digest import ENTRY_MODULES, compute_code_digest
from hgr_lightning.utils.files import PARTIAL_SUFFIX, compute_digest, create_lock, read_json, write_json

logger = logging.getLogger(__name__)
MARKER = "done.json"
Record = dict[str, Any]


def _read_or_lock(directory: Path, lock: BaseFileLock) -> Record | None:
    """Return the record of a complete stage. Otherwise acquire `lock`, and return None."""
    if not (directory / MARKER).exists():
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info(f"Waiting for another job, which is computing {directory.name}")
            lock.acquire()
    if (directory / MARKER).exists():
        return read_json(directory / MARKER)["record"]
    for partial_file in directory.rglob(f".*{PARTIAL_SUFFIX}"):
        partial_file.unlink()
    return None


def _mark_complete(directory: Path, key_fields: dict[str, Any], record: Record) -> Record:
    write_json(directory / MARKER, {"identity": key_fields, "record": record})
    (directory / CHECKPOINT).unlink(missing_ok=True)
    return record


class StageCache:
    """The stages under `root`, which concurrent jobs share. `code_kind` is a key of `code_digest.ENTRY_MODULES`.

    Attributes:
        computed_count: The number of stages that this object computed.
        stale_stages: The names of the stages that `reuse_stale_code` took from other code.
    """

    def __init__(self, root: Path, context: DistributedContext, *, reuse_stale_code: bool = False) -> None:
        self.root, self.context, self.reuse_stale_code = root.absolute(), context, reuse_stale_code
        self.computed_count = 0
        self.stale_stages: set[str] = set()
        self._reported_kinds: set[str] = set()
        # Computed before the workers import the code, so that an edit during the run is not recorded as in use.
        self._code_digests = {kind: compute_code_digest(kind) for kind in ENTRY_MODULES}

    def get_stage_directory(self, name: str, code_kind: str, key_fields: dict[str, Any]) -> Path:
        return self.root / f"{name}-{compute_digest([__version__, key_fields])}-{self._code_digests[code_kind]}"

    def _select_directory(self, name: str, code_kind: str, key_fields: dict[str, Any]) -> Path:
        """Return the stage's directory or, with `reuse_stale_code`, the latest complete one from other code."""
        directory = self.get_stage_directory(name, code_kind, key_fields)
        if (directory / MARKER).exists():
            return directory
        stale_markers = list(self.root.glob(f"{directory.name.rpartition('-')[0]}-*/{MARKER}"))
        if stale_markers and self.reuse_stale_code:
            self.stale_stages.add(name)
            return max(stale_markers, key=lambda marker: marker.stat().st_mtime).parent
        if stale_markers and code_kind not in ("initialize", *self._reported_kinds):
            self._reported_kinds.add(code_kind)
            logger.info(
                f"Recomputing stage {name}, because its code has changed. reuse_stale_code=true would reuse it."
            )
        return directory

    def get_or_compute(
        self, name: str, code_kind: str, key_fields: dict[str, Any], compute: Callable[[Path], Record]
    ) -> StageResult:
        """Return a stage. `compute` runs on every rank, fills the directory, and resumes from any files in it."""
        run_on_rank_zero = self.context.run_on_rank_zero
        directory = run_on_rank_zero(lambda: self._select_directory(name, code_kind, key_fields))
        lock = create_lock(directory / "lock")
        try:
            if (cached := run_on_rank_zero(lambda: _read_or_lock(directory, lock))) is not None:
                return StageResult(directory.name, directory, cached, reused=True)
            computed = compute(directory)
            self.computed_count += 1
            record = run_on_rank_zero(lambda: _mark_complete(directory, key_fields, computed))
            return StageResult(directory.name, directory, record, reused=False)
        finally:
            lock.release()
