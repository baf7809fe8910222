"""Generated outdoor scenes with depth.

Road and sea are painted by one routine. Only a car or a boat, somewhere in the picture, tells which it is,
so knowing the image's classes helps in the way that the holistic paper claims for real scenes.
"""

from dataclasses import dataclass

import numpy as np

from segrepro.protocols import VOID
from segrepro.readers.benchmarks.hha import Camera
from segrepro.readers.synthetic.painting import Box, Canvas, Dice

CLASSES = ("sky", "grass", "tree", "building", "road", "sea", "car", "boat")
SKY, GRASS, TREE, BUILDING, ROAD, SEA, CAR, BOAT = range(len(CLASSES))

SIDE = 64
_FOCAL_PIXELS = 64
_CAMERA_HEIGHT_MM = 1200
_SKYLINE_BELOW_HORIZON = 8
"""In rows. The ground ends there, 9.6 m away, so every depth is within a depth camera's range."""


@dataclass(frozen=True)
class Scene:
    image: np.ndarray
    labels: np.ndarray
    depth_mm: np.ndarray
    camera: Camera


def generate_scene(seed: str) -> Scene:
    dice = Dice(seed)
    stage = _Stage(dice)
    ground = (ROAD, ROAD, SEA, SEA, GRASS)[dice.between(0, 4)]
    stage.paint_ground(ground)
    if dice.chance(45):
        for _ in range(dice.between(1, 2)):
            stage.paint_building()
    if dice.chance(85 if ground == GRASS else 30):
        for _ in range(dice.between(1, 2)):
            stage.paint_tree()
    if ground != GRASS:
        # The last is in front, and large enough that the clue is never a matter of a few pixels.
        widths = [dice.between(5, 13) for _ in range(dice.between(0, 2))] + [dice.between(16, 38)]
        bases = sorted(dice.between(stage.skyline + 10, SIDE - 1) for _ in widths)
        for width, base in zip(widths, bases, strict=True):
            (stage.paint_car if ground == ROAD else stage.paint_boat)(width, base)
    if dice.chance(50):
        unlabelled = Box(dice.between(0, SIDE - 8), dice.between(0, SIDE - 8), 7, dice.between(5, 12))
        stage.labels[stage.shape("ellipse", unlabelled)] = VOID
    camera = Camera(_FOCAL_PIXELS, _FOCAL_PIXELS, (SIDE - 1) / 2, stage.horizon)
    return Scene(stage.photograph(), stage.labels, stage.depth_mm, camera)


class _Stage(Canvas):
    """A level camera above flat ground, on which everything else stands upright."""

    def __init__(self, dice: Dice) -> None:
        super().__init__(SIDE, SIDE, dice)
        self.skyline = dice.between(20, 36)
        self.horizon = self.skyline - _SKYLINE_BELOW_HORIZON
        below_horizon = np.maximum(self.rows - self.horizon, _SKYLINE_BELOW_HORIZON)
        self._ground_mm = _FOCAL_PIXELS * _CAMERA_HEIGHT_MM // below_horizon
        self.depth_mm = self._ground_mm.astype(np.uint16)
        self.paint(self.rows < self.skyline, SKY, (140, 180, 230), self.rows + self.patches(6, 16, 6))

    def paint_ground(self, label: int) -> None:
        ground = self.rows >= self.skyline
        if label == GRASS:
            self.paint(ground, GRASS, (130, 180, 70), self.patches(3, 1, 20))
        else:
            self.paint(ground, label, (80, 95, 120), self.patches(1, 6, 16))

    def paint_building(self) -> None:
        base = self.skyline + self.dice.between(1, 5)
        walls = self.shape("rectangle", self._box(self.dice.between(12, 28), self.dice.between(12, 30), base))
        windows = (self.rows % 5 < 2) & (self.columns % 5 < 2)
        self.paint(walls, BUILDING, (185, 150, 125), windows * -60)
        self._stand(walls, base)

    def paint_tree(self) -> None:
        base = self.skyline + self.dice.between(5, 9)
        width = self.dice.between(8, 24)
        crown = self.shape("ellipse", self._box(width + self.dice.between(2, 10), width, base))
        self.paint(crown, TREE, (35, 100, 45), self.patches(2, 2, 24))
        self._stand(crown, base)

    def paint_car(self, width: int, base: int) -> None:
        body = self._box(width // 3 + 1, width, base)
        cabin = Box(body.top - width // 4, body.left + width // 5, width // 2, width - 2 * (width // 5))
        car = self.shape("rectangle", body) | self.shape("ellipse", cabin)
        self.paint(car, CAR, (210, 45, 45), (self.rows < body.top) * 25)
        self._stand(car, base)

    def paint_boat(self, width: int, base: int) -> None:
        hull = self._box(width // 4 + 1, width, base)
        sail = Box(hull.top - width // 2, hull.left + width // 6, width // 2, width - 2 * (width // 6))
        boat = self.shape("hull", hull) | self.shape("triangle", sail)
        self.paint(boat, BOAT, (235, 205, 60), (self.rows < hull.top) * 25)
        self._stand(boat, base)

    def _box(self, height: int, width: int, base: int) -> Box:
        """A box whose last row is `base`, anywhere along it."""
        return Box(base + 1 - height, self.dice.between(0, SIDE - width), height, width)

    def _stand(self, where: np.ndarray, base: int) -> None:
        self.depth_mm[where] = self._ground_mm[base, 0]
