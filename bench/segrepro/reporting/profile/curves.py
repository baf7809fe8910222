"""How fast stored runs converged, over their seeds."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, stdev
from typing import Any

from segrepro.errors import InputError, NotComparableError
from segrepro.formatting import significant
from segrepro.markup import escape_markdown
from segrepro.progress import duration
from segrepro.reporting.convergence import CHECKS, Convergence, best_score, convergence
from segrepro.reporting.fairness import has_constant_rate
from segrepro.reporting.render.document import Picture
from segrepro.reporting.render.folder import ReportFolder
from segrepro.store.results import Point
from segrepro.store.run_result import RunResult, Stage
from segrepro.store.runs import find_run, stored_runs
from segrepro.store.store import Store
from segrepro.table import Table

_HEADER = (
    *("Run", "Data", "Target", "Seeds converged", "Steps", "GFLOP", "Mean time", "SD", "Range"),
    *("Trained for", "Best score", "Device"),
)


@dataclass(frozen=True)
class Seed:
    """One training of a run, in one stage or several. The last stage's curve is the run's."""

    stages: tuple[Stage, ...]

    @property
    def number(self) -> int:
        return self.stages[-1].record.identity.get("seed", 0)

    @property
    def start(self) -> float:
        """The training seconds of the earlier stages."""
        return sum(stage.training.train_seconds for stage in self.stages[:-1])

    @property
    def curve(self) -> tuple[Point, ...]:
        return self.stages[-1].training.curve

    def convergence(self, target: float | None) -> Convergence:
        return convergence([stage.training for stage in self.stages], math.inf if target is None else target)


@dataclass(frozen=True)
class Family:
    """A run under each of its seeds."""

    name: str
    seeds: tuple[Seed, ...]
    shared_score: float | None = None
    """The default target: the highest score that every run shown on its data held, in every seed."""

    @property
    def data(self) -> str:
        """The dataset and split that the job's label names."""
        return self.seeds[0].stages[-1].record.label.rpartition(" on ")[2].partition(", seed")[0]

    @property
    def device(self) -> str:
        return " + ".join(sorted({stage.record.device for seed in self.seeds for stage in seed.stages}))

    def summary(self, target: float | None) -> dict[str, Any]:
        """The run's convergence. It has a mean only if every seed converged, or it would flatter."""
        target = target or self.shared_score
        reached = [seed.convergence(target) for seed in self.seeds]
        costs = [asdict(each.cost) if each.cost else dict.fromkeys(asdict(each.after)) for each in reached]
        summary: dict[str, Any] = {
            "run": self.name,
            "data": self.data,
            "device": self.device,
            "target": target,
        }
        summary["state"] = "converged" if all(each.cost for each in reached) else "not reached"
        for unit in costs[0]:
            amounts: list[Any] = [cost[unit] for cost in costs]
            amounts = [] if None in amounts else amounts
            summary |= {
                unit: fmean(amounts) if amounts else None,
                f"{unit}_sd": stdev(amounts) if len(amounts) > 1 else None,
                f"{unit}_low": min(amounts, default=None),
                f"{unit}_high": max(amounts, default=None),
            }
        summary["seeds"] = [
            {
                "seed": seed.number,
                "state": "converged" if own.cost else "not reached",
                **cost,
                "after_seconds": own.after.seconds,
                "best_score": best_score(seed.stages[-1].training),
                "train_seconds": seed.start + seed.stages[-1].training.train_seconds,
                "stages": len(seed.stages),
            }
            for seed, own, cost in zip(self.seeds, reached, costs, strict=True)
        ]
        return summary


