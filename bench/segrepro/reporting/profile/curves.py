"""How fast stored runs converged, over their seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from segrepro.errors import InputError, NotComparableError
from segrepro.markup import escape_markdown
from segrepro.outputs import Outputs
from segrepro.progress import duration
from segrepro.reporting.convergence import SHARE_OF_BEST, Convergence, best_score, convergence, in_turn
from segrepro.store.results import Point
from segrepro.store.run_result import RunResult, Stage
from segrepro.store.runs import find_run, stored_runs
from segrepro.store.store import Store
from segrepro.table import Table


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
        *earlier, last = (stage.training for stage in self.stages)
        return in_turn([*map(convergence, earlier), convergence(last, target)])


@dataclass(frozen=True)
class Family:
    """A run under each of its seeds."""

    name: str
    seeds: tuple[Seed, ...]

    @property
    def data(self) -> str:
        """The dataset and split that the job's label names."""
        return self.seeds[0].stages[-1].record.label.rpartition(" on ")[2].partition(", seed")[0]

    @property
    def device(self) -> str:
        return " + ".join(sorted({stage.record.device for seed in self.seeds for stage in seed.stages}))

    def summary(self, target: float | None) -> dict[str, Any]:
        """It has a mean only if every seed converged: leaving out the others would flatter it."""
        reached = [seed.convergence(target) for seed in self.seeds]
        state = in_turn(reached).state
        times = [each.seconds or 0.0 for each in reached] if state == "converged" else []
        return {
            "run": self.name,
            "data": self.data,
            "device": self.device,
            "target": target,
            "state": state,
            "seconds": fmean(times) if times else None,
            "seconds_sd": stdev(times) if len(times) > 1 else None,
            "seconds_low": min(times, default=None),
            "seconds_high": max(times, default=None),
            "seeds": [
                {
                    "seed": seed.number,
                    "state": own.state,
                    "seconds": own.seconds,
                    "after_seconds": own.after_seconds,
                    "best_score": best_score(seed.stages[-1].training),
                    "train_seconds": seed.start + seed.stages[-1].training.train_seconds,
                    "stages": len(seed.stages),
                }
                for seed, own in zip(self.seeds, reached, strict=True)
            ],
        }


def families(store: Store, names: Sequence[str], profile: str | None = None) -> list[Family]:
    """Of the named runs or, with no names, of every run that has held-out scores."""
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
    return found


def _family(run: RunResult) -> Family | None:
    seeds = [Seed(stages) for stages in run.stages if stages]
    if not seeds or any(best_score(stage.training) is None for seed in seeds for stage in seed.stages):
        return None
    return Family(run.name, tuple(seeds))


def table(runs: Sequence[Family], target: float | None) -> str:
    goal = f"{SHARE_OF_BEST:.0%} of the run's best" if target is None else f"{target:g}"
    devices = {run.device for run in runs}
    lines = []
    for run in runs:
        summary = run.summary(target)
        seeds, spread = summary["seeds"], summary["seconds_sd"]
        converged = sum(seed["state"] == "converged" for seed in seeds)
        lines.append(
            [
                *(run.name, run.data, f"{converged} of {len(seeds)}"),
                summary["state"] if summary["seconds"] is None else duration(summary["seconds"]),
                None if spread is None else duration(spread),
                None
                if spread is None
                else " to ".join(duration(summary[f"seconds_{end}"]) for end in ("low", "high")),
                duration(fmean(seed["train_seconds"] for seed in seeds)),
                f"{fmean(seed['best_score'] for seed in seeds):.2f}",
                run.device if len(devices) > 1 else None,
            ]
        )
    header = [
        "Run",
        "Data",
        "Seeds converged",
        "Mean time",
        "SD",
        "Range",
        "Trained for",
        "Best score",
        "Device",
    ]
    used = [place for place in range(len(header)) if any(line[place] for line in lines)]
    where = f", on {runs[0].device}." if len(devices) == 1 else ". Times on different devices do not compare."
    caption = escape_markdown(f"Training time until the held-out score reaches {goal}{where}")
    rows = ([line[place] for place in used] for line in lines)
    return f"{caption}\n\n{Table([header[place] for place in used], rows, labels=2).markdown()}"


def write_curves(runs: Sequence[Family], target: float | None, out: Path) -> None:
    from segrepro.reporting.profile.plots import curves_plot

    points = (
        [
            run.name,
            run.data,
            run.device,
            seed.number,
            point.step,
            seed.start + point.train_seconds,
            point.loss,
            point.score,
        ]
        for run in runs
        for seed in run.seeds
        for point in seed.curve
    )
    header = ["run", "data", "device", "seed", "step", "train_seconds", "loss", "score"]
    page = f"# Convergence\n\n{table(runs, target)}\n\n![Score against time](curves.png)\n"
    Outputs(out).write(
        {
            "curves.csv": Table(header, points).csv(),
            "curves.png": curves_plot(runs, target),
            "curves.md": page,
        }
    )
