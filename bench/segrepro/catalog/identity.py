"""The parts of a definition that decide its numbers. Names, labels and paths stay out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import is_path_parameter
from segrepro.catalog.code import Code, files_under
from segrepro.catalog.definitions import DatasetDefinition
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.files import digest, file_digest

_LATER_DEFAULTS: list[tuple[str, str, object]] = [
    ("segrepro.adapters.mirrored:LightDCNN", "frozen_stages", 0),
    ("segrepro.adapters.holistic:Plus", "projection", []),
    ("segrepro.adapters.holistic:Holistic", "projection", []),
]
"""Parameters that were added after runs were stored. At these values they leave those runs' keys alone."""


def contents_digest(path: Path) -> str:
    if path.is_dir():
        files = files_under(path, "[!.]*")
        return digest({file.relative_to(path).as_posix(): file_digest(file) for file in files})
    if not path.exists():
        raise InputError(f"No such file or folder: {path}. Correct the path in the model's definition.")
    return file_digest(path)


def model_code(model: ModelSpec) -> Code:
    """The user's code and the libraries behind a model and its parts."""
    code = Code()
    for each in model.with_parts():
        values = {name: value for name, value in each.parameters.items() if not is_path_parameter(name)}
        code.add([each.adapter, values], each.parameters.get("code_path", ""))
    return code


def map_paths(model: ModelSpec, change: Callable[[str, str], str], _label: str = "") -> ModelSpec:
    """The model, with `change(label, path)` for each path parameter. A part's label is `PART.NAME`."""
    parameters = {
        name: change(_label + name, value) if value and is_path_parameter(name) else value
        for name, value in model.parameters.items()
    }
    parts = {key: map_paths(part, change, f"{_label}{key}.") for key, part in model.parts.items()}
    return model.model_copy(update={"parameters": parameters, "parts": parts})


def paths_of(model: ModelSpec) -> dict[str, str]:
    """Its path parameters, by the labels of `map_paths`."""
    found: dict[str, str] = {}
    map_paths(model, found.setdefault)
    return found


def model_identity(model: ModelSpec, identify: Callable[[Path], str] = contents_digest) -> dict[str, Any]:
    return {
        "adapter": model.adapter,
        "version": model.version,
        "modality": model.modality,
        "parameters": {
            name: identify(Path(value)) if value and is_path_parameter(name) else value
            for name, value in model.parameters.items()
            if (model.adapter, name, value) not in _LATER_DEFAULTS
        },
        "parts": {key: model_identity(part, identify) for key, part in model.parts.items()},
        "weights": model.weights and identify(model.weights),
    }


def dataset_identity(dataset: DatasetDefinition) -> dict[str, Any]:
    """How the files are read. The files themselves are a split's fingerprint."""
    return {
        "reader": dataset.reader,
        "version": dataset.version,
        "reading": digest(dataset.model_dump(mode="json", include={"classes", "options"})),
    }
