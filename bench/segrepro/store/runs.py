"""The runs that a store holds, and the one way to find one. A name is a label, and identity decides."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from segrepro.errors import InputError, unknown_name
from segrepro.store.results import Binding, JobKind
from segrepro.store.run_result import RunResult
from segrepro.store.store import MARKER, WEIGHTS, Store

KEY = re.compile(r"[0-9a-f]{16}")
NAMED_KINDS: tuple[JobKind, ...] = ("train", "evaluate")

_SHORTEST_PREFIX = 4
_SEED = re.compile(r"(.+)-seed\d+", re.DOTALL)


def existing_store(root: Path) -> Store:
    if not (root / MARKER).is_file():
        raise InputError(f"{root} is not a store: it has no {MARKER}. Name the store with --store.")
    return Store(root)


def bound_run(store: Store, binding: Binding) -> RunResult:
    name = f"{binding.paper}:{binding.run}@{binding.profile}"
    return RunResult(store, "+".join(filter(None, [name, binding.variant])), binding)


def loose_run(store: Store, name: str, weights: Sequence[str] = (), scores: Sequence[str] = ()) -> RunResult:
    """A run outside any paper, from the key of each seed's training or evaluation."""
    weights = weights or [key for score in scores if (key := _weights_scored(store, score))]
    trainings = [[each for each in with_needs(store, [key]) if _is(store, each, "train")] for key in weights]
    jobs: dict[str, Any] = {"weights": weights, "evaluations": scores, "trainings": trainings}
    return RunResult(store, name, Binding(paper="", run=name, profile="", digest="", **jobs))


def run_of_job(store: Store, key: str, name: str) -> RunResult:
    """A job of any kind and in any state, as a run of its own."""
    if _is(store, key, "evaluate") or _is(store, key, "train"):
        return loose_run(store, name, *([[], [key]] if _is(store, key, "evaluate") else [[key]]))
    return RunResult(store, name, Binding(paper="", run=name, profile="", digest="", trainings=((key,),)))


def stored_runs(store: Store) -> list[RunResult]:
    """The runs of papers, then those that `train` and `evaluate` named."""
    bound = [bound_run(store, binding) for binding in store.bindings()]
    trained, scored = (_with_seeds(store, store.names(kind)) for kind in NAMED_KINDS)
    named = []
    for name, weights in trained.items():
        own = [_weights_scored(store, key) for key in scored.get(name, ())]
        named.append(
            loose_run(store, name, weights, scored.pop(name) if own == weights[: len(own) or 1] else ())
        )
    # What is left scored other weights than those of any run with its name.
    taken = {*trained, *(name for run in bound for name in (run.name, run.name.rpartition("@")[0]))}
    for name, keys in scored.items():
        if not any(set(keys) <= set(run.keys) and name in _spellings(run) for run in bound):
            named.append(loose_run(store, alias(name, keys[0]) if name in taken else name, scores=keys))
    return bound + sorted(named, key=lambda run: run.name)


def alias(name: str, key: str) -> str:
    """The name of a run whose plain name belongs to another."""
    return f"{name}+{key[:6]}"


def find_runs(store: Store, name: str, profile: str | None = None) -> list[RunResult]:
    """The runs that a name may mean: in full, less its paper or profile, NAME-seedN, or a job's key."""
    runs = stored_runs(store)
    if found := _called(runs, name, profile):
        return found
    if match := _SEED.fullmatch(name):
        for run in _called(runs, match[1], profile):
            wanted = run.name + name.removeprefix(match[1])
            found += [seed for seed in run.by_seed() if f"{run.name}-seed{_seed_of(seed)}" == wanted]
    path = Path(name)
    prefix = (path.parent if path.name == WEIGHTS else path).name
    if found or len(prefix) < _SHORTEST_PREFIX or (prefix != name and not _is_within(path, store.root)):
        return found
    seeds = [seed for run in reversed(runs) for seed in run.by_seed()]
    owners = {key: seed for seed in seeds for key in (*seed.binding.weights, *seed.binding.evaluations)}
    keys = [key for key in store.keys() if key.startswith(prefix)]  # noqa: SIM118
    return [owners.get(key) or run_of_job(store, key, key) for key in keys]


