"""The runs that a store holds, and the jobs that each one rests on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError, unknown_name
from segrepro.store.results import Binding, JobKind
from segrepro.store.store import MARKER, SHORTEST_PREFIX, Store

KEY = re.compile(r"[0-9a-f]{16}")
NAMED_KINDS: tuple[JobKind, ...] = ("train", "evaluate")


@dataclass(frozen=True)
class StoredRun:
    name: str
    keys: tuple[str, ...]
    """Of the jobs that it refers to, earliest first. Some may be unfinished."""
    binding: Binding | None = None
    """For a run of a paper."""
    named: tuple[tuple[JobKind, str], ...] = ()
    """For a run of `train` or `evaluate`: the job of each kind that has its name."""


def existing_store(root: Path) -> Store:
    if not (root / MARKER).is_file():
        raise InputError(f"{root} is not a store: it has no {MARKER}. Name the store with --store.")
    return Store(root)


def bound_keys(binding: Binding) -> tuple[str, ...]:
    stages = [key for seed in binding.trainings for key in seed]
    return tuple(dict.fromkeys(filter(None, [*stages, *binding.weights, *binding.evaluations, binding.size])))


def stored_runs(store: Store) -> list[StoredRun]:
    """The runs of papers, then those that were given names."""
    runs = [
        StoredRun(f"{each.paper}:{each.run}@{each.profile}", bound_keys(each), each)
        for each in store.bindings()
    ]
    bound = {run.name: run.keys for run in runs}
    named: dict[str, list[tuple[JobKind, str]]] = {}
    for kind in NAMED_KINDS:
        for name, key in store.names(kind).items():
            if key not in bound.get(name, ()):
                named.setdefault(name, []).append((kind, key))
    return runs + [
        StoredRun(name, tuple(key for _, key in jobs), named=tuple(jobs))
        for name, jobs in sorted(named.items())
    ]


def runs_called(store: Store, reference: str) -> list[StoredRun]:
    """By name, by name less its profile or its paper, or by the start of a job's key."""
    runs = stored_runs(store)
    found = [run for run in runs if run.name == reference] or [
        run
        for run in runs
        if run.binding and reference in (run.binding.run, f"{run.binding.paper}:{run.binding.run}")
    ]
    if found or len(reference) < SHORTEST_PREFIX:
        return found
    keys = [key for key in store.keys() if key.startswith(reference)]  # noqa: SIM118
    if len(keys) > 1:
        raise InputError(f'"{reference}" could mean any of {", ".join(keys)}. Give one in full.')
    return [StoredRun(key, (key,)) for key in keys]


def unknown_run(store: Store, reference: str, kind: str = "run", others: Iterable[str] = ()) -> InputError:
    return unknown_name(
        kind, reference, [*others, *(run.name for run in stored_runs(store))], str(store.root)
    )


def with_needs(store: Store, keys: Iterable[str]) -> list[str]:
    """`keys`, each after the jobs that its record says it needs."""
    found: dict[str, None] = {}
    seen: set[str] = set()

    def visit(key: str) -> None:
        if key not in seen:
            seen.add(key)
            for need in store.record(key).needs if store.state(key) == "done" else ():
                visit(need)
            found[key] = None

    for key in keys:
        visit(key)
    return list(found)


def size_bytes(path: Path) -> int:
    """Links count as themselves."""
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(map(size_bytes, path.iterdir()))
