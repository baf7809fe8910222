"""Reads what a run's training cost: to a fixed held-out target, or to one that the runs themselves set."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from segrepro.catalog.papers import TARGET_MEASURES, Measure
from segrepro.progress import duration
from segrepro.reporting.convergence import CHECKS, Cost, best_score, convergence
from segrepro.reporting.paper.reading import Reading
from segrepro.store.results import Training
from segrepro.store.run_result import Absent, RunResult

_SHARE_OF_BEST = 0.99
_HOUR = 3600


def read_cost(run: RunResult, what: Measure, peers: Sequence[RunResult]) -> Reading | Absent:
    seeds = [[stage.training for stage in stages] for stages in run.stages if stages]
    if not seeds or any(best_score(stage) is None for stages in seeds for stage in stages):
        return Absent("missing", "it has no held-out scores to time: train it with a holdout above 0")
    if what.kind in TARGET_MEASURES:
        return _to_target(run, seeds, what)
    return _to_nearly_the_best(run, seeds, peers if what.kind == "shared_convergence" else ())


def _to_target(run: RunResult, seeds: list[list[Training]], what: Measure) -> Reading | Absent:
    def amount(cost: Cost) -> float:
        return {"steps": cost.steps, "gflop": cost.gflop or 0.0, "hours": cost.seconds / _HOUR}[what.kind]

    reached = [convergence(stages, what.argument) for stages in seeds]
    if what.kind == "gflop" and any(seed.after.gflop is None for seed in reached):
        return Absent("missing", "its training did not count FLOPs: train it again with --fresh")
    reading = _unmeasured(run, f"training to a held-out score of {what.argument:g}, held for {CHECKS} checks")
    if what.kind != "hours":
        reading = replace(reading, scope=reading.protocol, spec=".0f")
    # A seed that never got there enters a claim with its cost so far, which is a lower bound.
    amounts, after = (
        tuple(amount(seed.cost or seed.after) for seed in reached),
        fmean(amount(seed.after) for seed in reached),
    )
    if missed := sum(seed.cost is None for seed in reached):
        note = f"not reached in {missed} of {len(seeds)} seeds"
        return replace(
            reading, unmet="not reached", lower_bounds=amounts, bounds=(after, math.inf), note=note
        )
    return replace(reading, value=fmean(amounts), seeds=amounts, bounds=(after, fmean(amounts)))


def _to_nearly_the_best(
    run: RunResult, seeds: list[list[Training]], peers: Sequence[RunResult]
) -> Reading | Absent:
    """Hours until each stage first comes within 1% of its own best. With `peers`, the last aims at theirs."""
    bests = [best_score(stages[-1].training) for each in [run, *peers] for stages in each.stages if stages]
    if None in bests or any(peer.absent for peer in peers):
        return Absent("missing", "the shared score depends on a run that has no result")
    shared = _SHARE_OF_BEST * min(best or 0 for best in bests) if peers else None
    times = [
        [_seconds(stage, shared if stage is stages[-1] else None) for stage in stages] for stages in seeds
    ]
    rule = "99% of the weakest run's best" if peers else "99% of the best held-out score"
    reading = _unmeasured(run, f"training time to {rule}")
    if states := [time for stages in times for time in stages if isinstance(time, str)]:
        total = fmean(sum(stage.train_seconds for stage in stages) for stages in seeds)
        state = "not reached" if "not reached" in states else states[0]
        note = f"{state} when its schedule ended, after {duration(total)} on {reading.device}"
        return replace(reading, unmet=state, note=note)
    hours = tuple(sum(map(float, stages)) / _HOUR for stages in times)
    goal = "99% of its best held-out score" if shared is None else f"a held-out score of {shared:.2f}"
    summed = f", summed over {len(seeds[0])} stages" if len(seeds[0]) > 1 else ""
    note = f"reached {goal} after {duration(fmean(hours) * _HOUR)} on {reading.device}{summed}"
    note += "; a target that the runs set decides no claim"
    return replace(reading, value=fmean(hours), seeds=hours, note=note)


def _seconds(training: Training, target: float | None) -> float | str:
    goal = _SHARE_OF_BEST * (best_score(training) or 0) if target is None else target
    cost = convergence([training], goal, checks=1).cost
    if cost is None:
        return "not reached"
    return "still improving" if target is None and cost.steps == training.curve[-1].step else cost.seconds


def _unmeasured(run: RunResult, rule: str) -> Reading:
    device = " + ".join(sorted({stage.record.device for stages in run.stages for stage in stages}))
    protocol = f"{run.evaluations[0].protocol.dataset}; {rule}"
    return Reading(
        None,
        protocol,
        f"{protocol}; {device}",
        device,
        run.binding.stand_in,
        spec=".3g",
        lower_is_better=True,
    )
