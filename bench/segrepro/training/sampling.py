"""Which pixels each step trains on. All of it follows from (seed, step), so resuming replays nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from segrepro.catalog.definitions import Recipe
from segrepro.metrics.recall import box_iou
from segrepro.protocols import VOID
from segrepro.training.decoded import Decoded

_ORDER, _AUGMENTATION, _TRANSFORMS = 0, 1, 2
_COUNTED_SAMPLES = (500, 3000)


@dataclass(frozen=True)
class Draw:
    """One training sample: a window of an image, and what becomes of it."""

    image: int
    top: int
    left: int
    height: int
    width: int
    size: tuple[int, int]
    """The window is resized to this."""
    flip: bool
    instance: int = 0
    """If not 0, every other object is relabelled as background."""
    seed: int = 0
    """Of the recipe's `augmentations`."""


def hold_out(images: int, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """The images to train on, and those held out: the same for every model and seed."""
    # RandomState's stream is frozen, so a newer NumPy cannot move images across the line.
    order = np.random.RandomState(0).permutation(images)
    held = recipe.held_out(images)
    return np.sort(order[held:]), np.sort(order[:held])


class Sampler:
    def __init__(
        self,
        decoded: Decoded,
        images: np.ndarray,
        recipe: Recipe,
        seed: int,
        proposals: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._decoded = decoded
        self._images = images
        self.recipe = recipe
        self._view = recipe.view
        self._seed = seed
        self._proposals = proposals
        self._held = decoded.class_pixels[np.isin(decoded.class_pixels[:, 0], images)]
        self._weights = self._image_weights()
        self._order = lru_cache(maxsize=2)(self._epoch_order)
        self.crop = recipe.crop
        if recipe.crop and not (recipe.resize or recipe.shorter_side):
            # A crop larger than every image would only add padding.
            tallest, widest = decoded.sizes.max(axis=0).tolist()
            self.crop = (min(recipe.crop[0], tallest), min(recipe.crop[1], widest))

    def class_images(self) -> np.ndarray:
        """How many of the images hold each class."""
        return np.bincount(self._held[:, 1], minlength=self._decoded.classes)

    def class_weights(self, labels_of: Callable[[Draw], np.ndarray] | None = None) -> np.ndarray | None:
        """Each class's pixel share to the recipe's negative power, scaled so the mean pixel weighs 1.

        `labels_of` gives a sample's labels as the loss sees them, for `class_weights_on = "samples"`.
        """
        if not self.recipe.class_weight_power or not len(self._held):
            return None
        pixels = np.bincount(self._held[:, 1], self._held[:, 2], self._decoded.classes)
        if self.recipe.class_weights_on == "samples" and labels_of:
            steps = math.ceil(np.clip(len(self._images), *_COUNTED_SAMPLES) / self.recipe.batch_size)
            drawn = (labels_of(draw) for step in range(steps) for draw in self.draws(step))
            pixels = sum(
                (np.bincount(each[each != VOID], minlength=len(pixels)) for each in drawn), 0 * pixels
            )
        shares = pixels / max(1, pixels.sum())
        weights = np.where(shares > 0, shares, 1.0) ** -self.recipe.class_weight_power
        return (weights / (weights @ shares or 1)).astype(np.float32)

    def draws(self, step: int) -> list[Draw]:
        recipe = self.recipe
        random = np.random.default_rng([self._seed, _AUGMENTATION, step])
        # Uncropped samples share a scale, so that images of one size make a batch with no padding.
        scales = random.choice(recipe.scales, recipe.batch_size if self.crop else 1)
        draws = []
        for place in range(recipe.batch_size):
            epoch, position = divmod(step * recipe.batch_size + place, len(self._images))
            draws.append(self._draw(int(self._order(epoch)[position]), scales[place % len(scales)], random))
        if recipe.augmentations:
            seeds = np.random.SeedSequence([self._seed, _TRANSFORMS, step]).generate_state(len(draws))
            return [replace(draw, seed=int(seed)) for draw, seed in zip(draws, seeds, strict=True)]
        return draws

    def batch_shape(self, draws: Sequence[Draw]) -> tuple[int, int]:
        """The height and width that a batch is padded to."""
        height, width = self.crop or map(max, zip(*(draw.size for draw in draws), strict=True))
        return height, width

    def _image_weights(self) -> np.ndarray:
        """max(1, √(t / f)), where f is the share of images that hold the image's rarest class."""
        weights = np.ones(len(self._decoded.sizes))
        image, label = self._held[:, 0], self._held[:, 1]
        shares = np.bincount(label)[label] / len(self._images)
        np.maximum.at(weights, image, np.sqrt(self.recipe.rare_class_share / shares))
        return weights[self._images]

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """Systematic resampling: each image comes as often as its weight says, give or take one."""
        random = np.random.default_rng([self._seed, _ORDER, epoch])
        count = len(self._images)
        edges = np.cumsum(self._weights) * (count / self._weights.sum())
        chosen = np.searchsorted(edges, np.arange(count) + random.random(), side="right")
        return random.permutation(self._images[chosen.clip(max=count - 1)])

    def _draw(self, image: int, scale: float, random: np.random.Generator) -> Draw:
        start, extent, instance = self._region(image, random)
        size = np.maximum(1, np.rint(np.array(self._view.resized(*extent)) * scale)).astype(int)
        if self.crop:
            # Cropping before resizing touches only the pixels that are kept.
            kept = np.minimum(size, self.crop)
            window = np.clip(np.rint(extent * kept / size), 1, extent).astype(int)
            start, extent, size = start + random.integers(extent - window + 1), window, kept
        flip = self.recipe.flip and random.random() < 0.5
        (top, left), (height, width) = start.tolist(), extent.tolist()
        return Draw(image, top, left, height, width, (int(size[0]), int(size[1])), flip, instance)

    def _region(self, image: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int]:
        """The (top, left) and (height, width) of the part to train on, and the object it is about."""
        recipe, size = self.recipe, self._decoded.sizes[image]
        boxes = self._decoded.boxes(image)
        if recipe.regions == "proposals":
            assert self._proposals is not None
            boxes = usable_proposals(self._proposals[image], boxes, recipe)
        if recipe.regions == "image" or not len(boxes) or random.random() < recipe.whole_image_share:
            return np.zeros(2, int), size, 0
        choice = int(random.integers(len(boxes)))
        corners = boxes[choice].reshape(2, 2)[:, ::-1]
        centre, reach = corners.mean(axis=0), (corners[1] - corners[0]) * recipe.region_margin / 2
        start = np.clip(np.floor(centre - reach), 0, size - 1).astype(int)
        end = np.clip(np.ceil(centre + reach), start + 1, size).astype(int)
        return start, end - start, choice + 1 if recipe.regions == "objects" else 0


def usable_proposals(proposals: np.ndarray, objects: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Drop those that overlap every object poorly, or are elongated (OA-Seg, section 2.3)."""
    sides = proposals[:, 2:] - proposals[:, :2]
    compact = sides.max(axis=1) <= recipe.region_max_aspect * sides.min(axis=1)
    overlap = box_iou(proposals, objects).max(axis=1, initial=0.0)
    return proposals[compact & (overlap >= recipe.region_min_iou)]
