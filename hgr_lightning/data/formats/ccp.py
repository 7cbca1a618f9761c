"""Clothing Co-Parsing (Yang, Luo and Lin, CVPR 2014), with its 59 tags in 16 groups."""

import logging
import shutil
import tempfile
import urllib.request
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from scipy.io import loadmat

from hgr_lightning.data.catalog import Catalog, MaskReader, Sample
from hgr_lightning.data.formats.pairing import find_paths_by_name, find_split_errors
from hgr_lightning.errors import UserError
from hgr_lightning.imaging.images import IMAGE_SUFFIXES
from hgr_lightning.imaging.labels import LabelSet
from hgr_lightning.imaging.mask_decoding import IDS, DecodedMask
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.utils.files import compute_digest, create_lock, index_by_id

logger = logging.getLogger(__name__)
GROUPS = {
    "background": "null",
    "hat": "hat",
    "hair": "hair",
    "glasses": "glasses sunglasses",
    "skin": "skin",
    "top": "blouse bra hoodie intimate jumper shirt sweater sweatshirt t-shirt top vest",
    "coat": "blazer cape cardigan coat jacket suit",
    "dress": "bodysuit dress romper swimwear",
    "skirt": "skirt",
    "pants": "jeans leggings panties pants shorts",
    "legwear": "socks stockings tights",
    "shoes": "boots clogs flats heels loafers pumps sandals shoes sneakers wedges",
    "bag": "bag purse wallet",
    "scarf": "scarf tie",
    "belt": "belt",
    "accessory": "accessories bracelet earrings gloves necklace ring watch",
}
CCP = LabelSet.from_names(list(GROUPS))
LAST_LABELED_ID = 1004


def download_ccp(url: str) -> Path:
    """Download CCP to the user's cache unless it is there, and return its directory, which is created atomically."""
    directory = user_cache_path("hgr_lightning", ensure_exists=True) / f"ccp-{compute_digest(url)}"
    with create_lock(directory.with_suffix(".lock")):
        if not directory.exists():
            logger.info(f"Downloading CCP from {url} to {directory}")
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                archive, unpacked = Path(temporary_directory, "ccp.zip"), Path(temporary_directory, "ccp")
                try:
                    with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
                        shutil.copyfileobj(response, file)
                    shutil.unpack_archive(archive, unpacked)
                except (OSError, HTTPException) as error:
                    raise UserError(
                        f"Could not download CCP ({error}). Unpack {url} yourself, and pass data.root=DIRECTORY."
                    ) from None
                unpacked.rename(directory)
    return directory


def _read_variable(path: Path, name: str) -> np.ndarray:
    try:
        return loadmat(path, variable_names=[name], squeeze_me=True)[name]
    except Exception as error:  # SciPy's exception type depends on where the file is truncated.
        raise UserError(f"{path}: truncated, or not a MAT file with `{name}` ({error})") from None


def _read_annotation(group_of_tag: np.ndarray, path: Path, _mask_format: MaskFormat) -> DecodedMask:
    tags = _read_variable(path, "groundtruth")
    if tags.max() >= len(group_of_tag):
        raise UserError(f"{path}: values outside the label set: {tags.max()}")
    return DecodedMask(np.ascontiguousarray(group_of_tag[tags]), IDS)


def read_ccp(root: Path) -> Catalog:
    found = find_paths_by_name(root, {"photos", "pixel-level", "label_list.mat"})
    if len(found) < 3:
        raise UserError(f"{root} is not CCP: photos/, annotations/pixel-level and label_list.mat must be below it.")
    groups = {tag: index for index, tags in enumerate(GROUPS.values()) for tag in tags.split()}
    tags = _read_variable(found["label_list.mat"], "label_list").tolist()
    if unknown := [tag for tag in tags if tag not in groups]:
        raise UserError(f"{found['label_list.mat']} has tags that CCP does not: {unknown}")
    decode = partial(_read_annotation, np.array([groups[tag] for tag in tags], np.uint8))
    reader = MaskReader(MaskFormat.from_labels(CCP), decode)

    errors: list[str] = []
    images = index_by_id(found["photos"], IMAGE_SUFFIXES, errors)
    masks = index_by_id(found["pixel-level"], {".mat"}, errors)
    errors.extend(f"{path}: a mask with no image" for name, path in masks.items() if name not in images)
    train, val, test, extra = ([] for _ in range(4))  # type: ignore[var-annotated]
    for name, image in images.items():
        if not name.isdecimal():
            errors.append(f"{image}: CCP's images are named by number")
        elif int(name) > LAST_LABELED_ID:
            extra.append(Sample(name, str(image)))
        else:
            split = {0: test, 1: val}.get(int(name) % 7, train)
            split.append(Sample(name, str(image), str(masks[name]) if name in masks else None))
    return Catalog(reader, train, val, test, extra, errors=errors + find_split_errors(train, val, test))
