"""How much of a GPU's memory a job will need, from the footprints of the shipped networks.

footprints.csv is measured on the simulated GPU by tests/support/footprints.py. It holds, in MiB, a network's
weights and those that it trains, and then what each megapixel of its input takes: in a training step, in one
on cached features, in inference, and for each class. All is in 16-bit mixed precision.
"""

import csv
import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from segrepro.catalog.definitions import Recipe
from segrepro.catalog.models import ModelSpec
from segrepro.planning.jobs import Job
from segrepro.planning.pixels import input_megapixels, largest_sample_megapixels, number

FOOTPRINTS = Path(__file__).with_name("footprints.csv")
NAMING = (
    *("trunk", "encoder", "architecture", "config"),
    *("dilated", "width", "heads", "fully_connected", "frozen_stages"),
)
"""Parameters that choose a network. A footprint says nothing of another."""
SHAPING = ("large_fov", "stride", "fc_channels", "head_channels", "head_norm", "decoder_width")
"""Parameters that vary one a little. The footprint that differs in the fewest stands in."""

_BATCH_MEGAPIXELS = 2**22 / 1e6  # the most that evaluation takes at once
_BATCH_IMAGES = 32
_FRAGMENTATION = 1.1
_CONTEXT_MIB = 500  # assumed, for CUDA and its libraries


@dataclass(frozen=True)
class Footprint:
    weights: float
    trained: float
    training: float
    cached_training: float
    inference: float
    per_class: float


@dataclass(frozen=True)
class Need:
    gib: float
    least_gib: float
    """If the job halves its batches down to one image, as evaluation does."""


def sizing(model: ModelSpec) -> dict[str, Any]:
    """The parameters that decide a model's footprint. A timm name loses the tag of its weights."""
    chosen = {name: model.parameters[name] for name in (*NAMING, *SHAPING) if name in model.parameters}
    return {name: each.partition(".")[0] if isinstance(each, str) else each for name, each in chosen.items()}


def gpu_need(job: Job, megapixels: float, precision: str) -> Need | None:
    """For images of that size. None if the network has not been measured. Resident data is left out."""
    networks = [(part, _footprint(part)) for part in job.model.parts.values() or [job.model]]
    known = [(model, footprint) for model, footprint in networks if footprint]
    if job.data is None or len(known) < len(networks):
        return None
    # Mixed precision keeps a 16-bit copy of the weights, and float32 doubles the activations.
    copies, width = (1.0, 2) if precision == "float32" else (1.5, 1)
    fixed = copies * sum(footprint.weights for _, footprint in known)
    if job.recipe:
        least = most = fixed + sum(
            _step_mib(*each, job.recipe, job.classes, megapixels, width) for each in known
        )
    elif job.kind == "train":  # It only joins trained parts, on the CPU.
        return None
    else:
        one, images = _inference_mib(job, known, megapixels)
        least, most = fixed + width * one, fixed + width * one * images
    return Need(*((_FRAGMENTATION * mib + _CONTEXT_MIB) / 1024 for mib in (most, least)))


def _step_mib(
    model: ModelSpec, footprint: Footprint, recipe: Recipe, classes: int, megapixels: float, width: int
) -> float:
    pixels = recipe.batch_size * input_megapixels(model, largest_sample_megapixels(recipe, megapixels))
    activations = footprint.cached_training if recipe.cache_features else footprint.training
    gradients_and_state = footprint.trained * (3 if recipe.optimizer == "adamw" else 2)
    kept = footprint.weights * (bool(recipe.weight_average) + (recipe.select == "best"))
    return gradients_and_state + kept + pixels * (width * activations + classes * footprint.per_class)


def _inference_mib(
    job: Job, networks: list[tuple[ModelSpec, Footprint]], megapixels: float
) -> tuple[float, int]:
    """For one image, and the images in a batch."""
    options = job.options
    seen = (math.prod(options.warp) / 1e6 if options.warp else megapixels) * max(options.test_scales) ** 2
    crops = 1 + number(job.model, "top")  # a model of regions labels each proposal as well
    one = max(
        input_megapixels(model, min(seen, (options.window or math.inf) ** 2 / 1e6))
        * (footprint.inference + job.classes * footprint.per_class / 2)
        * (crops if role == "segmenter" else 1)
        for role, (model, footprint) in zip(job.model.parts or [""], networks, strict=True)
    )
    singly = job.kind == "propose" or crops > 1
    return one, 1 if singly else max(1, min(_BATCH_IMAGES, int(_BATCH_MEGAPIXELS / seen)))


def _footprint(model: ModelSpec) -> Footprint | None:
    own, parameters = sizing(model), model.parameters
    # Full-size scores, and a DeconvNet's fc6 for another input, are far from what was measured.
    other_fc6 = model.adapter.endswith(":DeconvNet") and parameters.get("input_size") not in (32, 224)
    if parameters.get("filter_after_upsampling") or other_fc6:
        return None

    def differences(row: tuple[dict[str, Any], Footprint], names: tuple[str, ...]) -> int:
        return sum(row[0].get(name) != own.get(name) for name in names)

    same_network = [row for row in _footprints().get(model.adapter, []) if not differences(row, NAMING)]
    return min(same_network, key=lambda row: differences(row, SHAPING))[1] if same_network else None


@cache
def _footprints() -> dict[str, list[tuple[dict[str, Any], Footprint]]]:
    """By adapter."""
    found: dict[str, list[tuple[dict[str, Any], Footprint]]] = {}
    for adapter, parameters, *mib in list(csv.reader(FOOTPRINTS.read_text("utf-8").splitlines()))[1:]:
        found.setdefault(adapter, []).append((json.loads(parameters), Footprint(*map(float, mib))))
    return found
