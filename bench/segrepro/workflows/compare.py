"""`compare`: the paired difference of two runs' scores."""

from os import fspath
from pathlib import Path
from typing import Any

from segrepro.errors import InputError, NotComparableError
from segrepro.reporting.scores import comparison
from segrepro.reporting.scores.details import read_details, stored_scores
from segrepro.scoring.result import Result, result
from segrepro.store.run_result import RunResult
from segrepro.store.runs import find_run, find_runs, stored_runs
from segrepro.workflows.request import Location, Request, as_name

Scored = Result | RunResult | Location

_GIVE = "Give a run, or what `evaluate`, `score` or a Metric's `compute` returned."


def compare(a: Scored, b: Scored, *, out: Location | None = None, **options: Any) -> comparison.Comparison:
    """A − B on the same images, over all the seeds of each, with its interval.

    Each is a run or its name, what `evaluate` or `score` returned, or a folder that their `out` wrote.
    `options` are `store` and `profile`.
    """
    request = Request.parse(**options)
    request.settings.require_among(frozenset(), "compare")
    names = _name(a, "A"), _name(b, "B")
    first, second = _scores(request, a), _scores(request, b)
    compared = comparison.compare(first, second, names)
    if out:
        comparison.write_comparison(compared, first.evaluation, second.evaluation, Path(out))
    return compared


def _name(side: Scored, letter: str) -> str:
    run = side.run if isinstance(side, Result) else side
    return letter if run is None else run.name if isinstance(run, RunResult) else as_name(run, _GIVE)


def _as_scored_since(run: RunResult) -> RunResult:
    """A run from `train` with its later scores, found by its weights: another may have its name by now."""
    scored = [each for each in stored_runs(run.store) if each.key == run.key and each.binding.evaluations]
    scored = [each for each in scored if each.name == run.name] or scored
    if len({each.binding.evaluations for each in scored}) > 1:
        raise InputError(
            f"{run.name} has several scores: {', '.join(each.name for each in scored)}. Give one of these "
            "names, or what `evaluate` returned."
        )
    return scored[0] if scored else run


def _scores(request: Request, side: Scored) -> Result:
    if isinstance(side, Result):
        return side
    if isinstance(side, RunResult):
        run = side if side.evaluations else _as_scored_since(side)
    elif (Path(side) / "evaluation.json").is_file():
        return result(*read_details(Path(side)))
    elif Path(side).is_dir() and not find_runs(request.store, fspath(side), request.chosen_profile):
        raise InputError(
            f"{side} holds no evaluation. If it holds masks, run `segrepro score` with --out first."
        )
    else:
        run = find_run(request.store, fspath(side), request.chosen_profile)
    if run.absent:
        raise NotComparableError(f"{run.name} has no score ({run.absent.reason}). Evaluate it first.")
    return stored_scores(run)
