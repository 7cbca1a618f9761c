"""The reader of a user's directory: images/, masks/, labels.yaml and optional id lists."""

from pathlib import Path

from hgr_lightning.data.catalog import Catalog, MaskReader
from hgr_lightning.data.formats.label_file import read_label_file
from hgr_lightning.data.formats.pairing import find_split_errors, pair_files, read_id_lists
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.imaging.mask_decoding import detect_shared_palette


def read_directory(root: Path) -> Catalog:
    found = {path.name.lower(): path for path in root.iterdir()}
    if missing := [f"{name}/" for name in ("images", "masks") if name not in found]:
        raise UserError(
            f"{root} has no {' or '.join(missing)}. It needs images/ (all images), masks/ (a PNG of the same "
            "relative name for each labeled image) and labels.yaml. Symbolic links are followed."
        )
    mask_format = read_label_file(found.get("labels.yaml") or found.get("labels.yml") or root / "labels.yaml")
    errors: list[str] = []
    notes = []
    samples = pair_files(found["images"], found["masks"], errors)
    listed = read_id_lists(found.values(), samples, errors)
    listed_ids = {sample.id for split in listed.values() for sample in split}
    masked = [sample for sample in samples.values() if sample.mask and sample.id not in listed_ids]
    extra = [sample for sample in samples.values() if not sample.mask and sample.id not in listed_ids]
    if "train" in listed and masked:
        notes.append(f"{len(masked)} images with masks are in no id list, and are excluded.")
    train, val, test = listed.get("train", masked), listed.get("val", []), listed.get("test", [])
    if listed.get("val") == []:
        errors.append(f"{root}: the val list names no image; add ids to it, or delete it")
    mask_paths = [Path(sample.mask) for sample in samples.values() if sample.mask]
    reader = MaskReader(detect_shared_palette(mask_paths, mask_format))
    if any(file_id != class_id != IGNORE for file_id, class_id in mask_format.class_by_id.items()):
        numbering = ", ".join(f"{index} {name}" for index, name in enumerate(reader.labels.names))
        notes.append(f"The classes are renumbered with background first. Predictions use these ids: {numbering}.")
    errors += find_split_errors(train, val, test)
    return Catalog(reader, train, val, test, extra, notes, errors, is_user_data=True)
