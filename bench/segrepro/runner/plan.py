"""The plan for some tables: their jobs, and which jobs fill which run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import Profile
from segrepro.catalog.deviations import deviations
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import Resolver, Run
from segrepro.catalog.settings import check_known
from segrepro.catalog.targets import Target
from segrepro.errors import InputError, MissingDataError
from segrepro.reporting.layout import lay_out
from segrepro.runner.jobs import Job
from segrepro.runner.planner import Planner, with_upstream
from segrepro.store.results import Binding
from segrepro.store.store import Store


@dataclass(frozen=True)
class Request:
    """The options that commands share."""

    store_folder: Path
    catalogs: Sequence[Path] = ()
    chosen_profile: Profile | None = None
    data: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    allow_partial: bool = False
    seeds: int = 1
    command: str = ""

    def __post_init__(self) -> None:
        if self.data is not None and not self.data.is_dir():
            raise MissingDataError(
                f"--data {self.data}: no such folder. Give the folder that holds the datasets, "
                f"or download one there with `segrepro data fetch NAME --data {self.data}`."
            )

    @property
    def profile(self) -> Profile:
        return self.chosen_profile or ("paper" if self.data else "demo")

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.catalogs)

    @cached_property
    def store(self) -> Store:
        return Store(self.store_folder)

    def planner(self) -> Planner:
        return Planner(self.store, self.data, self.allow_partial)


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]
    """By key, each after those it needs."""
    bindings: list[Binding]

    @property
    def missing(self) -> dict[str, list[str]]:
        """The runs that cannot go ahead, under what they lack."""
        runs: dict[str, list[str]] = {}
        for binding in self.bindings:
            if binding.missing:
                runs.setdefault(binding.missing, []).append(f"{binding.paper}:{binding.run}")
        return runs

    def explain_missing(self) -> str:
        return "\n".join(f"- {lack}\n  Needed by: {', '.join(runs)}" for lack, runs in self.missing.items())


def make_plan(request: Request, targets: Sequence[Target]) -> Plan:
    planner = request.planner()
    papers = [(_PaperPlan(request, planner, target.paper), target) for target in targets]
    runs = [(paper, paper.resolver.named(name)) for paper, target in papers for name in _run_names(target)]
    check_known(request.settings, [stage.model for _, run in runs for stage in run.stages()], "--set")
    bindings = [paper.bind(run) for paper, run in runs]
    keys = [key for binding in bindings for key in (*binding.evaluations, binding.size) if key]
    return Plan(with_upstream(planner.jobs, keys), bindings)


def _run_names(target: Target) -> list[str]:
    return list(dict.fromkeys(need.run for need in target.needs))


class _PaperPlan:
    def __init__(self, request: Request, planner: Planner, paper: Paper) -> None:
        lay_out(request.catalog, paper)  # a faulty table is refused now, and not after the training
        self._request = request
        self._planner = planner
        self._paper = paper
        self.resolver = Resolver(request.catalog, paper, request.profile, request.settings)
        self._unchanged = Resolver(request.catalog, paper, request.profile)
        self._faithful = Resolver(request.catalog, paper, "paper")
        # Scorers come from the whole paper, so that narrowing a command never changes a key.
        self._needs = [need for needs in paper.exhibits().values() for need in needs]

    def bind(self, run: Run) -> Binding:
        scorers = {need.scorer for need in self._needs if need.run == run.name}
        faithful = self._as_published(run)
        fields: dict[str, Any] = {"deviations": deviations(run, faithful)}
        if "size" in scorers:
            classes = faithful.dataset.classes or self._planner.dataset(faithful.dataset).classes
            fields["size"] = self._planner.size(faithful.model, len(classes)).key
        if scorers - {"size"}:
            try:
                fields |= self._jobs(run, scorers - {"size"})
                fields["deviations"] += self._data_deviations(run)
                fields["stand_in"] = self._stand_in(run)
                fields["generated"] = self._planner.split(run).generated
            except MissingDataError as error:
                fields = {"size": fields.get("size"), "missing": str(error)}
        return Binding(
            paper=self._paper.name,
            run=run.name,
            profile=self._request.profile,
            digest=run.digest(),
            settings=self._request.settings,
            command=self._request.command,
            **fields,
        )

    def _as_published(self, run: Run) -> Run:
        try:
            return self._faithful.named(run.name)
        except InputError:  # a user's recipe need not have a paper form
            return self._unchanged.named(run.name)

    def _jobs(self, run: Run, scorers: set[str]) -> dict[str, Any]:
        seeds = range(run.options.seed, run.options.seed + self._request.seeds)
        planned = [self._planner.train_and_evaluate(run, seed, scorers) for seed in seeds]
        evaluations = {job.key: job for job in planned}  # a ready model is the same under every seed
        chains = [with_upstream(self._planner.jobs, [key]) for key in evaluations]
        return {
            "evaluations": list(evaluations),
            "weights": [job.upstream["weights"] for job in evaluations.values() if "weights" in job.upstream],
            "trainings": [[key for key, job in chain.items() if job.recipe] for chain in chains],
        }

    def _data_deviations(self, run: Run) -> list[str]:
        found = []
        for stage in run.stages():
            if stage.recipe and (held := stage.recipe.held_out(len(self._planner.split(stage, "train")))):
                found.append(f"{held} training images are held out for the curve and never trained on")
        return list(dict.fromkeys(found))

    def _stand_in(self, run: Run) -> str | None:
        """Claims are judged on a stand-in only if each of its reasons is a "subset"."""
        scored = self._planner.split(run)
        if scored.generated:
            return "generated data"
        reasons = ["the demo profile's narrow networks"] if self._request.profile == "demo" else []
        images = min(len(scored), run.evaluation.max_images or len(scored))
        if scored.partial or images < len(scored):
            reasons.append(f"scored on a subset of {images} images")
        for stage, unchanged in zip(run.stages(), self._unchanged.named(run.name).stages(), strict=False):
            if stage.recipe and unchanged.recipe:
                train = self._planner.split(stage, "train")
                steps, full = (
                    stage.recipe.total_steps(len(train)),
                    unchanged.recipe.scheduled_steps(len(train)),
                )
                if train.partial:
                    reasons.append(f"trained on a subset of {len(train)} images")
                # Rounding up to whole batches must not make a changed batch size look like a cut.
                if (steps + 1) * stage.recipe.batch_size <= (full - 1) * unchanged.recipe.batch_size or (
                    steps < stage.recipe.scheduled_steps(len(train))
                ):
                    reasons.append(f"training shortened to {steps} steps")
        return "; ".join(dict.fromkeys(reasons)) or None
