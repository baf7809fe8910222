"""A run with every choice made: its model, data, recipe and options in one profile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import MODULE_ADAPTER, Catalog, builtin_folder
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
from segrepro.catalog.hooks import with_hook_files
from segrepro.catalog.identity import dataset_identity, model_identity
from segrepro.catalog.models import ModelSpec, parameter_names, specify
from segrepro.catalog.papers import Paper
from segrepro.catalog.settings import (
    EVALUATION,
    NO_SETTINGS,
    PRECISION,
    SEGMENTERS_ONLY,
    TRAINING,
    Names,
    RunOptions,
    Settings,
    names,
)
from segrepro.errors import InputError, unknown_name
from segrepro.files import digest

_FEWEST_STEPS = 200
_NEW_LAYERS_LR_FACTOR = 5.0


@dataclass(frozen=True)
class Run:
    name: str
    model: ModelSpec
    proposes: bool
    dataset: DatasetDefinition
    split: SplitName | None
    recipe: Recipe | None
    evaluation: EvaluationOptions
    options: RunOptions
    deviations: tuple[str, ...] = ()
    model_deviations: tuple[str, ...] = ()
    parts: dict[str, "Run"] = field(default_factory=dict)
    proposals: "Run | None" = None
    start_from: "Run | None" = None
    requested: dict[str, Any] = field(default_factory=dict)
    """The profile and the command's settings that it was resolved under."""
    source: Path | None = field(default=None, compare=False)
    """Its model's definition."""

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
                "dataset": dataset_identity(self.dataset) | self.dataset.mean_rule,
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
        settings: Settings = NO_SETTINGS,
    ) -> None:
        self._catalog = catalog
        self._paper = paper
        self._profile = profile
        self._settings = settings
        self._source = paper.source if paper else None
        self._folder = paper.folder if paper else None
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

    def resolve(self, name: str, run: RunDefinition, model: ModelDefinition | None = None) -> Run:
        """`model` is the run's, where that has no file."""
        where = f"{self._source}, runs.{name}" if self._source else ""
        model = model or (self._paper.models.get(run.model) if self._paper else None)
        model = model or self._catalog.model(run.model, where, self._folder)
        self._check_own_settings(run, model, where)
        return self._resolve(
            name, run, model, where, (run.proposals and self.named(run.proposals, where)) or None
        )

    def dataset(self, name: str, where: str = "") -> DatasetDefinition:
        dataset = self._catalog.dataset(name, where, self._folder)
        if self._profile == "demo" and dataset.demo:
            return self._catalog.dataset(dataset.demo, f"{dataset.source}, demo")
        return dataset

    def _own_settings(self, run: RunDefinition) -> Settings:
        everywhere, here = run.set, run.profiles.get(self._profile, {})
        return Settings.parse(everywhere, self._folder) | Settings.parse(here, self._folder)

    def _check_own_settings(self, run: RunDefinition, model: ModelDefinition, where: str) -> None:
        own, spec = self._own_settings(run), specify(self._catalog, model, self._profile)
        anywhere = EVALUATION | PRECISION | names("run", ["seed"])
        own.require_among(anywhere | TRAINING | parameter_names(spec), where)
        varied = [entry.path for entry in Settings.parse(dict.fromkeys(run.varied)).entries]
        for entry in (entry for entry in self._settings.entries if entry.path in varied):
            raise InputError(
                f'--set: the grid in {self._source} varies "{entry.key}". Change its list there.'
            )
        implied = {key: part for key, part in spec.parts.items() if key not in run.parts}
        trains = implied or _recipe_name(run, model)
        mine = anywhere | parameter_names(spec.model_copy(update={"parts": implied}))
        for entry in own.without(mine | TRAINING if trains else mine).entries:
            why = f"other runs train the parts. Set it in one of them: {', '.join(run.parts.values())}"
            raise InputError(
                f'{where}: "{entry.key}" would change nothing, since '
                f"{why if run.parts else 'it trains nothing'}."
            )

    def _resolve(
        self, name: str, run: RunDefinition, model: ModelDefinition, where: str, proposals: Run | None
    ) -> Run:
        own = self._own_settings(run)
        settings = own | self._settings
        # A run's own parameters are what sets its row apart, as in a trunk ablation, so they outrank --set.
        spec = specify(self._catalog, model, self._profile, self._settings | own)
        parts = self._parts(name, run, model, where)
        origin = f'run "{name}" with --set' if self._settings else where

        recipe = None
        if recipe_name := _recipe_name(run, model):
            base = self._catalog.recipe(recipe_name, self._profile, where, self._source)
            source = self._catalog.recipe_file(recipe_name)
            is_built_in = source and source.is_relative_to(builtin_folder() / "reproductions")
            if self._profile == "quick" and is_built_in and self.dataset(run.dataset, where).is_users_own:
                base = _for_own_data(base, spec, settings)
            # In a composed model, a pixel loss or a rotation is meant for the segmenter.
            unused = SEGMENTERS_ONLY if model.proposes else frozenset()
            fields = self._settings.without(unused).over_recipe(
                own.without(unused).over_recipe(base.model_dump())
            )
            factor = run.schedule_factor * settings.run_options(origin).schedule_factor
            recipe = validated(Recipe, fields, origin).stretched(factor)
            beside = [path.parent for path in (source, model.source) if path]
            if (recipe.colour_jitter or recipe.hue_jitter) and model.modality == "hha":
                raise InputError(f"{where or name}: HHA images have no colours. Leave out the colour jitter.")
            recipe = with_hook_files(recipe, [self._folder, *beside, Path.cwd()])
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
            evaluation=settings.evaluation_options(origin),
            options=settings.run_options(origin),
            deviations=run.deviations,
            model_deviations=model.deviations,
            parts=parts,
            proposals=proposals if crops_proposals else None,
            start_from=self.named(run.start_from, where) if run.start_from else None,
            requested={"profile": self._profile, "settings": self._settings.as_dict()},
            source=model.source,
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


