"""The result of each run of some papers, in one profile."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.papers import Paper
from segrepro.catalog.staleness import standing
from segrepro.catalog.targets import Target
from segrepro.errors import NotComparableError
from segrepro.store.portable import portable
from segrepro.store.results import Binding
from segrepro.store.run_result import Absent, RunResult
from segrepro.store.runs import bound_run
from segrepro.store.store import Store

EARLIER_DEFINITION = "It ran under an earlier definition, which `reproduce` would now run again."


class Outcomes:
    """`variants` are bindings to show in place of their runs' main ones."""

    def __init__(
        self, catalog: Catalog, store: Store, profile: str, variants: Iterable[Binding] = ()
    ) -> None:
        self.catalog, self.store, self.profile = catalog, store, profile
        self.defining: dict[str, Paper] = {}
        """The paper of each run that has been asked for, by name."""
        self._variants = {(each.paper, each.run): each for each in variants}
        self._found: dict[tuple[str, str], RunResult] = {}

    def of(self, paper: Paper, run: str) -> RunResult:
        if (paper.name, run) not in self._found:
            self.defining[paper.name] = paper
            self._found[paper.name, run] = self._load(paper, run)
        return self._found[paper.name, run]

    def papers(self) -> set[str]:
        """The names of those with a run in this profile."""
        return {binding.paper for binding in self.store.bindings() if binding.profile == self.profile}

    def require_some(self, targets: Sequence[Target]) -> None:
        """Raise unless one of the runs asked for has finished or failed, and say where to look instead."""
        asked = {(target.paper.name, need.run): target.paper for target in targets for need in target.needs}
        found = [self.of(paper, run) for (_, run), paper in asked.items()]
        gaps = [run.absent for run in found if run.absent and isinstance(run.size, Absent)]
        if not found or len(gaps) < len(found) or any(gap.status == "failed" for gap in gaps):
            return
        bindings = self.store.bindings()
        others = sorted(
            {each.profile for each in bindings if (each.paper, each.run) in asked} - {self.profile}
        )
        strangers = sorted(self.papers() - {target.paper.name for target in targets})
        if others:
            fix = f"It has other profiles: add {' or '.join(f'--profile {other}' for other in others)}."
        elif strangers:
            fix = f"It has runs of {', '.join(strangers)}: name that paper, or its file, as the target."
        else:
            fix = "Run `segrepro reproduce` first, or choose another --store."
        reasons = "; ".join(sorted({gap.reason.partition(":")[0] for gap in gaps}))
        raise NotComparableError(
            f"{self.store.root} has nothing to report in the {self.profile} profile ({reasons}). {fix}"
        )

    def _load(self, paper: Paper, run: str) -> RunResult:
        binding = self._variants.get((paper.name, run)) or self.store.binding(self.profile, paper.name, run)
        state = binding and standing(self.catalog, paper, binding, self.store)
        if binding is None or state == "stale":
            reason = "stale: its definition or code has changed since it ran" if binding else "not run yet"
            blank = Binding(paper=paper.name, run=run, profile=self.profile, digest="")
            return replace(bound_run(self.store, blank), withheld=Absent("missing", reason))
        if state == "outdated":
            binding = binding.model_copy(update={"deviations": (EARLIER_DEFINITION, *binding.deviations)})
        return bound_run(self.store, portable(binding))
