"""Ownership of the files in an output directory, so that a command never overwrites what a user wrote."""

from collections.abc import Iterable
from pathlib import Path

from hgr_lightning.utils.files import compute_file_digest, read_json, write_json

MANIFEST = ".checksums.json"


def _read_manifest(directory: Path) -> dict[str, str]:
    return read_json(directory / MANIFEST) if (directory / MANIFEST).exists() else {}


def record_outputs(directory: Path, names: Iterable[str]) -> None:
    """Record the checksums of files that a command has just written."""
    checksums = {name: compute_file_digest(directory / name) for name in names}
    write_json(directory / MANIFEST, _read_manifest(directory) | checksums)


def find_foreign_files(directory: Path, names: Iterable[str]) -> list[Path]:
    """Return the existing files among `names` that were not recorded, or were edited since."""
    manifest = _read_manifest(directory)
    existing = (name for name in names if (directory / name).exists())
    return [
        directory / n
        for n in existing
        if (directory / n).is_dir() or compute_file_digest(directory / n) != manifest.get(n)
    ]


def archive_files(directory: Path, paths: Iterable[Path]) -> Path | None:
    """Move `paths` to the next free `directory`/earlier/NNN, and return that. Return None if there are no paths."""
    if not (paths := list(paths)):
        return None
    numbers = [int(path.name) for path in directory.glob("earlier/*") if path.name.isdecimal()]
    archive_directory = directory / "earlier" / f"{max(numbers, default=0) + 1:03}"
    archive_directory.mkdir(parents=True)
    for path in paths:
        target = archive_directory / path.relative_to(directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return archive_directory