def _for_own_data(recipe: Recipe, model: ModelSpec, settings: Settings) -> Recipe:
    """The quick recipes suit a pretrained trunk and thousands of images. A user may have neither."""
    changes: dict[str, float] = {"steps": recipe.steps or _FEWEST_STEPS}
    # A network that is handed over as an object may have been trained already.
    written = model.adapter == MODULE_ADAPTER and model.parameters.get("code_path")
    from_scratch = written and not (model.weights or model.parameters.get("trunk"))
    if from_scratch and recipe.head_lr_factor == 1 and not settings.only(names("recipe", ["lr"])):
        changes["head_lr_factor"] = _NEW_LAYERS_LR_FACTOR
    return recipe.model_copy(update=changes)


def _recipe_name(run: RunDefinition, model: ModelDefinition) -> str:
    return model.own_recipe() if run.recipe is None else run.recipe


def require_effect(settings: Settings, runs: Sequence[Run], accepted: Names) -> None:
    """Refuse a setting that would change none of these runs. `accepted` is what the command takes."""
    stages = [stage for run in runs for stage in run.stages()]
    settings.require_among(accepted | parameter_names(*(stage.model for stage in stages)))
    recipes = [stage.recipe for stage in stages if stage.recipe]
    cropping = names("recipe", ["region_min_iou", "region_max_aspect", "region_margin", "whole_image_share"])
    for entry in settings.entries:
        alone = Settings((entry,))
        parameters = [
            stage.model.parameters for stage in stages if entry.is_among(parameter_names(stage.model))
        ]
        if any(alone.over("model", each) == each for each in parameters):
            continue
        if parameters and not entry.is_among(accepted):
            why = "each of these runs sets it for itself"
        elif entry.is_among(TRAINING) and not recipes:
            why = "none of these runs trains"
        elif entry.is_among(SEGMENTERS_ONLY) and all(stage.proposes for stage in stages if stage.recipe):
            why = "these runs train on boxes alone"
        elif entry.is_among(cropping) and all(recipe.regions == "image" for recipe in recipes):
            why = "these runs train on whole images. Set `regions` too"
        else:
            continue
        raise InputError(f'--set: "{entry.key}" would change nothing, since {why}.')
