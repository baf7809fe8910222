"""`runs import`: adds a colleague's finished work, and replaces none of one's own."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from segrepro.execution.damage import SET_ASIDE
from segrepro.files import replacing
from segrepro.formatting import counted
from segrepro.store.exchange import opened_export, shared_files
from segrepro.store.locks import BusyError, job_locked, store_shared
from segrepro.store.results import JobRecord
from segrepro.store.run_result import RunResult
from segrepro.store.runs import give_name, stored_runs, with_needs
from segrepro.store.store import CHECKPOINT, TRAINED_HERE, WEIGHTS, Store


@dataclass
class Imported:
    added: list[str] = field(default_factory=list)
    """Keys of jobs that were new, or that gained their weights or a server's scores."""
    already_here: list[str] = field(default_factory=list)
    in_progress: list[str] = field(default_factory=list)
    """Keys of jobs that are running here, or have a checkpoint here."""
    other_weights: list[str] = field(default_factory=list)
    """Keys of scores that were left out, since this store has its own training under their weights' key."""
    runs: list[str] = field(default_factory=list)
    kept_runs: list[str] = field(default_factory=list)
    """Names that go on referring to this store's own work."""


def import_runs(path: Path, store: Store) -> Imported:
    imported = Imported()
    with opened_export(path) as source, store_shared(store):
        store.create()
        for record in sorted(source.records(), key=lambda record: record.kind == "evaluate"):
            if _scores_other_weights(source, store, record):
                imported.other_weights.append(record.key)
            elif record.kind != "propose":
                _import_job(source, store, record.key, imported)
        for run in stored_runs(source):
            (imported.runs if _take_name(store, run) else imported.kept_runs).append(run.name)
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
    if imported.other_weights:
        lines.append(
            f"Left out: {counted(len(imported.other_weights), 'score')} of runs that this store has trained "
            "itself. To see them, import into another --store."
        )
    if imported.kept_runs:
        lines.append(
            f"These keep their own results: {', '.join(imported.kept_runs)}. "
            "To report on the imported ones, import into another --store."
        )
    return "\n".join(lines)


def _is_same_job(source: Store, store: Store, key: str) -> bool:
    """Equal keys may have trained to other weights. This is true only of copies of one finished job."""
    if not source.state(key) == store.state(key) == "done":
        return False
    mine, theirs = store.record(key), source.record(key)
    return (mine.finished, mine.wall_seconds) == (theirs.finished, theirs.wall_seconds)


def _scores_other_weights(source: Store, store: Store, record: JobRecord) -> bool:
    weights = record.identity.get("upstream", {}).get("weights") if record.kind == "evaluate" else None
    if weights not in record.needs or store.state(record.key) == "done":
        return False
    return store.folder(weights).exists() and not _is_same_job(source, store, weights)


def _import_job(source: Store, store: Store, key: str, imported: Imported) -> None:
    folder, files = store.folder(key), shared_files(source, key)
    try:
        with job_locked(store, key):
            if store.state(key) == "done":
                same = _is_same_job(source, store, key)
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


def _take_name(store: Store, run: RunResult) -> bool:
    """Let the run's name refer to its jobs, unless it names other work here, finished or under way."""
    own = next((each for each in stored_runs(store) if each.name == run.name), None)
    if own and own.holds_work and not set(own.keys) <= set(with_needs(store, run.keys)):
        return own.binding.weights == run.binding.weights and not run.binding.paper and not run.evaluations
    if run.binding.paper:
        if not own or own.keys != run.keys:
            store.bind(run.binding)
    else:
        give_name(replace(run, store=store))
    return True
