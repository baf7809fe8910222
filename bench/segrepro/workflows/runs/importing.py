"""`runs import`: adds a colleague's finished work, and replaces none of one's own."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from segrepro.execution.damage import SET_ASIDE
from segrepro.files import replacing
from segrepro.formatting import counted
from segrepro.store.exchange import opened_export, shared_files
from segrepro.store.inventory import NAMED_KINDS, StoredRun, bound_keys, stored_runs, with_needs
from segrepro.store.locks import BusyError, job_locked, store_shared
from segrepro.store.store import CHECKPOINT, TRAINED_HERE, WEIGHTS, Store


@dataclass
class Imported:
    added: list[str] = field(default_factory=list)
    """Keys of jobs that were new, or that gained their weights or a server's scores."""
    already_here: list[str] = field(default_factory=list)
    in_progress: list[str] = field(default_factory=list)
    """Keys of jobs that are running here, or have a checkpoint here."""
    runs: list[str] = field(default_factory=list)
    kept_runs: list[str] = field(default_factory=list)
    """Names that go on referring to this store's own work."""


def import_runs(path: Path, store: Store) -> Imported:
    imported = Imported()
    with opened_export(path) as source, store_shared(store):
        store.create()
        for record in source.records():
            if record.kind != "propose":
                _import_job(source, store, record.key, imported)
        for run in stored_runs(source):
            (imported.runs if _refer(store, run) else imported.kept_runs).append(run.name)
    return imported


def describe_import(imported: Imported, store: Store) -> str:
    lines = [
        f"Imported {counted(len(imported.added), 'job')} and {counted(len(imported.runs), 'run')} "
        f"into {store.root}."
    ]
    if imported.already_here:
        lines.append(f"Already here, and left alone: {counted(len(imported.already_here), 'job')}.")
    if imported.in_progress:
        lines.append(f"In progress here, and left alone: {', '.join(imported.in_progress)}.")
    if imported.kept_runs:
        lines.append(
            f"These keep their own results: {', '.join(imported.kept_runs)}. "
            "To report on the imported ones, import into another --store."
        )
    return "\n".join(lines)


def _import_job(source: Store, store: Store, key: str, imported: Imported) -> None:
    folder, files = store.folder(key), shared_files(source, key)
    try:
        with job_locked(store, key):
            if store.state(key) == "done":
                # Equal keys may have trained to other weights, so files join only the very same job.
                mine, theirs = store.record(key), source.record(key)
                same = (mine.finished, mine.wall_seconds) == (theirs.finished, theirs.wall_seconds)
                files = [path for path in files if same and not (folder / path.name).exists()]
            elif (folder / CHECKPOINT).exists():
                imported.in_progress.append(key)
                return
            else:
                for name in (WEIGHTS, SET_ASIDE):
                    (folder / name).unlink(missing_ok=True)
            if files:
                (folder / TRAINED_HERE).unlink(missing_ok=True)
            for path in files:
                with replacing(folder / path.name) as draft:
                    shutil.copyfile(path, draft)
            store.forget_failure(key)
            (imported.added if files else imported.already_here).append(key)
    except BusyError:
        imported.in_progress.append(key)


def _refer(store: Store, run: StoredRun) -> bool:
    """Let the run's name refer to its jobs, unless it names other work here, finished or under way."""
    if new := run.binding:
        own = store.binding(new.profile, new.paper, new.run)
        if own and bound_keys(own) == run.keys:
            return True
        if own and any(store.state(key) == "done" for key in (*own.weights, *own.evaluations)):
            return False
        if own and any(_holds_training(store, key) for key in {*bound_keys(own)} - {*run.keys}):
            return False
        store.bind(new)
        return True
    # Of every kind, or one name could stand for these weights and the scores of others.
    theirs = with_needs(store, run.keys)
    for kind in NAMED_KINDS:
        own_key = store.names(kind).get(run.name)
        if own_key and own_key not in theirs and store.state(own_key) == "done":
            return False
    for kind, key in run.named:
        store.name(run.name, kind, key)
    return True


def _holds_training(store: Store, key: str) -> bool:
    return any((store.folder(key) / name).exists() for name in (CHECKPOINT, WEIGHTS))
