"""`runs list` and `runs show`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.staleness import standing
from segrepro.execution.logs import LOG
from segrepro.formatting import in_units, nan_to_none, percent
from segrepro.progress import duration
from segrepro.scoring.result import result
from segrepro.store.housekeeping import needed_keys
from segrepro.store.run_result import RunResult
from segrepro.store.runs import run_of_job, stored_runs, with_needs
from segrepro.store.store import CHECKPOINT, WEIGHTS, Store, size_bytes
from segrepro.table import Table

Facts = dict[str, Any]


def list_runs(catalog: Catalog, store: Store) -> list[Facts]:
    """Every run and each model's latest profile, then each job that no run refers to, under its key."""
    needed = needed_keys(store)
    loose = [run_of_job(store, key, key) for key in store.keys() if key not in needed]  # noqa: SIM118
    timed = [
        run_of_job(store, key, f"{key} (profile of {name})") for name, key in store.names("profile").items()
    ]
    return [_run(catalog, run) | {"referenced": True} for run in [*stored_runs(store), *timed]] + [
        _run(catalog, run) | {"referenced": False} for run in loose
    ]


def show_run(catalog: Catalog, run: RunResult) -> Facts:
    bound = {"command", "settings", "stand_in", "deviations", "missing"}
    return {
        **_run(catalog, run),
        **(run.binding.model_dump(include=bound) if run.binding.paper else {}),
        "jobs": [_job(run.store, key) for key in with_needs(run.store, run.keys)],
    }


def describe_runs(runs: Sequence[Facts]) -> str:
    if not runs:
        return "The store holds no runs."
    rows = [
        (
            run["run"] + ("" if run["referenced"] else " (unreferenced)"),
            run["state"],
            str(run["seeds"] or ""),
            "" if run["miou"] is None else percent(run["miou"]) + (" (stand-in)" if run["stand_in"] else ""),
            "yes" if run["weights"] else "no",
            in_units(run["size_bytes"]),
            (run["finished"] or "")[:16].replace("T", " "),
        )
        for run in runs
    ]
    return Table(("Run", "State", "Seeds", "mIU", "Weights", "Size", "Finished (UTC)"), rows).text()


def describe_run(run: Facts) -> str:
    facts = {
        "State": run["state"],
        "mIU": run["miou"] is not None and percent(run["miou"]),
        "Protocol": run["protocol"],
        "Stand-in": run["stand_in"],
        "Lacks": run.get("missing"),
        "Command": run.get("command"),
    }
    lines = [f"Run {run['run']}", *(f"  {name}: {value}" for name, value in facts.items() if value)]
    lines += [f"  Departs from its paper: {deviation}" for deviation in run.get("deviations", ())]
    for job in run["jobs"]:
        title = " ".join(filter(None, [job.get("kind"), job.get("label")]))
        lines += ["", f"Job {job['key']}: {job['state']}" + (f", {title}" if title else "")]
        if job["state"] == "done":
            steps = f"{job['result']['steps']:,} steps, " if job["result"].get("steps") else ""
            lines.append(
                f"  {steps}{duration(job['wall_seconds'])} on {job['device']}, in {job['precision']}"
            )
            lines.append(
                f"  Finished {job['finished']}" + (f", at commit {job['commit']}" if job["commit"] else "")
            )
        shown = ("failure", "weights", "checkpoint", "log", "folder")
        lines += [f"  {name.capitalize()}: {job[name]}" for name in shown if job.get(name)]
    return "\n".join(lines)


def _run(catalog: Catalog, run: RunResult) -> Facts:
    store, binding = run.store, run.binding
    records = [store.record(key) for key in run.keys if store.state(key) == "done"]
    evaluations = [store.evaluation(record.key) for record in records if record.kind == "evaluate"]
    scores = [result(evaluation).miou for evaluation in evaluations]
    return {
        "run": run.name,
        "state": _state(catalog, run),
        "seeds": len(binding.evaluations or binding.weights) or None,
        "miou": nan_to_none(fmean(scores)) if scores else None,
        "protocol": str(evaluations[0].protocol) if evaluations else None,
        "stand_in": binding.stand_in,
        "weights": any(path.exists() for path in run.weights),
        "size_bytes": sum(size_bytes(store.folder(key)) for key in run.keys if store.folder(key).exists()),
        "finished": max((record.finished for record in records), default=None),
        "keys": list(run.keys),
    }


def _state(catalog: Catalog, run: RunResult) -> str:
    binding, states = run.binding, {run.store.state(key) for key in run.keys}
    # A paper outside the catalog cannot be found from here, so its runs are never called stale.
    if (
        binding.paper in catalog.paper_sources
        and standing(catalog, catalog.paper(binding.paper), binding, run.store) != "current"
    ):
        return "stale"
    if binding.missing:
        return "lacks data"
    return next((state for state in ("failed", "pending") if state in states), "done")


def _job(store: Store, key: str) -> Facts:
    folder, state = store.folder(key), store.state(key)
    paths = {
        "weights": folder / WEIGHTS,
        "checkpoint": folder / CHECKPOINT,
        "log": folder / LOG,
        "folder": folder,
    }
    return {
        "key": key,
        "state": state if folder.exists() else "not in this store",
        **(store.record(key).model_dump(mode="json") if state == "done" else {}),
        "failure": store.failure(key) if state == "failed" else None,
        **{name: str(path) if path.exists() else None for name, path in paths.items()},
    }
