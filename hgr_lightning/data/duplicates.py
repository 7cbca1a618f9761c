"""Detection of images that are copies of each other: byte-identical, re-encoded, resized or mirrored."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hgr_lightning.data.catalog import Sample
from hgr_lightning.data.validation import THUMBNAIL_SIDE, DatasetFingerprints
from hgr_lightning.imaging.images import read_preview
from hgr_lightning.utils.threads import map_in_threads

# Thresholds on 8-bit channel values. Thumbnails only select the pairs that are compared in detail.
MAX_THUMBNAIL_DIFFERENCE = 8
MAX_CANDIDATES = 8
# The maximum and not the mean, because two catalog shots of one pose can differ in a small print alone.
MAX_LOCAL_DIFFERENCE = 9
# Compression artifacts are larger relative to an image with a side below SMALL_SIDE.
MAX_LOCAL_DIFFERENCE_IF_SMALL, SMALL_SIDE = 16, 128
COMPARISON_SIDE = 48


class _ReducedImage(NamedTuple):
    pixels: np.ndarray
    tolerance: int


def _reduce_for_comparison(path: str) -> _ReducedImage:
    pixels = read_preview(Path(path), 8 * COMPARISON_SIDE).pixels
    reduced = cv2.resize(pixels, (COMPARISON_SIDE, COMPARISON_SIDE), interpolation=cv2.INTER_AREA)
    # The blur absorbs the differences between resampling filters and chroma subsampling schemes.
    blurred = cv2.GaussianBlur(reduced.astype(np.float32), (0, 0), 1.0)
    is_small = min(pixels.shape[:2]) < SMALL_SIDE
    return _ReducedImage(blurred, MAX_LOCAL_DIFFERENCE_IF_SMALL if is_small else MAX_LOCAL_DIFFERENCE)


def _is_copy(image: _ReducedImage, other: _ReducedImage) -> bool:
    tolerance = max(image.tolerance, other.tolerance)
    return any(np.abs(image.pixels - view).max() <= tolerance for view in (other.pixels, other.pixels[:, ::-1]))


def find_copies(
    samples: Sequence[Sample], originals: Sequence[Sample], fingerprints: DatasetFingerprints
) -> dict[Sample, Sample]:
    """Map each of `samples` that shows the same image as one of `originals` to that original."""
    if not (samples and originals):
        return {}
    # SciPy is slow to import.
    from scipy.spatial import KDTree

    def stack_thumbnails(group: Sequence[Sample]) -> np.ndarray:
        joined = b"".join(fingerprints[sample].thumbnail for sample in group)
        return np.frombuffer(joined, np.uint8).reshape(len(group), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)

    thumbnails = stack_thumbnails(originals)
    tree = KDTree(np.concatenate([thumbnails, thumbnails[:, :, ::-1]]).reshape(2 * len(originals), -1))
    queries = stack_thumbnails(samples).reshape(len(samples), -1)
    _, neighbors = tree.query(queries, MAX_CANDIDATES, p=np.inf, distance_upper_bound=MAX_THUMBNAIL_DIFFERENCE + 0.5)
    original_by_digest = {fingerprints[original].image: original for original in originals}

    reduce_original = lru_cache(maxsize=4096)(_reduce_for_comparison)

    def find_original(index: int) -> Sample | None:
        if original := original_by_digest.get(fingerprints[samples[index]].image):
            return original
        reduced = _reduce_for_comparison(samples[index].image)
        candidates = dict.fromkeys(originals[i % len(originals)] for i in neighbors[index] if i < tree.n)
        return next((other for other in candidates if _is_copy(reduced, reduce_original(other.image))), None)

    indices = np.flatnonzero(neighbors[:, 0] < tree.n).tolist()
    matches = zip(indices, map_in_threads(find_original, indices), strict=True)
    return {samples[index]: original for index, original in matches if original}
