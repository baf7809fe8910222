"""`plan`: what a reproduction would do, without doing it."""

from collections.abc import Sequence
from typing import Any

from segrepro.catalog.targets import select
from segrepro.execution.execute import pending
from segrepro.planning.bindings import Request, make_plan
from segrepro.planning.estimate import Estimator
from segrepro.progress import duration
from segrepro.table import Table


def outlook(request: Request, names: Sequence[str], rows: Sequence[str], device: str) -> dict[str, Any]:
    targets = select(request.catalog, names, rows)
    plan, store = make_plan(request, targets), request.store
    estimator = Estimator(store, device)
    seconds = {key: estimator.seconds(job) for key, job in pending(plan.jobs, store).items()}
    bindings = {(binding.paper, binding.run): binding for binding in plan.bindings}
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
                "state": store.state(key),
                "seconds": seconds.get(key),
            }
            for key, job in plan.jobs.items()
        ],
        "seconds": sum(seconds.values()),
        "calibrated": estimator.calibrated,
    }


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
        )
        for job in plan["jobs"]
    ]
    left = sum(job["seconds"] is not None for job in plan["jobs"])
    total = f"{left} of {len(jobs)} jobs to run in the {plan['profile']} profile"
    if left:
        basis = "at the speed of this store's finished jobs" if plan["calibrated"] else "at an assumed speed"
        total += f": about {duration(plan['seconds'])} on one device, {basis}"
    sections = [
        Table(["Target", "Row", "Run", "State", "Note"], rows).text(borders=False),
        "\n".join(f"[{number}] {lack}" for number, lack in enumerate(lacks, start=1)),
        Table(["Job", "", "Key", "State", "Estimate"], jobs).text(borders=False) if jobs else "",
        f"{total}.",
    ]
    return "\n\n".join(filter(None, sections))


def _note(row: dict[str, Any], lacks: list[str]) -> str:
    if row["missing"]:
        return f"see [{lacks.index(row['missing']) + 1}]"
    return f"stand-in: {row['stand_in']}" if row["stand_in"] else ""