def find_run(store: Store, run: str | RunResult, profile: str | None = None) -> RunResult:
    """The one run that a name refers to. Every command and function finds runs through this."""
    if isinstance(run, RunResult):
        return run
    found = find_runs(store, run, profile)
    if len(found) > 1:
        raise InputError(
            f'"{run}" could mean any of {", ".join(each.name for each in found)}. Give one in full.'
        )
    if not found:
        raise unknown_run(store, run)
    return found[0]


def unknown_run(store: Store, name: str, kind: str = "run", others: Iterable[str] = ()) -> InputError:
    return unknown_name(kind, name, [*others, *(run.name for run in stored_runs(store))], str(store.root))


def give_name(run: RunResult, kinds: Iterable[JobKind] = NAMED_KINDS) -> None:
    """Record a run outside any paper under its name."""
    for kind in kinds:
        for index, seed in enumerate(run.by_seed()):
            for key in seed.binding.weights if kind == "train" else seed.binding.evaluations:
                run.store.name(seed.name if index else run.name, kind, key)


def forget(run: RunResult, kinds: Iterable[JobKind] = NAMED_KINDS) -> None:
    """Remove a run's name. Its jobs stay until the store is cleaned."""
    runs = stored_runs(run.store)
    for whole in () if any(each.name == run.name for each in runs) else runs:
        seeds = [seed.name for seed in whole.by_seed()]
        if run.name in (seeds if whole.binding.paper else seeds[:1]):
            raise InputError(
                f"{run.name} is one seed of {whole.name}, which needs it. Forget that run instead."
            )
    if run.binding.paper:
        run.store.unbind(run.binding)
        return
    for kind in kinds:
        for name, key in run.store.names(kind).items():
            stem = match[1] if (match := _SEED.fullmatch(name)) else name
            if key in run.keys and run.name in (
                name,
                stem,
                alias(stem, next(iter(run.binding.evaluations), "")),
            ):
                run.store.name(name, kind, None)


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


def _spellings(run: RunResult) -> set[str]:
    binding = run.binding
    if not binding.paper or binding.variant:
        return {run.name}
    stems = (binding.run, f"{binding.paper}:{binding.run}")
    return {*stems, *(f"{stem}@{binding.profile}" for stem in stems)}


def _called(runs: Sequence[RunResult], name: str, profile: str | None) -> list[RunResult]:
    shortened = [run for run in runs if name in _spellings(run)]
    return [run for run in runs if run.name == name] or [
        run for run in shortened if profile in (None, run.binding.profile) or "@" in name
    ]


def _with_seeds(store: Store, names: dict[str, str]) -> dict[str, list[str]]:
    """NAME-seedN joins NAME if the two jobs differ in nothing but the seed."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        stem = match[1] if (match := _SEED.fullmatch(name)) else None
        if stem in groups and _but_for_seed(store, names[name]) == _but_for_seed(store, groups[stem][0]):
            groups[stem] = list(dict.fromkeys([*groups[stem], names[name]]))
        else:
            groups[name] = [names[name]]
    return groups


def _but_for_seed(store: Store, key: str) -> object:
    if store.state(key) != "done":
        return key
    records = (store.record(each) for each in with_needs(store, [key]) if store.state(each) == "done")
    # A random trunk, and so its cached features, follows from the seed.
    unseeded = dict.fromkeys(["seed", "upstream", "trunk"])
    return [record.identity | unseeded for record in records if record.kind != "features"]


def _seed_of(run: RunResult) -> int | None:
    return run.store.record(run.key).identity.get("seed") if run.store.state(run.key) == "done" else None


def _weights_scored(store: Store, key: str) -> str | None:
    return (
        store.record(key).identity.get("upstream", {}).get("weights") if _is(store, key, "evaluate") else None
    )


def _is(store: Store, key: str, kind: JobKind) -> bool:
    return store.state(key) == "done" and store.record(key).kind == kind


def _is_within(path: Path, folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.resolve().is_relative_to(folder.resolve())
    return False
