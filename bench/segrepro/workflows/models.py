"""What MODEL_OR_RUN means: a run in the store, a weights file, or a model that is ready as it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrepro.adapters import onnx, transformers
from segrepro.adapters.support.build import build
from segrepro.adapters.support.trust import vouched
from segrepro.adapters.support.weights import load_weights, read_metadata
from segrepro.catalog.catalog import Catalog, anchored
from segrepro.catalog.definitions import validated
from segrepro.catalog.models import ModelSpec, specify
from segrepro.catalog.settings import for_model
from segrepro.errors import InputError, unknown_name
from segrepro.planning.bindings import Request
from segrepro.store.store import TRAINED_HERE, WEIGHTS


@dataclass(frozen=True)
class Reference:
    name: str
    spec: ModelSpec
    weights: Path | None = None
    key: str | None = None
    """Of the train job, for a run in the store."""
    classes: tuple[str, ...] | None = None

    def known_classes(self) -> tuple[str, ...]:
        """Those that it is known to predict before it is built."""
        stored = self.spec.weights and read_metadata(self.spec.weights)
        return tuple(
            self.classes or self.spec.parameters.get("class_names") or (stored or {}).get("classes", ())
        )

    def load(self, classes: int, *, pretrained: bool = True) -> Any:
        if self.classes and len(self.classes) != classes:
            raise InputError(
                f"{self.name} predicts {len(self.classes)} classes, not {classes}. "
                "Use it with the classes that it was trained on."
            )
        model = build(self.spec, classes, pretrained=pretrained and self.weights is None)
        if self.weights:
            load_weights(model, self.weights)
        return model


def is_model(catalog: Catalog, name: str) -> bool:
    return name in catalog.model_files or name.lower().endswith(".toml")


def specified(request: Request, name: str) -> Reference:
    """A catalog's or a TOML file's model, trained or not."""
    model, settings = request.catalog.model(name), for_model(anchored(request.settings, Path.cwd()))
    return Reference(model.name, specify(request.catalog, model, request.profile, settings))


def refer(request: Request, name: str, dataset: str = "") -> Reference:
    """Never random weights: a model that has none is an error. Its run on `dataset` comes first."""
    catalog, store = request.catalog, request.store
    if is_model(catalog, name):
        model = specified(request, name)
        if is_ready(catalog, name):
            return model
        runs = [run for run, key in store.names("train").items() if _trained(request, key) == model.name]
        runs = [run for run in runs if run == f"{model.name}-{dataset}"] or runs
        if len(runs) == 1:
            return refer_to_run(request, runs[0])
        advice = (
            f"Name one of its runs: {', '.join(runs)}." if runs else f"Run `segrepro train {name}` first."
        )
        raise InputError(f'Model "{model.name}" has no weights of its own. {advice}')
    path = Path(name)
    if path.suffix.lower() == ".onnx" or (path / transformers.CONFIG).is_file():
        return _exported(request, path)
    if path.is_file() or path.suffix in (".safetensors", ".pt", ".pth", ".ckpt"):
        return _from_weights(catalog, path.stem, path)
    try:
        return refer_to_run(request, name)
    except InputError:
        if path.is_dir():
            raise InputError(
                f"{name} is a folder that holds no model. Give the model first, or to score a folder of "
                f"masks, run `segrepro score {name} --dataset D`."
            ) from None
        known = [*catalog.model_files, *store.names("train")]
        if any(run.startswith(name) for run in [*store.names("train"), *store.keys()]):
            raise
        raise unknown_name("model or run", name, known, str(store.root)) from None


def refer_to_run(request: Request, name: str) -> Reference:
    key = request.store.find(name, "train")
    weights = request.store.folder(key) / WEIGHTS
    if not weights.exists():
        raise InputError(
            f"The run {name} has no weights here. Train it, or import an export made with --weights."
        )
    return _from_weights(request.catalog, Path(name).name, weights, key)


def _trained(request: Request, key: str) -> str | None:
    """The name of the model that a train job holds."""
    weights = request.store.folder(key) / WEIGHTS
    return (read_metadata(weights) or {})["model"]["name"] if weights.exists() else None


def is_ready(catalog: Catalog, name: str, beside: Path | None = None) -> bool:
    model = catalog.model(name, beside=beside)
    if model.weights or model.parameters.get("new_head"):
        return bool(model.weights)
    if model.parameters.get("path"):
        return True
    folder = model.source and model.source.parent
    return not model.own_recipe() and all(is_ready(catalog, part, folder) for part in model.parts.values())


def _exported(request: Request, path: Path) -> Reference:
    """An ONNX file or a folder from transformers, which needs no definition: `--set` gives its parameters."""
    parameters: dict[str, Any] = {"path": str(path.resolve()), "class_names": None}
    if path.is_dir():
        kind = transformers.read_settings(path / transformers.CONFIG).get("model_type")
        if kind not in transformers.ADAPTERS:
            raise unknown_name("model_type", str(kind), transformers.ADAPTERS, str(path))
        name, adapter = path.resolve().name, transformers.ADAPTERS[kind]
        parameters["preprocessor"] = None
    elif path.is_file():
        name, adapter = path.stem, f"{onnx.__name__}:Onnx"
        parameters |= dict.fromkeys(onnx.OPTIONS) | {"data_path": str(onnx.data_file(path.resolve()) or "")}
    else:
        raise InputError(f"No ONNX file at {path}. Check the path.")
    settings = for_model(anchored(request.settings, Path.cwd()))
    parameters = {key: settings.get(key, value) for key, value in parameters.items()}
    return Reference(name, ModelSpec(name=name, adapter=adapter, parameters=parameters))


def _from_weights(catalog: Catalog, name: str, path: Path, key: str | None = None) -> Reference:
    if not path.is_file():
        raise InputError(f"No weights at {path}. Check the path.")
    metadata = read_metadata(path)
    if not isinstance(metadata, dict) or not {"model", "classes"} <= metadata.keys():
        raise InputError(
            f"{path} does not say which model it belongs to. Name it in a model's TOML file, "
            "as docs/add-a-model.md shows."
        )
    spec = validated(ModelSpec, metadata["model"], path)
    if not (key and (path.parent / TRAINED_HERE).exists()):
        spec = vouched(catalog, spec, path)
    return Reference(name, spec.model_copy(update={"weights": None}), path, key, tuple(metadata["classes"]))
