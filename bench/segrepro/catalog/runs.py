"""A run with every choice made: its model, data, recipe and options in one profile."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segrepro.catalog import settings as sorting
from segrepro.catalog.catalog import Catalog, anchored
from segrepro.catalog.definitions import (
    DatasetDefinition,
    EvaluationOptions,
    ModelDefinition,
    Profile,
    Recipe,
    RunDefinition,
    SplitName,
    validated,
)
from segrepro.catalog.identity import dataset_identity, model_identity
from segrepro.catalog.models import ModelSpec, specify
from segrepro.catalog.papers import Paper
from segrepro.errors import InputError, unknown_name
from segrepro.files import digest
from segrepro.store.results import Binding


@dataclass(frozen=True)
class Run:
    name: str
    model: ModelSpec
    proposes: bool
    dataset: DatasetDefinition
    split: SplitName | None
    recipe: Recipe | None
    evaluation: EvaluationOptions
    options: sorting.RunOptions
    deviations: tuple[str, ...] = ()
    model_deviations: tuple[str, ...] = ()
    parts: dict[str, "Run"] = field(default_factory=dict)
    proposals: "Run | None" = None
    start_from: "Run | None" = None

    def upstream(self) -> dict[str, "Run"]:
        """The runs that this one builds on, by role."""
        roles = {f"parts.{key}": part for key, part in self.parts.items()}
        others = {"proposals": self.proposals, "start_from": self.start_from}
        return roles | {role: run for role, run in others.items() if run}

    def stages(self) -> Iterator["Run"]:
        """Every run behind this one, earliest first, and then itself. One may come twice."""
        for run in self.upstream().values():
            yield from run.stages()
        yield self

    def digest(self) -> str:
        """Changes with the definition. It reads no data or weights, so reports can check it."""
        return digest(
            {
                "model": model_identity(self.model, lambda path: path.name),
                "dataset": dataset_identity(self.dataset) | {"average": self.dataset.average},
                "split": self.split or self.dataset.report_split,
                "recipe": self.recipe and self.recipe.model_dump(exclude_defaults=True),
                "evaluation": self.evaluation.model_dump(exclude_defaults=True),
                "options": self.options.model_dump(exclude_defaults=True),
                "upstream": {role: run.digest() for role, run in self.upstream().items()},
            }
        )


class Resolver:
    """Resolves the runs of one paper, or a run that a command made up, in one profile."""

    def __init__(
        self,
        catalog: Catalog,
        paper: Paper | None,
        profile: Profile,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._catalog = catalog
        self._paper = paper
        self._profile = profile
        self._settings = anchored(dict(settings or {}), Path.cwd())
        self._source = paper.source if paper else None
        self._folder = self._source and (self._source if self._source.is_dir() else self._source.parent)
        self._resolved: dict[str, Run] = {}
        self._resolving: list[str] = []

    def named(self, name: str, where: str = "") -> Run:
        runs = self._paper.runs if self._paper else {}
        if name not in runs:
            raise unknown_name("run", name, runs, where)
        if name in self._resolving:
            raise InputError(f"{where}: runs depend on each other: {' → '.join([*self._resolving, name])}.")
        if name not in self._resolved:
            self._resolving.append(name)
            try:
                self._resolved[name] = self.resolve(name, runs[name])
            finally:
                self._resolving.pop()
        return self._resolved[name]

    def resolve(self, name: str, run: RunDefinition) -> Run:
        where = f"{self._source}, runs.{name}" if self._source else ""
        model = self._catalog.model(run.model, where, self._folder)
        self._check_own_settings(run, model, where)
        return self._resolve(
            name, run, model, where, (run.proposals and self.named(run.proposals, where)) or None
        )

    def dataset(self, name: str, where: str = "") -> DatasetDefinition:
        dataset = self._catalog.dataset(name, where, self._folder)
        if self._profile == "demo" and dataset.demo:
            return self._catalog.dataset(dataset.demo, f"{dataset.source}, demo")
        return dataset

    def _own_settings(self, run: RunDefinition) -> dict[str, Any]:
        return anchored(run.set | run.profiles.get(self._profile, {}), self._folder or Path.cwd())

    def _check_own_settings(self, run: RunDefinition, model: ModelDefinition, where: str) -> None:
        own, spec = self._own_settings(run), specify(self._catalog, model, self._profile)
        sorting.check_known(own, [spec], where)
        if not run.parts:
            return
        implied = {key: part for key, part in spec.parts.items() if key not in run.parts}
        scopes = ["evaluation", "run", *(["recipe"] if implied or _recipe_name(run, model) else [])]
        for key in sorted(own.keys() - sorting.known([spec.model_copy(update={"parts": implied})], scopes)):
            raise InputError(
                f'{where}: "{key}" would change nothing, since other runs train the parts. '
                f"Set it in one of them: {', '.join(run.parts.values())}."
            )

    def _resolve(
        self, name: str, run: RunDefinition, model: ModelDefinition, where: str, proposals: Run | None
    ) -> Run:
        own = self._own_settings(run)
        settings = own | self._settings
        # A run's own parameters are what sets its row apart, as in a trunk ablation, so they outrank --set.
        spec = specify(self._catalog, model, self._profile, sorting.for_model(self._settings | own))
        parts = self._parts(name, run, model, where)
        origin = f'run "{name}" with --set' if self._settings else where

        recipe = None
        if recipe_name := _recipe_name(run, model):
            base = self._catalog.recipe(recipe_name, self._profile, where, self._source)
            fields = sorting.over_recipe(sorting.over_recipe(base.model_dump(), own), self._settings)
            recipe = validated(Recipe, fields, origin).stretched(run.schedule_factor)
        crops_proposals = recipe is not None and recipe.regions == "proposals"
        if crops_proposals and proposals is None:
            raise InputError(
                f'{where or name}: recipe "{recipe_name}" trains on proposals. '
                'Name the run that makes them, as in proposals = "opn".'
            )
        return Run(
            name=name,
            model=spec.model_copy(update={"parts": {key: part.model for key, part in parts.items()}}),
            proposes=model.proposes,
            dataset=self.dataset(run.dataset, where),
            split=run.split,
            recipe=recipe,
            evaluation=validated(EvaluationOptions, sorting.for_scope(settings, "evaluation"), origin),
            options=validated(sorting.RunOptions, sorting.for_scope(settings, "run"), origin),
            deviations=run.deviations,
            model_deviations=model.deviations,
            parts=parts,
            proposals=proposals if crops_proposals else None,
            start_from=self.named(run.start_from, where) if run.start_from else None,
        )

    def _parts(self, name: str, run: RunDefinition, model: ModelDefinition, where: str) -> dict[str, Run]:
        for key in run.parts.keys() - model.parts.keys():
            raise unknown_name("part", key, model.parts, where)
        parts: dict[str, Run] = {}
        for key, part_name in model.parts.items():
            if key in run.parts:
                parts[key] = self.named(run.parts[key], where)
                continue
            part = self._catalog.model(
                part_name, f"{model.source}, parts", model.source and model.source.parent
            )
            implied = RunDefinition(
                model=part_name,
                dataset=run.dataset,
                recipe=model.part_recipes.get(key),
                set=run.set,
                profiles=run.profiles,
                schedule_factor=1 if part.proposes else run.schedule_factor,
            )
            proposer = next((earlier for earlier in parts.values() if earlier.proposes), None)
            parts[key] = self._resolve(f"{name}.{key}", implied, part, where, proposer)
        return parts


def _recipe_name(run: RunDefinition, model: ModelDefinition) -> str:
    return model.own_recipe() if run.recipe is None else run.recipe


def is_current(catalog: Catalog, paper: Paper, binding: Binding) -> bool:
    """Whether the run is still defined as it was when it was bound to its jobs."""
    try:
        resolver = Resolver(catalog, paper, binding.profile, binding.settings)  # type: ignore[arg-type]
        return resolver.named(binding.run).digest() == binding.digest
    except InputError:
        return False
