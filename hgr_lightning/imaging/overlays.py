"""Visualization of masks and saliency maps."""

import cv2
import numpy as np

from hgr_lightning.imaging.labels import LabelSet


def render_overlay(image: np.ndarray, mask: np.ndarray, labels: LabelSet) -> np.ndarray:
    """Return the image with each foreground class tinted in its color."""
    colors = cv2.applyColorMap(mask, labels.palette[:, None])
    tinted = cv2.addWeighted(image, 0.35, colors, 0.65, 0, dst=colors)
    return cv2.copyTo(image, (mask == 0).view(np.uint8), tinted)


def render_saliency_overlay(image: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    colors = cv2.applyColorMap(saliency, cv2.COLORMAP_INFERNO)[..., ::-1]
    return cv2.addWeighted(image, 0.3, np.ascontiguousarray(colors), 0.7, 0)
