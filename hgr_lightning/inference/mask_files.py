"""Batch prediction from image files to mask files."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.images import read_image
from hgr_lightning.imaging.mask_decoding import detect_shared_palette
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import check_aspect_ratio, read_mask, write_mask
from hgr_lightning.imaging.overlays import render_overlay
from hgr_lightning.utils.files import write_atomically
from hgr_lightning.utils.threads import map_in_threads

if TYPE_CHECKING:
    from hgr_lightning.inference.predictor import Prediction, Predictor, PreprocessedInput

OVERLAY_SUFFIX, PROBABILITIES_SUFFIX = ".overlay.jpg", ".probabilities.npy"


class PredictionTask(NamedTuple):
    image: Path
    target: Path
    input_mask: Path | None = None


def _save_probabilities(path: Path, result: "Prediction") -> None:
    with write_atomically(path) as temporary_path:
        shape = (len(result.logits), *result.box.image_size)
        result.compute_probabilities(np.lib.format.open_memmap(temporary_path, "w+", np.float16, shape))


def _load_inputs(
    predictor: "Predictor", tasks: Sequence[PredictionTask], errors: list[str] | None, num_workers: int
) -> Iterator[tuple[PredictionTask, "PreprocessedInput"]]:
    mask_paths = [task.input_mask for task in tasks if task.input_mask]
    mask_format = detect_shared_palette(mask_paths, MaskFormat.from_labels(predictor.labels))

    def load_input(task: PredictionTask) -> "PreprocessedInput | UserError":
        try:
            image = read_image(task.image)
            if task.input_mask is None:
                return predictor.preprocess(image)
            mask = read_mask(task.input_mask, mask_format)
            check_aspect_ratio(task.input_mask, mask.shape, image.shape)
            return predictor.preprocess(image, mask)
        except UserError as error:
            return error

    if num_workers:
        from hgr_lightning.inference.process_loader import map_in_processes

        results = map_in_processes(
            load_input,
            tasks,
            chunk_size=predictor.batch_size,
            # Three image channels and one mask channel, and space for the metadata or an error message.
            result_bytes=4 * math.prod(predictor.size) + (1 << 16),
            num_workers=num_workers,
        )
    else:
        results = map_in_threads(load_input, tasks, 2 * predictor.batch_size)
    for task, result in zip(tasks, results, strict=True):
        if not isinstance(result, UserError):
            yield task, result
        elif errors is None:
            raise result
        else:
            errors.append(str(result))


def write_masks(
    predictor: "Predictor",
    tasks: Sequence[PredictionTask],
    *,
    errors: list[str] | None = None,
    overlays: bool = False,
    probabilities: bool = False,
    num_workers: int = 0,
) -> Iterator[PredictionTask]:
    """Yield each task once its files are written. With `errors`, an unreadable input is appended there and skipped."""

    def start_transfers() -> Iterator[tuple[PredictionTask, Callable[[], np.ndarray]]]:
        for task, result in predictor.predict_batches(_load_inputs(predictor, tasks, errors, num_workers)):
            if probabilities:
                _save_probabilities(task.target.with_suffix(PROBABILITIES_SUFFIX), result)
            yield task, result.start_mask_transfer()

    def write_outputs(transfer: tuple[PredictionTask, Callable[[], np.ndarray]]) -> PredictionTask:
        task, wait_for_mask = transfer
        mask = wait_for_mask()
        write_mask(task.target, mask, predictor.labels)
        if overlays:
            with write_atomically(task.target.with_suffix(OVERLAY_SUFFIX)) as temporary_path:
                Image.fromarray(render_overlay(read_image(task.image), mask, predictor.labels)).save(
                    temporary_path, "JPEG"
                )
        return task

    # On a GPU, the host queues further batches while earlier ones are computed and written.
    batches_in_flight = 4 if predictor.device.type == "cuda" else 1
    return map_in_threads(write_outputs, start_transfers(), batches_in_flight * predictor.batch_size)