def families(store: Store, names: Sequence[str], profile: str | None = None) -> list[Family]:
    """The curves of the named runs or, with no names, of every run that has held-out scores."""
    if names:
        runs = [find_run(store, name, profile) for name in dict.fromkeys(names)]
        for run in (run for run in runs if not _family(run)):
            raise InputError(f'Run "{run.name}" has no held-out scores. Train it with a holdout above 0.')
    else:
        # A training that several runs share is drawn once, under its shortest name.
        chosen = [
            run
            for run in stored_runs(store)
            if profile in (None, run.binding.profile) or not run.binding.paper
        ]
        shared = {run.binding.weights: run for run in sorted(chosen, key=lambda run: -len(run.name))}
        runs = sorted(shared.values(), key=lambda run: run.name)
    if not (found := list(filter(None, map(_family, runs)))):
        raise NotComparableError(
            f"{store.root} has no training curves. Train a model, or choose another --store."
        )
    held: dict[str, list[float]] = {}
    for family in found:
        scores = (best_score(seed.stages[-1].training, CHECKS) for seed in family.seeds)
        held.setdefault(family.data, []).extend(filter(None, scores))
    return [replace(family, shared_score=min(held[family.data], default=None)) for family in found]


def _family(run: RunResult) -> Family | None:
    seeds = [Seed(stages) for stages in run.stages if stages]
    if not seeds or any(best_score(stage.training) is None for seed in seeds for stage in seed.stages):
        return None
    return Family(run.name, tuple(seeds))


def table(runs: Sequence[Family], target: float | None) -> str:
    devices = {run.device for run in runs}
    where = f", on {runs[0].device}." if len(devices) == 1 else ". Times on different devices do not compare."
    caption = f"Training until the held-out score reaches the target and holds it for {CHECKS} checks{where}"
    if target is None:
        caption += " The target is the highest that all these runs held: fix one beforehand with --target."
    if not all(has_constant_rate(run.seeds[0].stages[-1]) for run in runs):
        caption += " Under a decaying learning rate, the cost partly measures the schedule."
    rows = ([*_cells(run.summary(target)), run.device if len(devices) > 1 else None] for run in runs)
    return (
        f"{escape_markdown(caption)}\n\n{Table(_HEADER, rows, labels=2).without_empty_columns().markdown()}"
    )


def _cells(summary: dict[str, Any]) -> list[str | None]:
    seeds, spread = summary["seeds"], summary["seconds_sd"]
    return [
        summary["run"],
        summary["data"],
        summary["target"] and f"{summary['target']:.2f}",
        f"{sum(seed['state'] == 'converged' for seed in seeds)} of {len(seeds)}",
        *(
            " ± ".join(significant(summary[key]) for key in (unit, f"{unit}_sd") if summary[key] is not None)
            for unit in ("steps", "gflop")
        ),
        summary["state"] if summary["seconds"] is None else duration(summary["seconds"]),
        None if spread is None else duration(spread),
        None
        if spread is None
        else f"{duration(summary['seconds_low'])} to {duration(summary['seconds_high'])}",
        duration(fmean(seed["train_seconds"] for seed in seeds)),
        f"{fmean(seed['best_score'] for seed in seeds):.2f}",
    ]


def points_csv(runs: Sequence[Family]) -> str:
    """Each named loss has a column, after those that every run fills."""
    names = sorted({name for run in runs for seed in run.seeds for at in seed.curve for name in at.losses})
    points = (
        (
            run.name,
            run.data,
            run.device,
            seed.number,
            at.step,
            seed.start + at.train_seconds,
            at.loss,
            at.score,
            *map(at.losses.get, names),
        )
        for run in runs
        for seed in run.seeds
        for at in seed.curve
    )
    header = ("run", "data", "device", "seed", "step", "train_seconds", "loss", "score")
    return Table((*header, *(f"loss:{name}" for name in names)), points).csv()


def page_picture(runs: Sequence[RunResult], name: str, folder: ReportFolder) -> Picture | None:
    """For a report's page: each stage of training once, though several runs may share it."""
    stages = {seeds[0].record.key: seeds for run in runs for seeds in zip(*run.stages, strict=False)}
    drawn = [
        Family(seeds[0].record.label.partition(" on ")[0], tuple(Seed((stage,)) for stage in seeds))
        for seeds in stages.values()
        if all(stage.training.curve for stage in seeds)
    ]
    if not drawn:
        return None
    png = folder.draw(name, points_csv(drawn), "profile.plots:curves_plot", drawn, None, private=True)
    return Picture(name, "Held-out score and training loss against training time", png)
