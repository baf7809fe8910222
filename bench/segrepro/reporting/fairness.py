"""Whether runs were trained so that their difference can be put down to the method: seeds and budgets."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from segrepro.formatting import counted
from segrepro.store.run_result import RunResult, Stage

MIN_SEEDS = 3
ADVISED_SEEDS = 5

_NOT_TUNING = ("epochs", "steps", "max_steps", "holdout", "validations")


@dataclass(frozen=True)
class Obstacle:
    """What keeps a comparison from being decided."""

    reason: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The `--set` that would remove it."""


def set_options(settings: Mapping[str, Any]) -> list[str]:
    """As words of a command."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]


def same_weights(a: RunResult, b: RunResult) -> bool:
    """Only a switch at test time sets them apart, so one seed is enough to compare them."""
    trainings = [[{stage.record.key for stage in stages} for stages in run.stages] for run in (a, b)]
    # Only the evaluation of a ready model names the model. A trained one's names its weights.
    ready = [[record.identity.get("model") for record in run.records] for run in (a, b)]
    digests = [[record.result.get("weights") for record in run.records] for run in (a, b)]
    seeds = min(len(a.evaluations), len(b.evaluations))
    return a is b or any(
        first[:seeds] == second[:seeds] and any(first) for first, second in (trainings, ready, digests)
    )


def unfairness(runs: Sequence[RunResult], unequal: Collection[str] = ()) -> list[Obstacle]:
    """For two runs that were trained apart, or for one that is set against a fixed number.

    `unequal` names what they are meant to differ in: `data`, `steps`, `recipe`, or a recipe's field.
    """
    trained = [run for run in runs if is_trained(run)]
    return [*_seed_faults(runs), *(_budget_faults(*trained, unequal=unequal) if len(trained) == 2 else ())]


def is_trained(run: RunResult) -> bool:
    """False for a model that came ready, and for a folder of masks."""
    return any(run.stages)


def last_stage(run: RunResult) -> Stage:
    """The first seed's training of the network that gives the run's answer."""
    return run.stages[0][-1]


def recipe_of(stage: Stage) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return stage.record.identity.get("recipe") or {}


def has_constant_rate(stage: Stage) -> bool:
    """After any warm-up. Under a rate that decays, the time to a target measures the schedule."""
    return not recipe_of(stage).keys() & {"schedule", "drops"}


def samples_seen(run: RunResult) -> int:
    """By the last stage, and the trainings that it started from. A proposer's training is not counted."""
    stages, samples = {stage.record.key: stage for stage in run.stages[0]}, 0
    stage: Stage | None = last_stage(run)
    while stage:
        samples += stage.training.steps * stage.training.images_per_step
        stage = stages.get(stage.record.identity.get("upstream", {}).get("start_from"))
    return samples


def _seed_faults(runs: Sequence[RunResult]) -> Iterator[Obstacle]:
    count = min(len(run.evaluations) for run in runs)
    if count < MIN_SEEDS:
        ready = any(not is_trained(run) and len(run.evaluations) == 1 for run in runs)
        cause = " (a ready model has one: a claim about its very weights takes fixed_weights = true)" * ready
        yield Obstacle(f"{counted(count, 'seed')} a side, where {MIN_SEEDS} are needed{cause}")
    firsts = sorted({last_stage(run).record.identity.get("seed", 0) for run in runs if is_trained(run)})
    if len(firsts) > 1:
        reason = f"the seeds are not paired: one side's start at {firsts[0]} and the other's at {firsts[1]}"
        yield Obstacle(reason, {"seed": firsts[0]})


def _budget_faults(*runs: RunResult, unequal: Collection[str]) -> Iterator[Obstacle]:
    stages = [last_stage(run) for run in runs]
    a, b = (stage.record.identity for stage in stages)
    first, second = map(recipe_of, stages)
    if "data" not in unequal and (a.get("data"), first.get("holdout")) != (
        b.get("data"),
        second.get("holdout"),
    ):
        yield Obstacle("unequal budgets: they trained on different images")

    samples = [samples_seen(run) for run in runs]
    batch = max(stage.training.images_per_step for stage in stages)
    if "steps" not in unequal and abs(samples[0] - samples[1]) >= batch:
        settings: dict[str, Any] = {"steps": max(stage.training.steps for stage in stages)}
        if any(stage.training.images_per_step != batch for stage in stages):
            settings["batch_size"] = batch
        yield Obstacle(f"unequal budgets: {samples[0]:,} training samples against {samples[1]:,}", settings)

    # One model under two recipes is a test of the recipes. Two models under two recipes confound the two.
    if "recipe" not in unequal and a.get("model") != b.get("model"):
        names = (first.keys() | second.keys()) - {*_NOT_TUNING, *unequal}
        if differing := sorted(name for name in names if first.get(name) != second.get(name)):
            reason = f"unequal tuning: their recipes differ in {', '.join(differing)}"
            yield Obstacle(reason, {name: first.get(name, second.get(name)) for name in differing})
