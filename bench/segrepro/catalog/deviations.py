"""How a run departs from its paper, which the `paper` profile defines."""

from collections.abc import Mapping
from typing import Any

from segrepro.catalog.runs import Run

# These change what is recorded about a training, and not the weights.
_BOOKKEEPING = {"validations"}


def deviations(run: Run, faithful: Run) -> list[str]:
    found = [*run.deviations]
    if run.dataset.name != faithful.dataset.name:
        found.append(f"dataset: {run.dataset.name} (paper: {faithful.dataset.name})")
    found += _changes("network", run.model.parameters, faithful.model.parameters)
    if run.recipe and faithful.recipe:
        ours, theirs = (each.model_dump(exclude=_BOOKKEEPING) for each in (run.recipe, faithful.recipe))
        found += _changes("recipe", ours, theirs)
    found += _changes("evaluation", run.evaluation.model_dump(), faithful.evaluation.model_dump())
    for role, stage in run.upstream().items():
        if counterpart := faithful.upstream().get(role):
            found += [f"{stage.model.name} stage, {line}" for line in deviations(stage, counterpart)]
    return list(dict.fromkeys(found))


def _changes(subject: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    changed = [
        f"{name} {_shown(value)} (paper: {_shown(theirs.get(name))})"
        for name, value in ours.items()
        if _shown(value) != _shown(theirs.get(name))
    ]
    return [f"{subject}: {', '.join(changed)}"] if changed else []


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "/".join(map(_shown, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str) and value.startswith("/"):
        return value.rpartition("/")[2]  # reports are shared, so they hold no local paths
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
