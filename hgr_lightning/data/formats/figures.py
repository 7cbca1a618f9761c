"""Synthetic people with LIP's classes, for the demo and the tests."""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from hgr_lightning.imaging.labels import LIP

HEIGHT, WIDTH = 144, 96
Point = np.ndarray


@dataclass(frozen=True)
class Figure:
    image: np.ndarray
    mask: np.ndarray
    is_back_view: bool


class _Painter:
    """Draws each shape on both the image and the mask. Coordinates are in head radii from the hips."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image = cv2.resize(rng.uniform(60, 220, (4, 3, 3)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        self.mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        self.unit = rng.uniform(8, 10)
        self.hips = np.array([WIDTH / 2 + rng.uniform(-9, 9), HEIGHT * 0.55 + rng.uniform(-4, 4)])
        lean = rng.uniform(-0.15, 0.15)
        self.rotation = np.array([[np.cos(lean), np.sin(lean)], [-np.sin(lean), np.cos(lean)]])

    def sample_fabric(self) -> np.ndarray:
        """Return a random plain or striped texture of the image's size."""
        first, second = self.rng.uniform(10, 245, (2, 3))
        is_stripe = (np.arange(HEIGHT) // self.rng.integers(2, 6) % 2 == 0) & (self.rng.random() < 0.25)
        return np.broadcast_to(np.where(is_stripe[:, None, None], second, first), self.image.shape)

    def _transform_points(self, points: object) -> np.ndarray:
        return (np.array(points) @ self.rotation * self.unit + self.hips).round().astype(np.int32)

    def _fill_shape(self, shape: np.ndarray, name: str, color: np.ndarray) -> None:
        inside = shape > 0
        self.mask[inside] = LIP.names.index(name)
        self.image[inside] = np.broadcast_to(color, self.image.shape)[inside]

    def draw_stroke(self, points: object, thickness: float, name: str, color: np.ndarray) -> None:
        shape = np.zeros_like(self.mask)
        for start, end in pairwise(self._transform_points(points).tolist()):
            cv2.line(shape, start, end, 1, max(1, round(thickness * self.unit)))
        self._fill_shape(shape, name, color)

    def draw_panel(self, top: float, bottom: float, widths: tuple[float, float], name: str, color: np.ndarray) -> None:
        corners = [(-widths[0], top), (widths[0], top), (widths[1], bottom), (-widths[1], bottom)]
        self._fill_shape(cv2.fillPoly(np.zeros_like(self.mask), [self._transform_points(corners)], 1), name, color)


def _compute_limb_joints(start: Point, side: int, length: float, angles: tuple[float, float]) -> list[Point]:
    joints = [start]
    for angle in angles:
        joints.append(joints[-1] + length * np.array([side * np.sin(angle), np.cos(angle)]))
    return joints


def _paint_head(painter: _Painter, skin: np.ndarray, is_back_view: bool) -> None:
    rng = painter.rng
    hair = rng.uniform(0.1, 1) * np.array([130, 90, 50])
    painter.draw_stroke([(0, -5.9), (0, -5.9 + rng.choice([0.1, 1.0]))], 2.3, "hair", hair)
    if not is_back_view:
        painter.draw_stroke([(0, -5.5), (0, -5.2)], 1.6, "face", skin)
        for eye in (-0.35, 0.35):
            painter.draw_stroke([(eye, -5.6)] * 2, 0.2, "face", skin * 0.2)
        if rng.random() < 0.25:
            painter.draw_stroke([(-0.6, -5.6), (0.6, -5.6)], 0.45, "sunglasses", np.full(3, 15.0))
    if rng.random() < 0.25:
        painter.draw_stroke([(-0.8, -4.3), (0.8, -4.3), (0.5, -2.8)], 0.6, "scarf", painter.sample_fabric())
    if rng.random() < 0.3:
        painter.draw_panel(-7.5, -6.3, (0.7, 1.5), "hat", painter.sample_fabric())


def draw_figure(seed: int, index: int) -> Figure:
    rng = np.random.default_rng([seed, index])
    painter = _Painter(rng)
    is_back_view = bool(rng.random() < 0.3)
    # The person's left is on the image's right only in a front view.
    sides = {"left": -1, "right": 1} if is_back_view else {"left": 1, "right": -1}
    skin = rng.uniform(0.45, 1) * np.array([245, 195, 160])
    outfit = str(rng.choice(["pants", "skirt", "dress", "jumpsuits"], p=[0.35, 0.25, 0.25, 0.15]))
    is_one_piece = outfit in ("dress", "jumpsuits")
    upper = painter.sample_fabric()
    # Some tops have nearly the lower garment's color, which makes the two ambiguous with a dress.
    lower = upper if is_one_piece else upper * 0.85 if rng.random() < 0.2 else painter.sample_fabric()
    shoe, sock, glove, coat = (painter.sample_fabric() for _ in range(4))
    has_socks, has_gloves, has_coat, is_long = rng.random(4) < (0.3, 0.2, 0.25, 0.5)

    for name, side in sides.items():
        thigh = rng.uniform(-0.05, 0.4)
        hip, knee, ankle = _compute_limb_joints(
            np.array([0.65 * side, 0.2]), side, 2.7, (thigh, thigh - rng.uniform(0, 0.4))
        )
        painter.draw_stroke([hip, knee, ankle], 0.9, f"{name}-leg", skin)
        if has_socks:
            painter.draw_stroke([(knee + 2 * ankle) / 3, ankle], 0.95, "socks", sock)
        if outfit in ("pants", "jumpsuits"):
            painter.draw_stroke([hip, knee, ankle] if is_long else [hip, (hip + knee) / 2], 1.2, outfit, lower)
        painter.draw_stroke(
            [ankle + np.array([0, 0.4]), ankle + np.array([0.6 * side, 0.5])], 0.9, f"{name}-shoe", shoe
        )
    hem = (rng.uniform(1.8, 3.4), rng.uniform(1.7, 2.4)) if outfit in ("skirt", "dress") else (0.7, 1.25)
    painter.draw_panel(-0.7, hem[0], (1.2, hem[1]), outfit, lower)
    top = outfit if is_one_piece else "upper-clothes"
    painter.draw_panel(-4.3, -0.6, (1.5, 1.2), top, upper)
    if has_coat:
        painter.draw_panel(-4.3, 0.6, (1.7, 1.6), "coat", coat)
        if not is_back_view:
            painter.draw_panel(-4.3, -0.6, (0.6, 0.4), top, upper)

    for name, side in sides.items():
        raised = rng.uniform(0.15, 1.3)
        angles = (raised, raised + rng.uniform(-1.8, 1.2))
        shoulder, elbow, wrist = _compute_limb_joints(np.array([1.5 * side, -3.9]), side, 1.9, angles)
        painter.draw_stroke([shoulder, elbow, wrist], 0.8, f"{name}-arm", skin)
        if has_coat:
            painter.draw_stroke([shoulder, elbow, (elbow + wrist) / 2], 1.0, "coat", coat)
        else:
            painter.draw_stroke([shoulder, (shoulder + elbow) / 2], 0.95, top, upper)
        if has_gloves:
            painter.draw_stroke([wrist, wrist], 1.1, "glove", glove)
    _paint_head(painter, skin, is_back_view)

    image = cv2.GaussianBlur(painter.image, (3, 3), 0.6) + rng.normal(0, 4, painter.image.shape)
    return Figure(image.clip(0, 255).astype(np.uint8), painter.mask, is_back_view)
