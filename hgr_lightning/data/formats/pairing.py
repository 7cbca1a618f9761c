"""Discovery of a data set's directories, and matching of images with masks and id lists."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from pathlib import Path

from hgr_lightning.data.catalog import Sample
from hgr_lightning.imaging.images import IMAGE_SUFFIXES
from hgr_lightning.imaging.masks import match_masks
from hgr_lightning.utils.files import index_by_id, is_ignored_name, read_text

SPLITS = ("train", "val", "test")
# Windows hides the suffix, so its users also save `val.txt.txt`.
_LIST_NAME = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:[-_ ]?(?:ids?|list|split))?(?:\.txt)+", re.IGNORECASE)
MAX_SEARCH_DEPTH = 5


def find_paths_by_name(root: Path, names: Collection[str]) -> dict[str, Path]:
    """Return the shallowest path with each lowercase name. A directory counts only if it directly contains data."""

    def contains_data_files(directory: str) -> bool:
        with os.scandir(directory) as entries:
            suffixes = (Path(entry.name).suffix.lower() for entry in entries if not is_ignored_name(entry.name))
            return any(suffix in IMAGE_SUFFIXES or suffix == ".mat" for suffix in suffixes)

    found: dict[str, Path] = {}
    level = [str(root)]
    for _ in range(MAX_SEARCH_DEPTH):
        entries = [entry for directory in level for entry in os.scandir(directory) if not is_ignored_name(entry.name)]
        level = []
        for entry in sorted(entries, key=lambda entry: entry.path):
            name = entry.name.lower()
            if name in names and (entry.is_file() or (entry.is_dir() and contains_data_files(entry.path))):
                found.setdefault(name, Path(entry.path))
            elif entry.is_dir():
                level.append(entry.path)
    return found


def pair_files(image_directory: Path, mask_directory: Path | None, errors: list[str]) -> dict[str, Sample]:
    images = index_by_id(image_directory, IMAGE_SUFFIXES, errors)
    masks = match_masks(images, index_by_id(mask_directory, IMAGE_SUFFIXES, errors), errors) if mask_directory else {}
    errors.extend(f"{path}: a mask with no image" for name, path in masks.items() if name not in images)
    # Python represents undecodable file name bytes as surrogates, which cannot be written to UTF-8 files.
    for name in [name for name in images if re.search(r"[\udc80-\udcff]", name)]:
        errors.append(f"{images.pop(name)}: its name is not UTF-8; rename it")
    return {name: Sample(name, str(path), str(masks[name]) if name in masks else None) for name, path in images.items()}


def _resolve_entry(entry: str, samples: dict[str, Sample]) -> Sample | None:
    """Return the image that an id, a file name, or a path through the image directory refers to."""
    entry = entry.strip().strip('"').strip().replace("\\", "/").removeprefix("./")
    stem, suffix = os.path.splitext(entry)  # noqa: PTH122 (Path would convert the slashes on Windows)
    parts = (stem if entry not in samples and suffix.lower() in IMAGE_SUFFIXES else entry).split("/")
    for start in range(len(parts)):
        sample = samples.get("/".join(parts[start:]))
        if sample and (start == 0 or Path(sample.image).parts[start - len(parts) - 1] == parts[start - 1]):
            return sample
    return None


def _resolve_line(line: str, samples: dict[str, Sample]) -> Sample | None:
    """Resolve the whole line, or else its first column. Names may contain the characters that separate columns."""
    if sample := _resolve_entry(line, samples):
        return sample
    for separator in re.finditer(r"[\t,; ]", line):
        first, rest = line[: separator.start()], line[separator.end() :]
        has_suffix = Path(first.strip('" ')).suffix.lower() in IMAGE_SUFFIXES
        is_boundary = has_suffix or separator[0] == "\t" or not rest.strip(",; ") or ".png" in rest.lower()
        if is_boundary and (sample := _resolve_entry(first, samples)):
            return sample
    return None


def read_id_list(path: Path, samples: dict[str, Sample], errors: list[str]) -> list[Sample]:
    """Return the samples that an id list names, sorted by id."""
    listed = set()
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip(' \t",;'):
            continue
        if sample := _resolve_line(line.strip(), samples):
            listed.add(sample)
        else:
            errors.append(f"{path}, line {number}: {line.strip()!r} is listed, but has no image")
    return sorted(listed)


def read_id_lists(candidates: Iterable[Path], samples: dict[str, Sample], errors: list[str]) -> dict[str, list[Sample]]:
    """Read the id lists among `candidates`, by split."""
    paths: dict[str, Path] = {}
    for path in sorted(candidates):
        if (match := _LIST_NAME.fullmatch(path.name)) and paths.setdefault(split := match[1].lower(), path) != path:
            errors.append(f"{paths[split]} and {path}: two lists for {split}; keep one")
    return {split: read_id_list(path, samples, errors) for split, path in paths.items()}


def find_split_errors(train: Sequence[Sample], val: Sequence[Sample], test: Sequence[Sample]) -> list[str]:
    errors = [f"{sample.image}: a train or val image with no mask" for sample in (*train, *val) if not sample.mask]
    # A test image without a mask can only be unlabeled data, so its id may also occur in another split.
    ids = {"train": {s.id for s in train}, "val": {s.id for s in val}, "test": {s.id for s in test if s.mask}}
    for first, second in combinations(ids, 2):
        errors.extend(f"{name}: an id in both {first} and {second}" for name in sorted(ids[first] & ids[second]))
    return errors
