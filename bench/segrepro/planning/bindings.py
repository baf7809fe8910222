"""Binds each run of a paper to its jobs, and records how it stands beside the paper."""

from collections.abc import Collection
from typing import Any

from segrepro.catalog.catalog import Catalog, is_path_parameter
from segrepro.catalog.definitions import Profile
from segrepro.catalog.deviations import deviations, network_deviations
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import Resolver, Run
from segrepro.catalog.settings import NO_SETTINGS, Settings, names
from segrepro.catalog.staleness import code_digest, own_definitions
from segrepro.errors import InputError, MissingDataError
from segrepro.planning.planner import Planner, with_upstream
from segrepro.store.results import Binding


class Binder:
    """Binds a paper's runs. It may quote numbers (`published`), some of them runs' sizes."""

    def __init__(
        self,
        catalog: Catalog,
        planner: Planner,
        paper: Paper,
        profile: Profile,
        settings: Settings,
        *,
        published: bool,
        published_sizes: Collection[str],
    ) -> None:
        self._catalog, self._planner, self._paper = catalog, planner, paper
        self._profile, self._settings = profile, settings
        self._published, self._published_sizes = published, published_sizes
        self.resolver = Resolver(catalog, paper, profile, settings)
        self._unchanged = Resolver(catalog, paper, profile)
        # Scorers come from the whole paper, so that narrowing a command never changes a key.
        self._needs = [need for needs in paper.exhibits().values() for need in needs]

    def bind(self, run: Run, seeds: int, command: str) -> Binding:
        scorers = {need.scorer for need in self._needs if need.run == run.name}
        faithful = self._as_published(run)
        fields: dict[str, Any] = {"deviations": deviations(run, faithful, published=self._published)}
        if scorers - {"size"}:
            try:
                fields |= self._jobs(run, scorers - {"size", "speed"}, seeds)
                if "speed" in scorers:
                    weights = next(iter(fields["weights"]), None)
                    fields["speed"] = self._planner.speed(run, weights, self._paper.timing).key
                fields["deviations"] += self._data_deviations(run)
                fields |= self._standing(run)
            except MissingDataError as error:
                fields = {"missing": str(error)}
        if "size" in scorers:
            fields |= self._size(run, faithful)
        return Binding(
            paper=self._paper.name,
            run=run.name,
            profile=self._profile,
            digest=run.digest(),
            code=code_digest(run),
            own_definitions=own_definitions(self._catalog, self._paper, run),
            settings=self._settings.as_dict(),
            command=command,
            **fields,
        )

    def _as_published(self, run: Run, settings: Settings = NO_SETTINGS) -> Run:
        try:
            return Resolver(self._catalog, self._paper, "paper", settings).named(run.name)
        except InputError:  # a user's recipe need not have a paper form
            return Resolver(self._catalog, self._paper, self._profile, settings).named(run.name)

    def _size(self, run: Run, faithful: Run) -> dict[str, Any]:
        """The job that counts the scored network. A size that the paper publishes is of its own network,
        which needs no data, under the same `--set`."""
        if run.name not in self._published_sizes and (run.model, run.dataset) != (
            faithful.model,
            faithful.dataset,
        ):
            classes = run.dataset.classes or self._planner.dataset(run.dataset).classes
            return {"size": self._planner.size(run.model, len(classes)).key, "full_width": False}
        sized = (
            name for each in run.model.with_parts() for name in each.parameters if not is_path_parameter(name)
        )
        model = self._as_published(run, self._settings.only(names("model", sized))).model
        classes = faithful.dataset.classes or self._planner.dataset(faithful.dataset).classes
        return {
            "size": self._planner.size(model, len(classes)).key,
            "size_deviations": network_deviations(model, faithful.model, published=self._published),
        }

    def _jobs(self, run: Run, scorers: set[str], asked: int) -> dict[str, Any]:
        definition = self._paper.runs[run.name]
        asked = max(asked, definition.seeds)
        count = min(asked, definition.max_seeds or asked)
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
        scored, subsets, cuts = self._planner.split(run), [], []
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
                if stage.recipe.is_shorter_than(unchanged.get(stage.name) or stage.recipe, len(train)):
                    cuts.append(f"training shortened to {stage.recipe.total_steps(len(train))} steps")
        trial = {"trial": bool(cuts or (subsets and not run.dataset.partial))}
        if scored.generated:
            return trial | {"stand_in": "generated data", "generated": True}
        if self._profile == "demo":
            cuts.insert(0, "the demo profile's narrow networks")
        reasons = "; ".join(dict.fromkeys([*subsets, *cuts]))
        return trial | {"stand_in": reasons or None, "only_a_subset": bool(subsets) and not cuts}
