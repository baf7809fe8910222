"""How a run departs from its paper, which the `paper` profile defines."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from segrepro.catalog.models import ModelSpec
from segrepro.catalog.runs import Run

# These change what is recorded about a training, and not the weights.
_BOOKKEEPING = {"validations"}


def deviations(run: Run, faithful: Run, *, published: bool = True) -> list[str]:
    """A run's departures from its paper or, with nothing `published`, its changed settings."""
    found = [*(run.model_deviations if published else ()), *run.deviations]
    changes = partial(_changes, published=published)
    if run.dataset.name != faithful.dataset.name:
        found.append(f"dataset: {run.dataset.name} {_instead_of(faithful.dataset.name, published)}")
    found += changes("network", run.model.parameters, faithful.model.parameters)
    if run.recipe and faithful.recipe:
        ours, theirs = (each.model_dump(exclude=_BOOKKEEPING) for each in (run.recipe, faithful.recipe))
        found += changes("recipe", ours, theirs)
    found += changes("evaluation", run.evaluation.model_dump(), faithful.evaluation.model_dump())
    for role, stage in run.upstream().items():
        if counterpart := faithful.upstream().get(role):
            lines = deviations(stage, counterpart, published=published)
            found += [f"{stage.model.name} stage, {line}" for line in lines if line not in found]
    return list(dict.fromkeys(found))


def network_deviations(model: ModelSpec, faithful: ModelSpec, *, published: bool = True) -> list[str]:
    """The parameters in which a model and its parts depart from the paper's."""
    found = _changes(model.name, model.parameters, faithful.parameters, published)
    for key, part in model.parts.items():
        found += network_deviations(part, faithful.parts[key], published=published)
    return found


def _changes(subject: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], published: bool) -> list[str]:
    changed = [
        f"{name} {_shown(value)} {_instead_of(theirs.get(name), published)}"
        for name, value in ours.items()
        if _shown(value) != _shown(theirs.get(name))
    ]
    return [f"{subject}: {', '.join(changed)}"] if changed else []


def _instead_of(value: Any, published: bool) -> str:
    return f"({'paper:' if published else 'in place of'} {_shown(value)})"


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "/".join(map(_shown, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str) and value.startswith("/"):
        return value.rpartition("/")[2]  # reports are shared, so they hold no local paths
    return str(value).lower() if value is None or isinstance(value, bool) else str(value) or "none"
