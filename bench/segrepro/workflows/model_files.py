"""Finds a trained model's own files, such as its code, after its project has been moved or copied."""

import json
import os
from pathlib import Path

from segrepro.catalog.identity import contents_digest, map_paths, paths_of
from segrepro.catalog.models import ModelSpec
from segrepro.files import read_text
from segrepro.store.run_result import RunResult
from segrepro.store.store import TRAINED_HERE


def with_todays_paths(stored: ModelSpec, run: RunResult, definition: ModelSpec | None = None) -> ModelSpec:
    """The definition in a run's weights, with each file where `definition` has it, or where it now is."""
    given = paths_of(definition) if definition else {}
    return map_paths(stored, lambda label, path: given.get(label) or str(locate(run, label, path)))


def locate(run: RunResult, label: str, stored: str) -> Path:
    """Where the run's file for the parameter `label` is now. Weights of format 1 hold absolute paths."""
    marker, root = run.store.folder(run.key) / TRAINED_HERE, run.store.root.absolute()
    relative = json.loads(read_text(marker) or "{}").get(label) if marker.exists() else None
    then = Path(os.path.normpath(root / (relative or stored)))
    if relative and then.exists():
        return then
    for project in () if relative else then.parents:
        # A copy of a project runs its own files, though the original's are still there.
        own = root.parent / then.relative_to(project)
        if (project / root.name / "jobs" / run.key).exists() and own.exists():
            return own
    identity = run.store.record(run.key).identity["model"]
    *parts, name = label.split(".")
    for part in parts:
        identity = identity["parts"][part]
    # A folder may be large, and is not worth hashing on a guess.
    tails = (Path(*then.parts[start:]) for start in range(1, len(then.parts)))
    guesses = (home / tail for tail in tails for home in (root.parent, Path.cwd()))
    same = (
        path for path in guesses if path.is_file() and contents_digest(path) == identity["parameters"][name]
    )
    return next(same, then)
