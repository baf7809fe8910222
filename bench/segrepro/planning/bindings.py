"""The plan for some tables: their jobs, and which jobs fill which run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import Catalog, is_path_parameter
from segrepro.catalog.definitions import Profile, Recipe
from segrepro.catalog.deviations import deviations, network_deviations
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import Resolver, Run
from segrepro.catalog.settings import check_known, for_model
from segrepro.catalog.targets import Target
from segrepro.errors import InputError, MissingDataError
from segrepro.planning.jobs import Job
from segrepro.planning.planner import Planner, with_upstream
from segrepro.reporting.paper.layout import lay_out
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
        layouts = lay_out(request.catalog, paper)  # a faulty table is refused now, and not after the training
        self._published = any(layout.reproduces for layout in layouts)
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
        fields: dict[str, Any] = {"deviations": deviations(run, faithful, published=self._published)}
        if scorers - {"size"}:
            try:
                fields |= self._jobs(run, scorers - {"size"})
                fields["deviations"] += self._data_deviations(run)
                fields |= self._standing(run)
            except MissingDataError as error:
                fields = {"missing": str(error)}
        if "size" in scorers:
            fields |= self._size(run, faithful)
        return Binding(
            paper=self._paper.name,
            run=run.name,
            profile=self._request.profile,
            digest=run.digest(),
            settings=self._request.settings,
            command=self._request.command,
            **fields,
        )

    def _as_published(self, run: Run, settings: dict[str, Any] | None = None) -> Run:
        catalog = self._request.catalog
        try:
            return (Resolver(catalog, self._paper, "paper", settings) if settings else self._faithful).named(
                run.name
            )
        except InputError:  # a user's recipe need not have a paper form
            return Resolver(catalog, self._paper, self._request.profile, settings).named(run.name)

    def _size(self, run: Run, faithful: Run) -> dict[str, Any]:
        """Of the paper profile's network, under the same `--set` as the scores beside it."""
        changed = for_model(self._request.settings).items()
        settings = {f"model.{name}": value for name, value in changed if not is_path_parameter(name)}
        model = self._as_published(run, settings).model
        classes = faithful.dataset.classes or self._planner.dataset(faithful.dataset).classes
        return {
            "size": self._planner.size(model, len(classes)).key,
            "size_deviations": network_deviations(model, faithful.model, published=self._published),
        }

    def _jobs(self, run: Run, scorers: set[str]) -> dict[str, Any]:
        count = min(self._request.seeds, self._paper.runs[run.name].max_seeds or self._request.seeds)
        seeds = range(run.options.seed, run.options.seed + count)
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

    def _standing(self, run: Run) -> dict[str, Any]:
        scored = self._planner.split(run)
        if scored.generated:
            return {"stand_in": "generated data", "generated": True}
        subsets, cuts = [], ["the demo profile's narrow networks"] if self._request.profile == "demo" else []
        if (images := run.evaluation.max_images or len(scored)) < len(scored):
            cuts.append(f"scored on a subset of {images} images")
        elif scored.partial:
            subsets.append(f"scored on a subset of {len(scored)} images")
        unchanged = {stage.name: stage.recipe for stage in self._unchanged.named(run.name).stages()}
        for stage in run.stages():
            if stage.recipe:
                train = self._planner.split(stage, "train")
                if train.partial:
                    subsets.append(f"trained on a subset of {len(train)} images")
                if _is_shortened(stage.recipe, unchanged.get(stage.name) or stage.recipe, len(train)):
                    cuts.append(f"training shortened to {stage.recipe.total_steps(len(train))} steps")
        reasons = "; ".join(dict.fromkeys([*subsets, *cuts]))
        return {"stand_in": reasons or None, "only_a_subset": bool(subsets) and not cuts}


def _is_shortened(recipe: Recipe, unchanged: Recipe, images: int) -> bool:
    steps = recipe.total_steps(images)
    # Neither a larger holdout, nor rounding up to whole batches of another size, is a cut.
    full = unchanged.model_copy(update={"holdout": recipe.holdout}).scheduled_steps(images)
    fewer_samples = (steps + 1) * recipe.batch_size <= (full - 1) * unchanged.batch_size
    return fewer_samples or steps < recipe.scheduled_steps(images)
