"""The rule of docs/verdicts.md, for the one claim that `compare` tests: that A has the higher mIU."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segrepro.formatting import counted
from segrepro.metrics.effects import TAIL, Effect
from segrepro.metrics.scores import METRICS, class_iou, measure
from segrepro.reporting.fairness import (
    ADVISED_SEEDS,
    MIN_SEEDS,
    Obstacle,
    is_trained,
    last_stage,
    same_weights,
    set_options,
    unfairness,
)
from segrepro.scoring.result import Result, scored_counts


def paired_effects(a: Result, b: Result, over_images: np.ndarray) -> list[Effect]:
    """Add the spread of paired seeds to `all_differences`: an effect for each metric, then each class."""
    seeds = [_scores(side)[: min(len(a.evaluations), len(b.evaluations))] for side in (a, b)]
    return [
        Effect(value, value - low, high - value, tuple(own[np.isfinite(own)].tolist()), a.images)
        for (value, low, high), own in zip(over_images.tolist(), (seeds[0] - seeds[1]).T, strict=True)
    ]


def verdict(a: Result, b: Result, miou: Effect) -> dict[str, Any]:
    runs = [side.run for side in (a, b) if side.run]
    fixed = len(runs) == 2 and same_weights(*runs)
    seeds = min(len(a.evaluations), len(b.evaluations))
    obstacles = [Obstacle("one image gives no interval")] if a.images < 2 else []
    if len(runs) == 2:
        obstacles += [] if fixed else unfairness(runs)
    elif seeds < MIN_SEEDS:
        obstacles.append(Obstacle(f"{counted(seeds, 'seed')} a side, where {MIN_SEEDS} are needed"))
    decided = not obstacles and min(miou.p_above(), miou.p_below()) <= TAIL
    reasons = [each.reason for each in obstacles] or ["the difference is within the noise"]
    remedies = {key: value for each in obstacles for key, value in each.settings.items()}
    return {
        "verdict": ("supported" if miou.value > 0 else "contradicted") if decided else "inconclusive",
        "seeds": seeds,
        "fixed_weights": fixed,
        "budgets_checked": len(runs) == 2 and all(map(is_trained, runs)),
        "reasons": [] if decided else reasons,
        "commands": [] if decided or fixed else _commands((a, b), remedies, 0 if obstacles else seeds),
    }


def describe_verdict(comparison: Mapping[str, Any]) -> str:
    _, low, high = comparison["difference"]["miou"].values()
    seeds, higher = comparison["seeds"], "A" if (low or 0) > 0 else "B"
    covered = f"images and {seeds} paired seeds" if seeds > 1 else "images, not of training seeds"
    scope = f"The interval covers the choice of {covered}."
    if comparison["verdict"] != "inconclusive":
        unchecked = "" if comparison["budgets_checked"] else " Their training budgets are not known here."
        basis = "Both use the same weights, so one seed is enough." if seeds == 1 else scope + unchecked
        return f"{higher} has the higher mIU. {basis}"
    if comparison["a"]["images"] < 2:
        return "Inconclusive: one image gives no interval."
    seen = f"In these predictions {higher} has the higher mIU, which may not be due to its method."
    if low is None or low <= 0 <= high:
        seen = "The interval of the mIU difference includes 0."
    return f"Inconclusive: {'; '.join(comparison['reasons'])}. {seen} {scope}"


def _scores(side: Result) -> np.ndarray:
    """(seeds, 4 + C)."""
    totals = np.stack([scored_counts(seed).sum(axis=0) for seed in side.evaluations])
    average = side.protocol.rule
    return np.column_stack(
        [*(measure(totals, metric, average) for metric in METRICS), class_iou(totals, average)]
    )


def _commands(sides: Sequence[Result], remedies: Mapping[str, Any], seeds_tried: int) -> list[str]:
    """Those that trained the sides, with more seeds. A run from `train` keeps no record of its options."""
    more = ["--seeds", str(max(ADVISED_SEEDS, 2 * seeds_tried)), *set_options(remedies)]
    commands = []
    for run in (side.run for side in sides if side.run and is_trained(side.run)):
        model, _, data = last_stage(run).record.label.partition(" on ")
        training = ["segrepro", "train", model, "--dataset", data.rpartition("/")[0], "--name", run.name]
        words = shlex.split(run.binding.command) or training
        if "--seeds" in words:
            del words[words.index("--seeds") : words.index("--seeds") + 2]
        commands.append(shlex.join([*words, *more]))
    return list(dict.fromkeys(commands))
