"""`reproduce`: plan, run what is missing, and write the reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from segrepro.catalog.targets import Target, select
from segrepro.errors import MissingDataError, NotComparableError, SegreproError
from segrepro.execution.damage import remove_abandoned_drafts
from segrepro.execution.execute import execute, prepared
from segrepro.execution.run_job import Resources, noticing_full_disk
from segrepro.planning.bindings import Plan, Request, make_plan
from segrepro.reporting.report import Summary, guard_reports, write_reports
from segrepro.store.locks import locked
from segrepro.store.results import Binding
from segrepro.store.store import Store


@dataclass(frozen=True)
class Reproduction:
    targets: list[Target]
    summary: Summary
    shortfall: SegreproError | None
    """Why some cells that were asked for are empty. The reports are written all the same."""


def reproduce(
    request: Request, names: Sequence[str], rows: Sequence[str], resources: Resources, out: Path
) -> Reproduction:
    targets = select(request.catalog, names, rows)
    papers = [target.paper for target in targets]
    guard_reports(request.catalog, request.store, papers, request.profile, out)
    plan = make_plan(request, targets)
    if plan.missing and not _anything_can_run(plan, targets):
        raise MissingDataError(f"Nothing that was asked for can run.\n{plan.explain_missing()}")
    with prepared(plan.jobs, request.store, resources):
        for binding in plan.bindings:
            if not _would_hide_a_result(binding, request.store):
                request.store.bind(binding)
        failures = execute(plan.jobs, request.store, resources)
        # One at a time, so that a report from before another command finished never replaces a later one.
        with noticing_full_disk(out), locked(request.store.root / "reports.lock"):
            remove_abandoned_drafts(out, "", "*/")
            summary = write_reports(request.catalog, request.store, papers, request.profile, out)

    shortfall = None
    if failures:
        lines = [
            f"  {plan.jobs[key].kind} {plan.jobs[key].label}: {error}" for key, error in failures.items()
        ]
        shortfall = SegreproError("\n".join([f"{len(failures)} of {len(plan.jobs)} jobs failed.", *lines]))
    elif plan.missing:
        shortfall = NotComparableError(f"Some rows are marked missing.\n{plan.explain_missing()}")
    return Reproduction(targets, summary, shortfall)


def _anything_can_run(plan: Plan, targets: Sequence[Target]) -> bool:
    """Sizes need no data, but count only when every table asked for has some."""
    exhibits = [target.paper.exhibits()[name] for target in targets for name in target.exhibits]
    all_sized = all(any(need.scorer == "size" for need in needs) for needs in exhibits)
    return all_sized or any(binding.evaluations for binding in plan.bindings)


def _would_hide_a_result(binding: Binding, store: Store) -> bool:
    """A whole result, perhaps imported from a colleague, still stands on a machine without its data."""
    earlier = store.binding(binding.profile, binding.paper, binding.run)
    if not binding.missing or earlier is None or earlier.stand_in or earlier.digest != binding.digest:
        return False
    return bool(earlier.evaluations) and all(store.state(key) == "done" for key in earlier.evaluations)
