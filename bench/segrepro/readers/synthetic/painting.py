"""Chance and a canvas for generated pictures.

Everything here is integer arithmetic on bytes from SHAKE-128, so a seed gives the same picture on every
machine and under every NumPy version, which NumPy's own generators do not promise.
"""

import hashlib
import math
from typing import Literal, NamedTuple

import numpy as np

Colour = tuple[int, int, int]
Outline = Literal["rectangle", "ellipse", "diamond", "triangle", "hull"]


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Dice:
    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._throws = 0

    def between(self, low: int, high: int) -> int:
        """A whole number, both ends included."""
        return low + int.from_bytes(self._bytes(4), "little") % (high - low + 1)

    def chance(self, percent: int) -> bool:
        return self.between(1, 100) <= percent

    def noise(self, shape: tuple[int, ...], amplitude: int) -> np.ndarray:
        """int16 values from −amplitude to amplitude."""
        values = np.frombuffer(self._bytes(math.prod(shape)), np.uint8).astype(np.int16)
        return (values % (2 * amplitude + 1) - amplitude).reshape(shape)

    def _bytes(self, count: int) -> bytes:
        self._throws += 1
        return hashlib.shake_128(f"{self._seed}/{self._throws}".encode()).digest(count)


class Canvas:
    def __init__(self, height: int, width: int, dice: Dice) -> None:
        self.dice = dice
        self.rows, self.columns = np.indices((height, width), np.int64)
        self.labels = np.zeros((height, width), np.int16)
        self._colours = np.zeros((height, width, 3), np.int16)

    def shape(self, outline: Outline, box: Box) -> np.ndarray:
        """The pixels whose centres lie inside an outline that fills `box`."""
        # Both axes run from −unit to unit across the box, which keeps the geometry in whole numbers.
        unit = box.height * box.width
        down = (2 * (self.rows - box.top) + 1 - box.height) * box.width
        across = np.abs(2 * (self.columns - box.left) + 1 - box.width) * box.height
        inside = (np.abs(down) <= unit) & (across <= unit)
        match outline:
            case "ellipse":
                inside &= down**2 + across**2 <= unit**2
            case "diamond":
                inside &= np.abs(down) + across <= unit
            case "triangle":
                inside &= 2 * across <= unit + down
            case "hull":
                inside &= 5 * across <= 4 * unit - down
        return inside

    def patches(self, height: int, width: int, amplitude: int) -> np.ndarray:
        """A texture of patches of one size, each with its own brightness."""
        rows, columns = self.labels.shape
        brightness = self.dice.noise((rows // height + 1, columns // width + 1), amplitude)
        return brightness[self.rows // height, self.columns // width]

    def paint(self, where: np.ndarray, label: int, colour: Colour, texture: np.ndarray | None = None) -> None:
        shade = 0 if texture is None else texture[where][:, None]
        self._colours[where] = np.array(colour) + self.dice.noise((3,), 14) + shade
        self.labels[where] = label

    def photograph(self) -> np.ndarray:
        """(H, W, 3) uint8, with an exposure of its own and sensor noise."""
        exposed = self._colours + self.dice.between(-14, 14) + self.dice.noise(self._colours.shape, 9)
        return exposed.clip(0, 255).astype(np.uint8)
