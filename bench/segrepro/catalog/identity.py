"""The parts of a definition that decide its numbers. Names, labels and paths stay out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import is_path_parameter
from segrepro.catalog.definitions import DatasetDefinition
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError
from segrepro.files import digest, file_digest


def contents_digest(path: Path) -> str:
    if path.is_dir():
        files = (file for file in path.rglob("[!.]*") if file.is_file())
        return digest({file.relative_to(path).as_posix(): file_digest(file) for file in files})
    if not path.exists():
        raise InputError(f"No such file or folder: {path}. Correct the path in the model's definition.")
    return file_digest(path)


def model_identity(model: ModelSpec, identify: Callable[[Path], str] = contents_digest) -> dict[str, Any]:
    return {
        "adapter": model.adapter,
        "version": model.version,
        "modality": model.modality,
        "parameters": {
            name: identify(Path(value)) if value and is_path_parameter(name) else value
            for name, value in model.parameters.items()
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
