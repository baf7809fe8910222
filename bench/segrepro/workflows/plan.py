"""`plan`: the jobs behind some tables, and what a reproduction would do with them."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import fspath
from pathlib import Path
from typing import Any

from segrepro.cards import GIB, Card, driver_fault
from segrepro.catalog.advice import SMALLER_IMAGE, SMALLER_VIEW, smaller_step
from segrepro.catalog.papers import SIZE_MEASURES, Measure, Paper
from segrepro.catalog.runs import require_effect
from segrepro.catalog.settings import EVALUATION, PRECISION, TRAINING
from segrepro.catalog.targets import Target, select
from segrepro.execution.execute import pending
from segrepro.formatting import in_units
from segrepro.planning.bindings import Binder
from segrepro.planning.estimate import Estimator
from segrepro.planning.gpu_memory import Need
from segrepro.planning.jobs import Job
from segrepro.planning.planner import with_upstream
from segrepro.progress import duration
from segrepro.reporting.paper.layout import lay_out
from segrepro.store.results import Binding
from segrepro.table import Table
from segrepro.workflows.request import Location, Request, as_name, seed_count


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]
    """By key, each after those it needs."""
    bindings: list[Binding]

    def explain_missing(self) -> str:
        """The runs that cannot go ahead, under what they lack. Empty if all can."""
        runs: dict[str, list[str]] = {}
        for binding in self.bindings:
            if binding.missing:
                runs.setdefault(binding.missing, []).append(f"{binding.paper}:{binding.run}")
        return "\n".join(f"- {lack}\n  Needed by: {', '.join(names)}" for lack, names in runs.items())


def read_targets(
    names: Iterable[Location], rows: str | Iterable[str], options: dict[str, Any]
) -> tuple[Request, list[Target]]:
    """The request of `plan`, `reproduce` or `report`, with the default profile that suits its targets."""
    request = Request.parse(**options)
    named = [as_name(name, "Give each target as an argument of its own.") for name in names]
    targets = select(request.catalog, named, [rows] if isinstance(rows, str) else list(rows))
    return request.on_papers(target.paper for target in targets if named), targets


def make_plan(request: Request, targets: Sequence[Target], seeds: int = 1, command: str = "") -> Plan:
    binders = [
        (_binder(request, target.paper), dict.fromkeys(need.run for need in target.needs))
        for target in targets
    ]
    runs = [(binder, binder.resolver.named(name)) for binder, names in binders for name in names]
    require_effect(request.settings, [run for _, run in runs], TRAINING | EVALUATION | PRECISION)
    bindings = [binder.bind(run, seed_count(seeds), command) for binder, run in runs]
    keys = [key for binding in bindings for key in (*binding.evaluations, binding.size, binding.speed) if key]
    return Plan(with_upstream(request.planner.jobs, keys), bindings)


def command_line(request: Request, names: Iterable[Location], rows: str | Iterable[str], seeds: int) -> str:
    """The command that makes this request. Reports quote it, so a path outside this folder is cut short."""

    def shown(value: Any) -> str:
        if not isinstance(value, str | Path):
            return "none" if value is None else json.dumps(value, separators=(",", "="), default=str)
        path = Path(value)
        return path.name if path.is_absolute() or ".." in path.parts else str(value)

    options = {
        "--rows": [rows] if isinstance(rows, str) else rows,
        "--profile": filter(None, [request.chosen_profile]),
        "--data": map(shown, filter(None, [request.data])),
        "--catalog": map(shown, request.catalogs),
        "--set": (f"{key}={shown(value)}" for key, value in request.settings.as_dict().items()),
        "--seeds": [str(seeds)] if seeds > 1 else [],
    }
    words = [word for option, values in options.items() for value in values for word in (option, value)]
    partial = ["--allow-partial"] if request.allow_partial else []
    return shlex.join(["segrepro", "reproduce", *(shown(fspath(name)) for name in names), *words, *partial])


def _binder(request: Request, paper: Paper) -> Binder:
    layouts = lay_out(request.catalog, paper)  # a faulty table is refused now, and not after the training
    sized = {
        slot.row.size_of or slot.row.run or ""
        for layout in layouts
        for slot in layout.slots
        for column in slot.published.keys() & set(slot.columns) - set(layout.table.quoted_columns)
        if not slot.borrowed and Measure.named(column).kind in SIZE_MEASURES
    }
    published = any(layout.reproduces for layout in layouts)
    return Binder(
        request.catalog,
        request.planner,
        paper,
        request.profile,
        request.settings,
        published=published,
        published_sizes=sized,
    )


def plan(*names: Location, rows: str | Iterable[str] = (), seeds: int = 1, **options: Any) -> dict[str, Any]:
    """What `reproduce` would do with the same arguments, as `segrepro plan --json` prints it."""
    request, targets = read_targets(names, rows, options)
    planned, store, device = make_plan(request, targets, seeds), request.store, request.resources.device
    estimator = Estimator(store, device)
    waiting = pending(planned.jobs, store)
    seconds = {key: estimator.seconds(job) for key, job in waiting.items()}
    disk = {key: size for key, job in waiting.items() if (size := estimator.cache_bytes(job))}
    needs = {key: memory for key, job in waiting.items() if (memory := estimator.gpu_need(job))}
    bindings = {(binding.paper, binding.run): binding for binding in planned.bindings}
    listed = {}
    for target in targets:
        for exhibit in target.exhibits:
            for need in target.paper.exhibits()[exhibit]:
                if need in target.needs and need.scorer != "size":
                    binding = bindings[target.paper.name, need.run]
                    done = all(store.state(key) == "done" for key in binding.evaluations)
                    listed[target.paper.name, exhibit, need.label, need.run] = {
                        "target": f"{target.paper.name}:{exhibit}",
                        "row": need.label,
                        "run": need.run,
                        "state": "missing" if binding.missing else "done" if done else "can run",
                        "missing": binding.missing,
                        "stand_in": binding.stand_in,
                    }
    return {
        "profile": request.profile,
        "rows": list(listed.values()),
        "jobs": [
            {
                "key": key,
                "kind": job.kind,
                "job": job.label,
                "state": "pending" if key in waiting and store.state(key) == "done" else store.state(key),
                "seconds": seconds.get(key),
                "disk_bytes": disk.get(key),
                "gpu_gib": round(needs[key].gib, 1) if key in needs else None,
            }
            for key, job in planned.jobs.items()
        ],
        "seconds": sum(seconds.values()),
        "disk_bytes": sum(disk.values()),
        "calibrated": estimator.calibrated,
        "warnings": _warnings(device, estimator.card, [(waiting[key], need) for key, need in needs.items()]),
    }


def _warnings(device: str, card: Card | None, needs: list[tuple[Job, Need]]) -> list[str]:
    if device != "cpu" and (fault := driver_fault()):
        return [f"No job can use this machine's GPU, because {fault}."]
    if card is None:
        return []
    gib, name = card.memory_bytes / GIB, card.name
    return [
        f"{job.kind} {job.label} needs about {need.least_gib:.1f} GiB, and the {name} has {gib:.1f}. "
        + (
            smaller_step(job.recipe)
            if job.recipe
            else SMALLER_VIEW
            if job.kind == "features"
            else SMALLER_IMAGE
        )
        for job, need in needs
        if need.least_gib > gib
    ]


def describe(plan: dict[str, Any]) -> str:
    lacks = list(dict.fromkeys(row["missing"] for row in plan["rows"] if row["missing"]))
    rows = [(row["target"], row["row"], row["run"], row["state"], _note(row, lacks)) for row in plan["rows"]]
    jobs = [
        (
            job["kind"],
            job["job"],
            job["key"],
            job["state"],
            duration(job["seconds"]) if job["seconds"] else "",
            in_units(job["disk_bytes"]) if job["disk_bytes"] else "",
            f"{job['gpu_gib']} GiB" if job["gpu_gib"] else "",
        )
        for job in plan["jobs"]
    ]
    left = sum(job["seconds"] is not None for job in plan["jobs"])
    total = f"{left} of {len(jobs)} jobs to run in the {plan['profile']} profile"
    if left:
        basis = "at the speed of this store's finished jobs" if plan["calibrated"] else "at an assumed speed"
        total += f": about {duration(plan['seconds'])} on one device, {basis}"
    if plan["disk_bytes"]:
        total += f". Cached features will take about {in_units(plan['disk_bytes'])} of disk"
    sections = [
        Table(["Target", "Row", "Run", "State", "Note"], rows).text(borders=False),
        "\n".join(f"[{number}] {lack}" for number, lack in enumerate(lacks, start=1)),
        Table(["Job", "", "Key", "State", "Estimate", "Disk", "On a GPU"], jobs).text(borders=False)
        if jobs
        else "",
        f"{total}.",
        "\n".join(f"Warning: {warning}" for warning in plan["warnings"]),
    ]
    return "\n\n".join(filter(None, sections))


def _note(row: dict[str, Any], lacks: list[str]) -> str:
    if row["missing"]:
        return f"see [{lacks.index(row['missing']) + 1}]"
    return f"stand-in: {row['stand_in']}" if row["stand_in"] else ""
