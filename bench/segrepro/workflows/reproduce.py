"""`reproduce` and `report`: run what some tables lack, and write their reports from the store."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from segrepro.catalog.papers import Paper
from segrepro.catalog.staleness import standing
from segrepro.catalog.targets import Target
from segrepro.errors import MissingDataError, NotComparableError, SegreproError
from segrepro.execution.damage import remove_abandoned_drafts, set_aside_damaged_results
from segrepro.execution.execute import execute, prepared
from segrepro.execution.run_job import noticing_full_disk
from segrepro.files import digest
from segrepro.progress import say
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.report import Summary, guard_reports, write_reports
from segrepro.reporting.server import record_server_result
from segrepro.store.locks import locked
from segrepro.store.results import Binding
from segrepro.store.runs import bound_run
from segrepro.workflows.plan import Plan, command_line, make_plan, read_targets
from segrepro.workflows.request import Location, Request


def reproduce(
    *names: Location,
    rows: str | Iterable[str] = (),
    seeds: int = 1,
    out: Location | None = None,
    fresh: bool = False,
    strict: bool = True,
    **options: Any,
) -> Summary:
    """Plan, run what is missing, and write the reports. With no names, of every paper.

    A name is a paper, one of its tables or figures (`holistic:table6`), or a study's TOML file. `options`
    are the command's, and those of `--set`. If a job fails or some data is missing, the reports are still
    written; then that is raised, or without `strict` is left in the result's `shortfall`.
    """
    request, targets = read_targets(names, rows, options | {"fresh": fresh})
    set_aside_damaged_results(request.store)
    plan = make_plan(request, targets, seeds, command_line(request, names, rows, seeds))
    missing, store = plan.explain_missing(), request.store
    if missing and not _anything_can_run(plan, targets):
        raise MissingDataError(f"Nothing that was asked for can run.\n{missing}")
    papers = {target.paper.name: target.paper for target in targets}
    places = [_placed(request, papers[new.paper], new, seeds) for new in plan.bindings]
    variants = [bindings[-1] for bindings in places if bindings and bindings[-1].variant]
    folder = _folder(request, out, variants)
    guard_reports(Outcomes(request.catalog, store, request.profile), list(papers.values()), folder)
    with prepared(plan.jobs, store, request.resources, fresh) as reused:
        for binding in chain.from_iterable(places):
            store.bind(binding)
        failures = execute(plan.jobs, store, request.resources)
        # One at a time, so that a report from before another command finished never replaces a later one.
        with noticing_full_disk(folder), locked(store.root / "reports.lock"):
            remove_abandoned_drafts(folder, "", "*/")
            outcomes = Outcomes(request.catalog, store, request.profile, variants)
            summary = write_reports(outcomes, list(papers.values()), folder)
    if variants:
        say("The store's whole results stay as they were. `report` with the same --set shows these again.")

    shortfall = NotComparableError(f"Some rows are marked missing.\n{missing}") if missing else None
    lines = [f"  {plan.jobs[key].kind} {plan.jobs[key].label}: {error}" for key, error in failures.items()]
    fault = (
        SegreproError("\n".join([f"{len(lines)} of {len(plan.jobs)} jobs failed.", *lines]))
        if lines
        else shortfall
    )
    if fault and strict:
        raise fault
    return replace(summary, targets=targets, reused=reused, shortfall=fault)


def report(
    *names: Location,
    out: Location | None = None,
    server_results: Mapping[str, Location] | None = None,
    **options: Any,
) -> Summary:
    """Write the reports from the store alone. Settings choose the results that were made under them."""
    data = options.pop("data", None)  # it only chooses the profile, so it need not be there
    request, targets = read_targets(
        names, (), options | {"profile": options.get("profile") or (data and "paper")}
    )
    store, settings = request.store, request.settings.as_dict()
    asked = [
        each for each in store.bindings() if each.profile == request.profile and each.settings == settings
    ]
    if settings and not asked:
        raise NotComparableError(
            f"{store.root} has no {request.profile} run with these settings. See `runs list`."
        )
    main = {(each.paper, each.run) for each in asked if not each.variant}
    asked.sort(key=lambda each: (not each.trial, len(each.evaluations)))
    fullest = {(each.paper, each.run): each for each in asked if settings}
    variants = [each for run, each in fullest.items() if run not in main]
    outcomes = Outcomes(request.catalog, store, request.profile, variants)
    outcomes.require_some(targets)
    papers = [target.paper for target in targets]
    for row, file in (server_results or {}).items():
        record_server_result(outcomes, papers, row, Path(file))
    # With no target named, a paper that was never run is left out.
    papers = [paper for paper in papers if names or paper.name in outcomes.papers()]
    folder = _folder(request, out, variants)
    guard_reports(outcomes, papers, folder)
    return replace(write_reports(outcomes, papers, folder), targets=targets)


def _folder(request: Request, out: Location | None, variants: Sequence[Binding]) -> Path:
    return Path(out or Path("reports", "+".join([request.profile, *(each.variant for each in variants[:1])])))


def _anything_can_run(plan: Plan, targets: Sequence[Target]) -> bool:
    """Whether any job can run. Sizes need no data, but count only if every table has some."""
    exhibits = [target.paper.exhibits()[name] for target in targets for name in target.exhibits]
    all_sized = all(any(need.scorer == "size" for need in needs) for needs in exhibits)
    return all_sized or any(binding.evaluations for binding in plan.bindings)


def _placed(request: Request, paper: Paper, new: Binding, seeds: int) -> list[Binding]:
    """The bindings to write, the new one last.

    A run's main binding is its most complete result, and others are kept as variants. A whole run outranks
    a trial, and the run as it is defined outranks one under `--set`.
    """
    earlier = request.store.binding(new.profile, new.paper, new.run)
    if earlier is None:
        return [new]
    held, only_a_size = bound_run(request.store, earlier), not (earlier.evaluations or earlier.missing)
    if not (held.holds_work or only_a_size):
        return [new]
    is_stale = standing(request.catalog, paper, earlier, request.store) == "stale"
    adds_no_settings = new.settings in ({}, earlier.settings)
    if new.missing:  # a result, perhaps imported, still stands on a machine without its data
        return [new] if is_stale else []
    if set(new.evaluations) < set(earlier.evaluations):
        keeps_every_seed = seeds == 1 and adds_no_settings and not held.absent and not request.fresh
        return [] if keeps_every_seed else [_as_variant(new)]
    if adds_no_settings and set(earlier.evaluations) <= set(new.evaluations):
        return [new]
    if (new.trial and not earlier.trial) or (
        new.settings and not (earlier.settings or earlier.trial or is_stale)
    ):
        return [_as_variant(new)]
    return [new] if earlier.trial or earlier.settings == new.settings else [_as_variant(earlier), new]


def _as_variant(binding: Binding) -> Binding:
    """Only a result with the same settings and as many seeds takes its place."""
    kind = [binding.settings, binding.trial, len(binding.evaluations)]
    return binding.model_copy(update={"variant": digest(kind)[:6]})
