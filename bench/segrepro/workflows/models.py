"""What MODEL_OR_RUN means: a run in the store, a weights file, or a model that is ready as it is."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segrepro.adapters import onnx, transformers
from segrepro.adapters.support.build import build
from segrepro.adapters.support.trust import restrict_to_catalog
from segrepro.adapters.support.weights import load_weights, read_metadata
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import DatasetDefinition, validated
from segrepro.catalog.models import ModelSpec, parameter_names, specify, with_settings
from segrepro.catalog.settings import EVALUATION, PRECISION, TRAINING, Names
from segrepro.errors import InputError
from segrepro.progress import say
from segrepro.store.run_result import RunResult
from segrepro.store.runs import find_run, find_runs, unknown_run
from segrepro.store.store import TRAINED_HERE, WEIGHTS
from segrepro.workflows.matching import matching_run
from segrepro.workflows.model_files import with_todays_paths
from segrepro.workflows.request import Location, Request, as_name

ModelOrRun = Location | RunResult

_GIVE_A_RUN = "Give the run that `segrepro.train` returned, or a model's TOML file."


@dataclass(frozen=True)
class Model:
    """All that it takes to build a model. Of a run with several seeds, it is the first."""

    name: str
    spec: ModelSpec
    weights: Path | None = None
    run: RunResult | None = None
    classes: tuple[str, ...] | None = None

    @property
    def key(self) -> str | None:
        """The key of its train job, for a run in the store."""
        return self.run.key if self.run else None

    def by_seed(self) -> list["Model"]:
        return (
            [replace(self, weights=seed.weights[0], run=seed) for seed in self.run.by_seed()]
            if self.run
            else [self]
        )

    def first_seed(self) -> "Model":
        """The first seed's model, with a notice if there are others."""
        first, *others = self.by_seed()
        if others and first.run:
            say(f"Of {1 + len(others)} seeds, using {first.run.name}. Name another to use it instead.")
        return first

    def known_classes(self) -> tuple[str, ...]:
        """The class names that the model is known to predict, before it is built."""
        stored = self.spec.weights and read_metadata(self.spec.weights)
        known = self.classes or self.spec.parameters.get("class_names") or (stored or {}).get("classes", ())
        if not known and self.spec.adapter.startswith(f"{transformers.__name__}:"):
            return transformers.source_classes(self.spec.parameters)
        return tuple(known)

    def require_classes(self, count: int, owner: str = "") -> None:
        if self.classes and len(self.classes) != count:
            other = f"and {owner} has {count}" if owner else f"not {count}"
            raise InputError(
                f"{self.name} predicts {len(self.classes)} classes, {other}. Use it on data with the "
                "classes that it was trained on, under the same --profile and --data."
            )

    def load(self, classes: int, *, pretrained: bool = True) -> Any:
        self.require_classes(classes)
        model = build(self.spec, classes, pretrained=pretrained and self.weights is None)
        if self.weights:
            load_weights(model, self.weights)
        return model


def resolve_model(
    request: Request,
    model: ModelOrRun,
    dataset: DatasetDefinition | None = None,
    accepted: Names = EVALUATION | PRECISION,
) -> Model:
    """The model that a name means. One that needs training means its run on `dataset`.

    `accepted` are the settings that the caller will use. Others may only set the parameters of a model
    that is ready as it is, or say which of a model's runs is meant.
    """
    name = model.name if isinstance(model, RunResult) else as_name(model, _GIVE_A_RUN)
    path, settings = Path(name), request.settings
    if isinstance(model, RunResult) or (path.name == WEIGHTS and find_runs(request.store, name)):
        found = from_run(request, find_run(request.store, model if isinstance(model, RunResult) else name))
    elif is_model(request.catalog, name):
        found = untrained(request, name)
        if not is_ready(request.catalog, name):
            settings.require_among(accepted | TRAINING | parameter_names(found.spec))
            run = matching_run(request, name, dataset, settings.without(accepted))
            return from_run(request, run, found.spec)
    elif path.suffix.lower() == ".onnx" or (path / transformers.CONFIG).is_file():
        found = _exported(request, path)
    elif path.is_file() or path.suffix in (".safetensors", ".pt", ".pth", ".ckpt"):
        stored, classes = _stored_definition(path)
        found = Model(path.stem, restrict_to_catalog(request.catalog, stored, path), path, classes=classes)
    elif find_runs(request.store, name, request.chosen_profile):
        found = from_run(request, find_run(request.store, name, request.chosen_profile))
    elif path.is_dir():
        raise InputError(
            f"{name} is a folder that holds no model. Give the model first, or to score a folder of "
            f"masks, run `segrepro score {name} --dataset D`."
        )
    else:
        raise unknown_run(request.store, name, "model or run", request.catalog.model_files)
    own = parameter_names(found.spec)
    for entry in settings.without(accepted).only(own).entries if found.weights else ():
        raise InputError(f'--set: {found.name} is trained, so its "{entry.key}" is settled. Leave it out.')
    settings.require_among(accepted | own)
    return found


