"""The reader of ATR, which has no official split."""

from pathlib import Path

from hgr_lightning.data.catalog import Catalog, MaskReader, Sample
from hgr_lightning.data.formats.pairing import SPLITS, find_paths_by_name, find_split_errors, pair_files, read_id_lists
from hgr_lightning.data.splits import partition_by_hash
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import ATR

IMAGE_COUNT, TEST_COUNT, VAL_COUNT = 17_706, 1_000, 700
# Other spellings count only directly in the root: deeper down, val_ids.txt may belong to a run's output.
_NESTED_LIST_NAMES = [f"{split}{ending}" for split in SPLITS for ending in (".txt", "_id.txt")]


def create_default_split(samples: list[Sample]) -> dict[str, list[Sample]]:
    """Split ATR: test is the first ids in string order, as in Graphonomy, and val is selected by hash from the rest."""
    scale = min(1, len(samples) / IMAGE_COUNT)
    test_count, val_count = (max(1, round(count * scale)) for count in (TEST_COUNT, VAL_COUNT))
    ordered = sorted(samples)
    val, train = partition_by_hash(ordered[test_count:], val_count, "val")
    return {"train": train, "val": val, "test": ordered[:test_count]}


def read_atr(root: Path) -> Catalog:
    found = find_paths_by_name(root, {"jpegimages", "segmentationclassaug", *_NESTED_LIST_NAMES})
    if not {"jpegimages", "segmentationclassaug"} <= found.keys():
        raise UserError(f"{root} is not ATR: JPEGImages and SegmentationClassAug must be below it.")
    errors: list[str] = []
    samples = pair_files(found["jpegimages"], found["segmentationclassaug"], errors)
    listed = read_id_lists({*found.values(), *root.iterdir()}, samples, errors)
    splits = create_default_split(list(samples.values()))
    notes = []
    if listed:
        listed_ids = {sample.id for split in listed.values() for sample in split}
        unlisted = [sample for sample in samples.values() if sample.id not in listed_ids]
        if "val" not in listed:
            listed["val"], unlisted = partition_by_hash(listed.pop("train", unlisted), len(splits["val"]), "val")
            notes.append(f"There is no val list, so {len(listed['val'])} train images are held out as val.")
        splits = {"train": unlisted, "test": [], **listed}
    elif len(samples) < IMAGE_COUNT:
        sizes = ", ".join(f"{len(split)} {name}" for name, split in splits.items())
        notes.append(f"This copy of ATR has {len(samples)} of {IMAGE_COUNT} images, split in proportion: {sizes}.")
    train, val, test = splits["train"], splits["val"], splits["test"]
    reader = MaskReader.for_benchmark(ATR, list(samples.values()))
    return Catalog(reader, train, val, test, (), notes, errors + find_split_errors(train, val, test))
