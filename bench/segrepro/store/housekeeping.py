"""What a store can do without. No link is ever followed, so nothing outside it is listed or deleted."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from segrepro.files import PARTIAL_SUFFIX
from segrepro.store.exchange import SERVER_RESULTS
from segrepro.store.features import FEATURE_INDEX, FEATURES
from segrepro.store.runs import KEY, stored_runs, with_needs
from segrepro.store.store import CHECKPOINT, TRAINED_HERE, WEIGHTS, Cache, Store, size_bytes

_HARD_TO_REPLACE = (CHECKPOINT, WEIGHTS, SERVER_RESULTS)
_KEPT_OF_A_FAILURE = ("failed.txt", "lock", TRAINED_HERE, *_HARD_TO_REPLACE)
"""Reports quote the reason."""


@dataclass(frozen=True)
class Leftover:
    path: Path
    reason: str
    size_bytes: int


def leftovers(store: Store, unreferenced: bool) -> list[Leftover]:
    """The files that can be deleted. With `unreferenced`, also the jobs that no run needs."""
    # A store may share its folder with the user's own files, and `cache` is a common name.
    caches = [path for path in _inside(store.root / "cache") if path.name in get_args(Cache)]
    found = [(path, "cache, rebuilt when needed") for path in caches]
    needed = needed_keys(store)
    for folder in _inside(store.root / "jobs"):
        if folder.is_dir() and KEY.fullmatch(folder.name):
            found += _of_a_job(store, folder, folder.name in needed, unreferenced)
    drafts = [*_drafts(store.root / "index"), *_drafts(store.root / "names")]
    drafts += [path for path in store.root.glob(f".*{PARTIAL_SUFFIX}") if not path.is_dir()]
    found += [(path, "partial file") for path in drafts]
    return [Leftover(path, reason, size_bytes(path)) for path, reason in found]


def needed_keys(store: Store) -> set[str]:
    needed = set(with_needs(store, (key for run in stored_runs(store) for key in run.keys)))
    needed |= set(store.names("profile").values())
    # An unfinished job has no record to say which proposals it waits for.
    proposals = [record for record in store.records() if record.kind == "propose"]
    if any(store.state(key) != "done" for key in needed):
        needed |= {record.key for record in proposals if needed.issuperset(record.needs)}
    return needed


def delete(leftover: Leftover) -> None:
    path = leftover.path
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if KEY.fullmatch(path.name):
        # If this is interrupted, what remains must not pass for a finished job.
        (path / "done.json").unlink(missing_ok=True)
    shutil.rmtree(path)


def _of_a_job(store: Store, folder: Path, needed: bool, unreferenced: bool) -> list[tuple[Path, str]]:
    state = store.state(folder.name)
    if unreferenced and not needed:
        what = f"{store.record(folder.name).label}: finished" if state == "done" else f"{state} job"
        return [(folder, f"{what}, and no run refers to it")]
    if state == "failed":
        if not needed and not any(any(folder.glob(pattern)) for pattern in _HARD_TO_REPLACE):
            return [(folder, "failed job")]
        spent = [path for path in _inside(folder) if not any(map(path.match, _KEPT_OF_A_FAILURE))]
        return [(path, "left by a failed job") for path in spent]
    found = [(path, "partial file") for path in _drafts(folder)]
    features = [path for path in _inside(folder) if path.name in (FEATURES, FEATURE_INDEX)]
    found += [(path, "cached features, computed again when needed") for path in features]
    if state == "done" and (folder / CHECKPOINT).exists():
        found.append((folder / CHECKPOINT, "checkpoint of a finished job"))
    return found


def _inside(folder: Path) -> list[Path]:
    """A link is the user's own arrangement, such as a cache on another disk, and stays."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if not path.is_symlink())


def _drafts(folder: Path) -> Iterator[Path]:
    for path in _inside(folder):
        if path.is_dir():
            yield from _drafts(path)
        elif path.match(f".*{PARTIAL_SUFFIX}") or path.name.startswith(".tmp"):  # the second is safetensors'
            yield path
