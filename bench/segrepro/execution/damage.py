"""Reopens finished jobs: on request, or when a copy or a failing disk has cut their files short."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import psutil
from safetensors import SafetensorError, safe_open

from segrepro.errors import SegreproError
from segrepro.files import PARTIAL_SUFFIX
from segrepro.formatting import counted
from segrepro.planning.jobs import Job
from segrepro.progress import say
from segrepro.store.exchange import SERVER_RESULTS
from segrepro.store.features import FEATURE_INDEX, FEATURES, FeatureCache
from segrepro.store.locks import BusyError, job_locked
from segrepro.store.results import Binding, JobRecord
from segrepro.store.store import BINDINGS, CHECKPOINT, PROPOSALS, WEIGHTS, Store

SET_ASIDE = "done.damaged"
"""What becomes of the record of a job that must run again."""

_PRODUCTS = {"train": WEIGHTS, "propose": PROPOSALS, "features": FEATURES}
_PNG_END = b"IEND\xaeB`\x82"
_UNREADABLE = (OSError, EOFError, ValueError, BadZipFile, SafetensorError, SegreproError, zlib.error)


def set_aside_damaged_results(store: Store) -> None:
    """Reports and names read the whole store, so one unreadable result would stop them all."""
    for path in store.root.glob(BINDINGS):
        if not _is_whole(path, lambda path: Binding.model_validate_json(path.read_bytes())):
            say(f"{path} is damaged, and has been removed. Reproducing its table restores it.")
            path.unlink(missing_ok=True)
    for key in store.keys():  # noqa: SIM118
        _reopen_if(store, key, _damaged_result)


def reopen_if_unusable(job: Job, store: Store) -> None:
    """For a job whose weights, proposals or features are about to be used."""
    if name := _PRODUCTS.get(job.kind):
        _reopen_if(store, job.key, lambda folder: None if _is_whole(folder / name) else folder / name)


def reopen(store: Store, keys: Iterable[str]) -> None:
    """Make jobs run again from their start, and with them the stored predictions of their weights."""
    keys = list(keys)
    _set_aside(store, [*keys, *_predictions_from(store, keys)])


def reopen_scores_of_lost_weights(store: Store, waiting: Iterable[Job]) -> bool:
    """Reopen what was predicted with weights that must be trained again, and return whether there was any.

    A key trains to other weights on another machine, so those scores would not be of the new weights.
    """
    trainings = [job.key for job in waiting if job.kind == "train" and store.state(job.key) != "done"]
    if stale := _predictions_from(store, trainings) if trainings else []:
        say(f"Set aside {counted(len(stale), 'result')} of weights that must be trained again.")
        _set_aside(store, stale)
    return bool(stale)


def _predictions_from(store: Store, keys: Iterable[str]) -> list[str]:
    """The finished jobs that proposed or scored with what these jobs left, each after those it needs."""
    sources, found = set(keys), []
    scores = [record for record in store.records() if record.kind in ("propose", "evaluate")]
    for record in sorted(scores, key=lambda record: record.kind == "evaluate"):
        # A trunk gives the same features again, so other runs' scores on them stand.
        needs = (key for role, key in record.identity.get("upstream", {}).items() if role != "features")
        if sources.intersection(needs):
            sources.add(record.key)
            found.append(record.key)
    return found


def _set_aside(store: Store, keys: Sequence[str]) -> None:
    for key in reversed(keys):
        if (folder := store.folder(key)).exists():
            with job_locked(store, key, wait=True):
                if store.state(key) == "done":
                    (folder / "done.json").replace(folder / SET_ASIDE)
                for resumable in (CHECKPOINT, FEATURE_INDEX):
                    (folder / resumable).unlink(missing_ok=True)
                for pasted in folder.glob(SERVER_RESULTS):  # a server scored the earlier predictions
                    pasted.replace(pasted.with_suffix(".earlier"))


def remove_abandoned_drafts(folder: Path, *patterns: str) -> None:
    """Delete the partial files that killed processes left in the subfolders that `patterns` match."""
    for pattern in patterns:
        for draft in folder.glob(f"{pattern}.*{PARTIAL_SUFFIX}"):
            writer = draft.stem.rpartition(".")[2].partition("-")[0]
            if writer.isdecimal() and not psutil.pid_exists(int(writer)):
                draft.unlink(missing_ok=True)


def _reopen_if(store: Store, key: str, find_damage: Callable[[Path], Path | None]) -> None:
    folder = store.folder(key)
    if store.state(key) != "done" or not find_damage(folder):
        return
    with suppress(BusyError), job_locked(store, key):
        if store.state(key) == "done" and (path := find_damage(folder)):
            say(f"{path} is {'damaged' if path.exists() else 'missing'}, so its job must run again.")
            (folder / "done.json").replace(folder / SET_ASIDE)


def _damaged_result(folder: Path) -> Path | None:
    record = folder / "done.json"
    try:
        kind = JobRecord.model_validate_json(record.read_bytes()).kind
    except (ValueError, FileNotFoundError):
        return record
    if kind != "evaluate":
        return None
    files = [folder / "evaluation.json", folder / "evaluation.npz"]
    files += [*folder.glob("gallery/*.png"), *folder.glob("submission-*.tar.gz")]
    return next((path for path in files if not _is_whole(path)), None)


def _is_whole(path: Path, read: Callable[[Path], object] | None = None) -> bool:
    try:
        return (read or _READERS[path.suffix])(path) is not False
    except PermissionError:
        raise
    except _UNREADABLE:
        return False


# Each format states its own length or end, so the large files need not be read through.
_READERS: dict[str, Callable[[Path], object]] = {
    ".safetensors": lambda path: safe_open(path, "np").keys(),
    ".bin": lambda path: len(FeatureCache(path.parent)) > 0,
    ".npz": lambda path: ZipFile(path).close(),
    ".json": lambda path: json.loads(path.read_bytes()),
    ".png": lambda path: path.read_bytes().endswith(_PNG_END),
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
}