def is_model(catalog: Catalog, name: str) -> bool:
    return name in catalog.model_files or name.lower().endswith(".toml")


def is_ready(catalog: Catalog, name: str, beside: Path | None = None) -> bool:
    """Whether a definition can predict without being trained."""
    model = catalog.model(name, beside=beside)
    if model.weights or model.parameters.get("new_head"):
        return bool(model.weights)
    if model.parameters.get("path"):
        return True
    folder = model.source and model.source.parent
    return not model.own_recipe() and all(is_ready(catalog, part, folder) for part in model.parts.values())


def untrained(request: Request, name: str) -> Model:
    """A catalog's or a TOML file's model, as its definition starts it."""
    model = request.catalog.model(name)
    return Model(model.name, specify(request.catalog, model, request.profile, request.settings))


def from_run(request: Request, run: RunResult, definition: ModelSpec | None = None) -> Model:
    """A run's trained model. `definition` is today's form of it, where the user named that."""
    if not run.weights:
        raise InputError(f"The run {run.name} trained nothing. Name its model instead.")
    if not all(run.store.state(key) == "done" for key in run.binding.weights):
        raise InputError(f"The run {run.name} has not finished training. Run its command again to go on.")
    if not all(path.exists() for path in run.weights):
        raise InputError(
            f"The run {run.name} has no weights here. Train it, or import an export made with --weights."
        )
    path = run.weights[0]
    spec, classes = _stored_definition(path)
    if definition or (path.parent / TRAINED_HERE).exists():
        spec = with_todays_paths(spec, run, definition)
    else:
        spec = restrict_to_catalog(request.catalog, spec, path)
    if definition is None and spec.name in request.catalog.model_files:
        definition = untrained(request, spec.name).spec
    if definition and definition.adapter == spec.adapter:
        spec = spec.model_copy(update={"version": definition.version})  # today's code will run
    return Model(run.name, spec, path, run, classes)


def _stored_definition(path: Path) -> tuple[ModelSpec, tuple[str, ...]]:
    if not path.is_file():
        raise InputError(f"No weights at {path}. Check the path.")
    metadata = read_metadata(path)
    if not isinstance(metadata, dict) or not {"model", "classes"} <= metadata.keys():
        raise InputError(
            f"{path} does not say which model it belongs to. Name it in a model's TOML file, "
            "as docs/add-a-model.md shows."
        )
    spec = validated(ModelSpec, metadata["model"], path)
    return spec.model_copy(update={"weights": None}), tuple(metadata["classes"])


def _exported(request: Request, path: Path) -> Model:
    """An ONNX file or a folder from transformers, which needs no definition: `--set` gives its parameters."""
    parameters: dict[str, Any] = {"path": str(path.resolve()), "class_names": None}
    if path.is_dir():
        kind = transformers.read_settings(path / transformers.CONFIG).get("model_type")
        name, adapter = path.resolve().name, transformers.adapter_for(str(kind), str(path))
        parameters["preprocessor"] = None
    elif path.is_file():
        name, adapter = path.stem, f"{onnx.__name__}:Onnx"
        parameters["data_path"] = str(onnx.data_file(path.resolve()) or "")
    else:
        raise InputError(f"No ONNX file at {path}. Check the path.")
    return Model(
        name,
        ModelSpec(
            name=name, adapter=adapter, parameters=with_settings(adapter, parameters, request.settings)
        ),
    )
