"""The body of the `predict` and `rectify` commands."""

import logging
from pathlib import Path

from hgr_lightning.config.settings import InferenceOptions, PredictSettings
from hgr_lightning.errors import UserError, format_count, raise_if_errors
from hgr_lightning.imaging.images import find_images, read_image_size
from hgr_lightning.imaging.masks import check_masks_replaceable, match_masks
from hgr_lightning.inference.mask_files import OVERLAY_SUFFIX, PROBABILITIES_SUFFIX, PredictionTask, write_masks
from hgr_lightning.models.sources import locate_model
from hgr_lightning.utils.files import check_no_input_overwrite
from hgr_lightning.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)


def run_mask_command(settings: PredictSettings, masks: Path | None = None) -> None:
    """Predict a mask for each input image or, with `masks`, rectify those masks."""
    errors: list[str] = []
    images = find_images(settings.input, errors, settings.output)
    input_masks = match_masks(images, find_images(masks, errors, settings.output), errors) if masks else {}
    if masks and masks.is_file() and settings.input.is_file():
        input_masks = dict.fromkeys(images, masks)
    tasks = [
        PredictionTask(image, settings.output / f"{name}.png", input_masks.get(name)) for name, image in images.items()
    ]

    suffixes = [
        ".png",
        *[OVERLAY_SUFFIX] * settings.overlays,
        *[PROBABILITIES_SUFFIX] * settings.probabilities,
    ]
    outputs = (task.target.with_suffix(suffix) for task in tasks for suffix in suffixes)
    check_no_input_overwrite(outputs, [*images.values(), *input_masks.values()])
    if not settings.overwrite:
        check_masks_replaceable((task.target for task in tasks), "Choose another `output`, or pass overwrite=true")
        # An overlay or a probabilities file belongs to an earlier prediction only if that prediction is beside it.
        companions = (t.target.with_suffix(s) for t in tasks if not t.target.exists() for s in suffixes[1:])
        raise_if_errors(
            "These files would be overwritten. Choose another `output`, or pass overwrite=true:",
            [str(path) for path in companions if path.exists()],
        )
    if masks:
        errors.extend(f"{task.image}: it has no mask in {masks}" for task in tasks if not task.input_mask)
        tasks = [task for task in tasks if task.input_mask]

    if settings.input.is_file():
        read_image_size(settings.input)
    source = locate_model(settings.model)
    # Imported after the checks above, so that they fail without importing torch.
    from hgr_lightning.inference.predictor import Predictor
    from hgr_lightning.models.serialization import load_model

    predictor = Predictor(load_model(source, "rnet" if masks else "snet"), **settings.select_fields(InferenceOptions))
    settings.output.mkdir(parents=True, exist_ok=True)
    written = write_masks(
        predictor,
        tasks,
        errors=errors,
        num_workers=settings.workers,
        overlays=settings.overlays,
        probabilities=settings.probabilities,
    )
    count = sum(1 for _ in create_progress_bar("predict", len(tasks), written))
    logger.info(f"Wrote {format_count(count, 'mask')} to {settings.output}")
    if errors:
        raise UserError("\n  ".join(["No mask was written for these images:", *sorted(errors)]))
