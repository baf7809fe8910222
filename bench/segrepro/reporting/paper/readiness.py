"""Whether a run has learnt enough to speak to a paper's claim, and how to train it further."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from segrepro.metrics.counts import entries_of
from segrepro.metrics.scores import PREDICTED
from segrepro.reporting.fairness import Obstacle, has_constant_rate, is_trained, last_stage, recipe_of
from segrepro.store.run_result import RunResult

COMMON_CLASS_IMAGES = 20


def common_classes(run: RunResult) -> np.ndarray:
    """(C,) booleans: the classes in 20 training images or more, or without that record in 20 test images."""
    counts = run.evaluations[0].counts["plain"]
    entries = entries_of(counts)
    tested = np.bincount(entries[entries[:, -1] > 0, 1], minlength=counts.shape[-1])
    trained = last_stage(run).training.class_images if is_trained(run) else ()
    # A model may be scored on another dataset than it was trained on.
    images = np.array(trained) if len(trained) == len(tested) else tested
    return np.asarray((images >= COMMON_CLASS_IMAGES) & (tested > 0))


def unlearnt_classes(run: RunResult, scorer: str) -> Iterator[Obstacle]:
    if scorer not in run.evaluations[0].counts:
        return
    counts = (seed.counts[scorer] for seed in run.evaluations)
    never = np.any([each.sum(axis=0)[PREDICTED] == 0 for each in counts], axis=0)
    common = common_classes(run)
    if missed := int((never & common).sum()):
        name = run.run if scorer == "plain" else f"{run.run} ({scorer})"
        reason = f"{name} never predicts {missed} of the {int(common.sum())} common classes"
        yield Obstacle(reason, twice_as_long(run))


def miscounted_weights(run: RunResult) -> Iterator[Obstacle]:
    """Weights from whole images favour the very objects that a region's crop already enlarges."""
    recipe = recipe_of(last_stage(run)) if is_trained(run) else {}
    if recipe.get("regions") and recipe.get("class_weight_power") and not recipe.get("class_weights_on"):
        reason = f"{run.run} trains on crops, with class weights that were counted on whole images"
        yield Obstacle(reason, {"class_weights_on": "samples"})


def decaying_rate(run: RunResult) -> Iterator[Obstacle]:
    if not has_constant_rate(last_stage(run)):
        yield Obstacle(f"{run.run}'s learning rate is not constant", {"schedule": "constant", "drops": []})


def twice_as_long(run: RunResult) -> dict[str, Any]:
    """The settings that double its schedule."""
    return {"schedule_factor": 2 * run.binding.settings.get("schedule_factor", 1)}
