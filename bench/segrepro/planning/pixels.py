"""How many pixels a job's images, samples and network inputs hold, for the estimates of time and memory."""

import math
import statistics

from segrepro.catalog.definitions import Recipe
from segrepro.catalog.models import ModelSpec
from segrepro.readers.split import Split
from segrepro.scoring.protocol import evenly_spaced

_SAMPLED_IMAGES = 5
_LEAST_SIDE = 16


def image_megapixels(split: Split) -> list[float]:
    """Of a few images, evenly spaced."""
    return [
        math.prod(split.stored_image(index).shape[:2]) / 1e6
        for index in evenly_spaced(len(split), _SAMPLED_IMAGES)
    ]


def number(model: ModelSpec, name: str, default: float = 0) -> float:
    """A user's model may give one of these names to a parameter of another kind."""
    value = model.parameters.get(name)
    return value if isinstance(value, int | float) and value > 0 else default


def input_megapixels(model: ModelSpec, megapixels: float) -> float:
    """What the network gets of an image, for the usual ways in which a model chooses its own input size."""
    size = model.parameters.get("input_size")
    if isinstance(size, list | tuple) and len(size) == 2 and all(_is_side(side) for side in size):
        megapixels = math.prod(size) / 1e6
    elif side := number(model, "input_size"):
        megapixels = side**2 / 1e6
    elif side := number(model, "shorter_side"):
        megapixels = _four_by_three(side)
    return megapixels * number(model, "zoom", 1) ** 2


def mean_sample_megapixels(recipe: Recipe, megapixels: float) -> float:
    megapixels = _resized(recipe, megapixels)
    if recipe.crop:
        return min(megapixels, math.prod(recipe.crop) / 1e6)
    return megapixels * statistics.mean(scale**2 for scale in recipe.scales)


def largest_sample_megapixels(recipe: Recipe, megapixels: float) -> float:
    scale = 1 if recipe.crop else max(recipe.scales)
    return mean_sample_megapixels(recipe.model_copy(update={"scales": (scale,)}), megapixels)


def _is_side(value: object) -> bool:
    return isinstance(value, int) and value >= _LEAST_SIDE


def _resized(recipe: Recipe, megapixels: float) -> float:
    if recipe.resize:
        return math.prod(recipe.resize) / 1e6
    return _four_by_three(recipe.shorter_side) if recipe.shorter_side else megapixels


def _four_by_three(shorter_side: float) -> float:
    return shorter_side**2 * 4 / 3 / 1e6
