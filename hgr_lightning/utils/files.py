"""File reading, discovery and atomic writing."""

import hashlib
import json
import os
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from hgr_lightning.errors import UserError, raise_if_errors

PARTIAL_SUFFIX = ".partial"


def normalize_unicode(text: str) -> str:
    """Return the NFC form. macOS stores accents in file names decomposed, and editors store them composed."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return normalize_unicode(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as written:
            os.fsync(written.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_lock(path: Path) -> BaseFileLock:
    """Return a lock that the OS releases when its holder dies. A soft lock would stay behind after a kill."""
    return FileLock(path, fallback_to_soft=False)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file below `directory`, following symbolic links except those that form a cycle."""
    real = directory.resolve()
    if real in ancestors:
        return
    for entry in os.scandir(directory):
        if is_ignored_name(entry.name):
            continue
        if entry.is_dir():
            yield from walk_files(Path(entry.path), ancestors | {real})
        else:
            yield Path(entry.path)


def group_by_id(directory: Path, suffixes: Collection[str]) -> dict[str, list[Path]]:
    """Group files by id, in sorted order. An id is the path below `directory` without its suffix."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    groups = defaultdict(list)
    depth = len(directory.parts)
    for path in walk_files(directory):
        if path.suffix.lower() in suffixes:
            groups[normalize_unicode("/".join((*path.parts[depth:-1], path.stem)))].append(path)
    return dict(sorted(groups.items()))


def format_duplicate_stem_error(paths: Iterable[Path]) -> str:
    return f"{' and '.join(sorted(map(str, paths)))}: two files with one stem; rename or remove one"


def index_by_id(directory: Path, suffixes: Collection[str], errors: list[str]) -> dict[str, Path]:
    groups = group_by_id(directory, suffixes)
    errors.extend(format_duplicate_stem_error(paths) for paths in groups.values() if len(paths) > 1)
    return {name: min(paths) for name, paths in groups.items()}


def check_no_input_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output is one of the inputs. Inodes are compared, to detect links and case-insensitive names."""

    def get_file_id(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    existing = {get_file_id(path) for path in outputs if path.exists()}
    if existing:
        conflicts = [str(path) for path in inputs if path.exists() and get_file_id(path) in existing]
        raise_if_errors("The output would overwrite these inputs. Choose another `output`:", conflicts)
