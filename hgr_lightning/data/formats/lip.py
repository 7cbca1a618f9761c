"""The reader of LIP, in the layout of the official archives, CE2P, SCHP or HRNet."""

from pathlib import Path

from hgr_lightning.data.catalog import Catalog, MaskReader
from hgr_lightning.data.formats.pairing import SPLITS, find_paths_by_name, find_split_errors, pair_files, read_id_list
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import LIP

_NAMES = {f"{split}_{kind}" for split in SPLITS for kind in ("images", "segmentations", "id.txt")}


def read_lip(root: Path) -> Catalog:
    found = find_paths_by_name(root, {*_NAMES, "testing_images"})
    if "testing_images" in found:
        found.setdefault("test_images", found["testing_images"])
    if not any(f"{split}_images" in found for split in SPLITS):
        raise UserError(f"{root} is not LIP: no train_images or val_images directory with images is below it.")
    errors: list[str] = []
    splits = {}
    for split in SPLITS:
        images, masks, ids = (found.get(f"{split}_{kind}") for kind in ("images", "segmentations", "id.txt"))
        if images and not masks and split != "test":
            raise UserError(f"{root} has no {split}_segmentations. Unpack TrainVal_parsing_annotations there.")
        samples = pair_files(images, masks, errors) if images else {}
        splits[split] = read_id_list(ids, samples, errors) if images and ids else list(samples.values())
    train, val, test = splits.values()
    reader = MaskReader.for_benchmark(LIP, train or val)
    return Catalog(reader, train, val, test, errors=errors + find_split_errors(train, val, test))
