"""`profile --curves`, and the folder that a profile's files go to. Neither needs torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrepro.errors import InputError
from segrepro.outputs import Outputs
from segrepro.progress import say
from segrepro.reporting.profile.curves import Family, families, points_csv, table
from segrepro.reporting.profile.tensorboard import write_events
from segrepro.store.runs import find_runs
from segrepro.workflows.request import Request


def curves(
    names: Sequence[str], *, target: float | None, tensorboard: Path | None, out: Path | None, **options: Any
) -> list[Family]:
    """Write how fast stored runs converged. With no names, of every run."""
    from segrepro.reporting.profile.plots import curves_plot

    request = Request.parse(**options)
    request.settings.require_among(frozenset())
    if target is not None and not 0 < target <= 100:
        raise InputError(f"--target {target:g} is not a percentage above 0.")
    found = families(request.store, names, request.chosen_profile)
    out = out or default_folder(request, [run.name for run in found], request.profile)
    page = f"# Convergence\n\n{table(found, target)}\n\n![Score and loss against time](curves.png)\n"
    Outputs(out).write(
        {"curves.md": page, "curves.csv": points_csv(found), "curves.png": curves_plot(found, target)}
    )
    say(f"Wrote curves.md, curves.csv and curves.png in {out}.")
    if tensorboard:
        write_events(found, tensorboard)
        say(f"Wrote TensorBoard events in {tensorboard}.")
    return found


def default_folder(request: Request, names: Sequence[str], otherwise: str) -> Path:
    """reports/PROFILE. Runs of papers that share a profile are reported with that profile's tables."""
    found = [{run.binding.profile for run in find_runs(request.store, name)} or {""} for name in names]
    shared = set.intersection(*found) - {""} if found else set()
    return Path("reports") / (request.chosen_profile or (shared.pop() if len(shared) == 1 else otherwise))
