"""Generated outdoor scenes with depth, in which grounds look alike and only what stands on them tells which.

A square scene is so small that a network sees all of it. A panorama is wider than the narrow networks' view,
so there the image's classes help in the way that the holistic paper claims for real scenes.
"""

from dataclasses import dataclass

import numpy as np

from segrepro.protocols import VOID
from segrepro.readers.benchmarks.hha import Camera
from segrepro.readers.synthetic.painting import Box, Canvas, Dice

CLASSES = ("sky", "grass", "tree", "building", "road", "sea", "car", "boat")
SKY, GRASS, TREE, BUILDING, ROAD, SEA, CAR, BOAT = range(len(CLASSES))

HEIGHT, PANORAMA_WIDTH = 64, 256
_CLUE_COLUMNS = 60
"""A panorama's clue lies within this many columns of one end."""
_NO_CLUE_EVERY = 7
_CAMERA_HEIGHT_MM = 1200
_FOCAL_PIXELS = 64
_SKYLINE_BELOW_HORIZON = 8
"""In rows. The ground ends there, 9.6 m away, so every depth is within a depth camera's range."""


@dataclass(frozen=True)
class Scene:
    image: np.ndarray
    labels: np.ndarray
    depth_mm: np.ndarray
    camera: Camera


def generate_panorama(seed: str, number: int) -> Scene:
    """Road, sea or grass, all painted alike, with cars, boats or trees at one end.

    Some have no such clue, so that the true classes know more than any network can see. The grounds take
    turns by `number`, and so do those without a clue, so that even a small split is balanced.
    """
    dice = Dice(seed)
    stage = _Stage(dice, PANORAMA_WIDTH)
    ground = (ROAD, SEA, GRASS)[number % 3]
    stage.paint_grey_ground(ground)
    for _ in range(dice.between(0, 3)):
        stage.paint_building()
    if (number + 1) % _NO_CLUE_EVERY:
        first = 0 if dice.chance(50) else PANORAMA_WIDTH - _CLUE_COLUMNS
        stage.usable_columns = range(first, first + _CLUE_COLUMNS)
        paint = {ROAD: stage.paint_car, SEA: stage.paint_boat, GRASS: stage.paint_tree}[ground]
        # One far and one near. A few hundred steps cannot learn from a clue of a few pixels.
        for base in (stage.skyline + dice.between(6, 12), HEIGHT - dice.between(1, 6)):
            paint(dice.between(26, 38) if ground == GRASS else dice.between(40, 56), base)
    return stage.finish()


def generate_scene(seed: str) -> Scene:
    """A square, in which road and sea are painted alike, and carry cars and boats."""
    dice = Dice(seed)
    stage = _Stage(dice, HEIGHT)
    ground = (ROAD, ROAD, SEA, SEA, GRASS)[dice.between(0, 4)]
    if ground == GRASS:
        stage.paint(stage.rows >= stage.skyline, GRASS, (130, 180, 70), stage.patches(3, 1, 20))
    else:
        stage.paint_grey_ground(ground)
    if dice.chance(45):
        for _ in range(dice.between(1, 2)):
            stage.paint_building()
    if dice.chance(85 if ground == GRASS else 30):
        for _ in range(dice.between(1, 2)):
            base = stage.skyline + dice.between(5, 9)
            stage.paint_tree(dice.between(8, 24), base)
    if ground != GRASS:
        # The last is in front, and large enough that the clue is never a matter of a few pixels.
        widths = [dice.between(5, 13) for _ in range(dice.between(0, 2))] + [dice.between(16, 38)]
        bases = sorted(dice.between(stage.skyline + 10, HEIGHT - 1) for _ in widths)
        for width, base in zip(widths, bases, strict=True):
            (stage.paint_car if ground == ROAD else stage.paint_boat)(width, base)
    return stage.finish()


class _Stage(Canvas):
    """A level camera above flat ground, on which everything else stands upright."""

    def __init__(self, dice: Dice, width: int) -> None:
        super().__init__(HEIGHT, width, dice)
        self.width = width
        self.usable_columns = range(width)
        """Where the next things may stand."""
        self.skyline = dice.between(20, 36)
        self.horizon = self.skyline - _SKYLINE_BELOW_HORIZON
        below_horizon = np.maximum(self.rows - self.horizon, _SKYLINE_BELOW_HORIZON)
        self._ground_mm = _FOCAL_PIXELS * _CAMERA_HEIGHT_MM // below_horizon
        self.depth_mm = self._ground_mm.astype(np.uint16)
        self.paint(self.rows < self.skyline, SKY, (140, 180, 230), self.rows + self.patches(6, 16, 6))

    def finish(self) -> Scene:
        """The picture. Half of them have a spot that is left unlabelled."""
        if self.dice.chance(50):
            top, left = self.dice.between(0, HEIGHT - 8), self.dice.between(0, self.width - 8)
            self.labels[self.shape("ellipse", Box(top, left, 7, self.dice.between(5, 12)))] = VOID
        camera = Camera(_FOCAL_PIXELS, _FOCAL_PIXELS, (self.width - 1) / 2, self.horizon)
        return Scene(self.photograph(), self.labels, self.depth_mm, camera)

    def paint_grey_ground(self, label: int) -> None:
        self.paint(self.rows >= self.skyline, label, (80, 95, 120), self.patches(1, 6, 16))

    def paint_building(self) -> None:
        base = self.skyline + self.dice.between(1, 5)
        walls = self.shape("rectangle", self._box(self.dice.between(12, 28), self.dice.between(12, 30), base))
        windows = (self.rows % 5 < 2) & (self.columns % 5 < 2)
        self.paint(walls, BUILDING, (185, 150, 125), windows * -60)
        self._stand(walls, base)

    def paint_tree(self, width: int, base: int) -> None:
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
        left = self.dice.between(self.usable_columns.start, self.usable_columns.stop - width)
        return Box(base + 1 - height, left, height, width)

    def _stand(self, where: np.ndarray, base: int) -> None:
        self.depth_mm[where] = self._ground_mm[base, 0]
