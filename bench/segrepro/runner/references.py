"""What MODEL_OR_RUN means: a run in the store, a weights file, or a model that is ready as it is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrepro.adapters.build import build
from segrepro.adapters.weights import load_weights, read_metadata
from segrepro.catalog.catalog import Catalog, anchored
from segrepro.catalog.definitions import validated
from segrepro.catalog.models import ModelSpec, specify
from segrepro.catalog.settings import for_model
from segrepro.errors import InputError, unknown_name
from segrepro.runner.plan import Request
from segrepro.store.store import TRAINED_HERE, WEIGHTS

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")


@dataclass(frozen=True)
class Reference:
    name: str
    spec: ModelSpec
    weights: Path | None = None
    key: str | None = None
    """Of the train job, for a run in the store."""
    classes: tuple[str, ...] | None = None

    def load(self, classes: int) -> Any:
        model = build(self.spec, classes, pretrained=self.weights is None)
        if self.weights:
            load_weights(model, self.weights)
        return model


def is_model(catalog: Catalog, name: str) -> bool:
    return name in catalog.model_files or name.lower().endswith(".toml")


def refer(request: Request, name: str) -> Reference:
    """Never random weights: a model that has none is an error."""
    catalog, store = request.catalog, request.store
    if is_model(catalog, name):
        model = catalog.model(name)
        spec = specify(catalog, model, request.profile, for_model(anchored(request.settings, Path.cwd())))
        if _is_ready(catalog, name):
            return Reference(model.name, spec)
        runs = [run for run, key in store.names("train").items() if _trained(request, key) == model.name]
        if len(runs) == 1:
            return refer_to_run(request, runs[0])
        advice = (
            f"Name one of its runs: {', '.join(runs)}." if runs else f"Run `segrepro train {name}` first."
        )
        raise InputError(f'Model "{model.name}" has no weights of its own. {advice}')
    path = Path(name)
    if path.is_file() or path.suffix in (".safetensors", ".pt", ".pth", ".ckpt", ".onnx"):
        return _from_weights(catalog, path.stem, path)
    try:
        return refer_to_run(request, name)
    except InputError:
        known = [*catalog.model_files, *store.names("train")]
        if any(run.startswith(name) for run in [*store.names("train"), *store.keys()]):
            raise
        raise unknown_name("model or run", name, known, str(store.root)) from None


def refer_to_run(request: Request, name: str) -> Reference:
    key = request.store.find(name, "train")
    return _from_weights(request.catalog, Path(name).name, request.store.folder(key) / WEIGHTS, key)


def _trained(request: Request, key: str) -> str | None:
    """The name of the model that a train job holds."""
    weights = request.store.folder(key) / WEIGHTS
    return (read_metadata(weights) or {})["model"]["name"] if weights.exists() else None


def _is_ready(catalog: Catalog, name: str, beside: Path | None = None) -> bool:
    model = catalog.model(name, beside=beside)
    if model.weights or model.parameters.get("path"):
        return True
    folder = model.source and model.source.parent
    return not model.own_recipe() and all(_is_ready(catalog, part, folder) for part in model.parts.values())


def _from_weights(catalog: Catalog, name: str, path: Path, key: str | None = None) -> Reference:
    if not path.is_file():
        raise InputError(f"No weights at {path}. Check the path.")
    metadata = read_metadata(path)
    if not metadata or "model" not in metadata:
        raise InputError(
            f"{path} does not say which model it belongs to. Name it in a model's TOML file, "
            "as docs/add-a-model.md shows."
        )
    spec = validated(ModelSpec, metadata["model"], path)
    if not (key and (path.parent / TRAINED_HERE).exists()):
        _refuse_unknown_code(catalog, spec, path)
    return Reference(name, spec.model_copy(update={"weights": None}), path, key, tuple(metadata["classes"]))


def _refuse_unknown_code(catalog: Catalog, spec: ModelSpec, path: Path) -> None:
    """A catalog is trusted as code. A weights file from elsewhere is not."""
    models = map(catalog.model, catalog.model_files)
    trusted = {code for model in models for code in _code([model.adapter, model.parameters, model.profiles])}
    for code in set(_code(spec.model_dump())) - trusted:
        raise InputError(
            f"{path} asks to run {code}, which no model in the catalog names. "
            "If you trust it, add the model's definition with --catalog."
        )


def _code(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _code(item)
    elif isinstance(value, str) and _IMPORT_PATH.fullmatch(value):
        yield value
