"""`compare`: the paired difference of two runs' scores."""

from os import fspath
from pathlib import Path
from typing import Any

from segrepro.errors import InputError, NotComparableError
from segrepro.reporting.scores import comparison
from segrepro.reporting.scores.details import read_details, stored_scores
from segrepro.scoring.result import Result, result
from segrepro.store.run_result import RunResult
from segrepro.store.runs import find_run, find_runs
from segrepro.workflows.request import Location, Request

Scored = Result | RunResult | Location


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
    return letter if run is None else run.name if isinstance(run, RunResult) else fspath(run)


def _scores(request: Request, side: Scored) -> Result:
    if isinstance(side, Result):
        return side
    if isinstance(side, RunResult):
        # It may have been evaluated since `train` returned it.
        run = side if side.evaluations else find_run(side.store, side.name)
        run = run if run.key == side.key else side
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
