"""The Python API of a trained R-Net."""

from pathlib import Path

import numpy as np

from hgr_lightning.errors import UserError
from hgr_lightning.imaging.images import ImageSource, read_image
from hgr_lightning.imaging.labels import IGNORE
from hgr_lightning.imaging.mask_format import MaskFormat
from hgr_lightning.imaging.masks import check_aspect_ratio, read_mask
from hgr_lightning.inference.predictor import Prediction, Predictor


class Rectifier(Predictor):
    """Corrects a mask from any source. Create one with `Rectifier.from_pretrained`.

    It takes the arguments and the image types of `Parser`, with an R-Net as `model`.
    """

    kind = "rnet"

    def __call__(self, image: ImageSource, mask: str | Path | np.ndarray) -> np.ndarray:
        """Return the corrected uint8 height × width mask. `mask` is a PNG file or an array of class ids."""
        pixels = read_image(image)
        ids = mask if isinstance(mask, np.ndarray) else read_mask(Path(mask), MaskFormat.from_labels(self.labels))
        if ids.ndim != 2 or not np.isin(ids, [*range(len(self.labels)), IGNORE]).all():
            raise UserError(
                f"mask must be a height × width array of ids from 0 to {len(self.labels) - 1} or {IGNORE}, "
                f"got shape {ids.shape} with values {np.unique(ids)[:20].tolist()}."
            )
        check_aspect_ratio("The mask", ids.shape, pixels.shape)
        preprocessed = self.preprocess(pixels, ids.astype(np.uint8))
        return Prediction(preprocessed.box, self.compute_logits([preprocessed])[0]).compute_mask()
