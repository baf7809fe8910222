"""Rotation, colour jitter, blur and the user's own transforms, applied to one sample at a time."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from segrepro.catalog.definitions import Recipe
from segrepro.protocols import VOID
from segrepro.training.hooks import Hook

_COLOURS = 3
_LEAST_SIGMA = 0.1
_CONTRACT = (
    "An augmentation takes a (channels, H, W) uint8 image and an (H, W) int64 mask, in which -1 is void, "
    "and returns the two with the same shapes and types. The recipe's crop and resize change the size."
)


class Augmentation:
    """`padding` fills the image's corners after a rotation, where the labels become void."""

    def __init__(self, recipe: Recipe, classes: int, padding: int) -> None:
        self._classes = classes
        fill = {tv_tensors.Image: padding, tv_tensors.Mask: VOID}
        self._rotate = recipe.rotation and v2.RandomRotation(
            recipe.rotation, InterpolationMode.BILINEAR, fill=fill
        )
        strength, hue = recipe.colour_jitter or None, recipe.hue_jitter or None
        self._jitter = (strength or hue) and v2.ColorJitter(strength, strength, strength, hue)
        self._sigmas = recipe.blur and (min(_LEAST_SIGMA, recipe.blur), recipe.blur)
        self._hooks = [Hook(recipe, name, "augment", _CONTRACT) for name in recipe.augment]

    def __call__(self, photo: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """An (H, W, K) uint8 photo and its (H, W) labels, changed in a way that follows from `seed` alone."""
        image = photo.permute(2, 0, 1).contiguous()
        with _seeded(seed):
            if self._jitter:
                colours = _COLOURS if len(image) >= _COLOURS else 1
                image = torch.cat([self._jitter(image[:colours]), image[colours:]])
            if self._sigmas and torch.rand(()) < 0.5:
                # The kernel reaches three deviations, or as far as the image can be mirrored.
                reach = min(math.ceil(3 * self._sigmas[1]), min(labels.shape) - 1)
                image = v2.GaussianBlur(2 * reach + 1, self._sigmas)(image)
            if self._rotate:
                image, labels = self._rotate(tv_tensors.Image(image), tv_tensors.Mask(labels))
            for hook in self._hooks:
                image, labels = self._own(hook, image, labels)
        return image.as_subclass(Tensor).permute(1, 2, 0), labels.as_subclass(Tensor)

    def _own(self, hook: Hook, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A hook gets copies on the CPU, so it may work in place, or through NumPy."""
        given = image.to("cpu", copy=True), labels.to("cpu", torch.int64, copy=True)
        returned = hook(tv_tensors.Image(given[0]), tv_tensors.Mask(given[1]))
        arrays = returned if isinstance(returned, tuple | list) else ()
        if len(arrays) != 2 or not all(isinstance(each, Tensor | np.ndarray) for each in arrays):
            raise hook.fault(f"returned a {type(returned).__name__}, and no pair of tensors")
        changed, mask = (
            each if isinstance(each, Tensor) else torch.from_numpy(each.copy()) for each in arrays
        )
        if (changed.shape, changed.dtype, mask.shape) != (image.shape, torch.uint8, labels.shape):
            raise hook.fault(
                f"turned an image of shape {tuple(image.shape)} into {changed.dtype} of shape "
                f"{tuple(changed.shape)}, with a mask of shape {tuple(mask.shape)}"
            )
        if mask.is_floating_point() or mask.long().min() < VOID or mask.max() >= self._classes:
            held = f"{mask.dtype} from {mask.min().item()} to {mask.max().item()}"
            raise hook.fault(f"returned a mask of {held}, for {self._classes} classes")
        return changed.to(image.device), mask.to(labels.device)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed each global generator that a transform may draw from, and then put it back as it was."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
