"""A catalog is trusted as code. The definition inside a weights file from elsewhere is not."""

from pathlib import Path
from typing import Any

from segrepro.catalog.catalog import Catalog, is_path_parameter
from segrepro.catalog.code import IMPORT_PATH, strings
from segrepro.catalog.models import ModelSpec
from segrepro.catalog.settings import merged
from segrepro.errors import InputError

_CALL = ("factory", "arguments")
"""The parameters that say what else an adapter calls, and with what."""


def restrict_to_catalog(catalog: Catalog, spec: ModelSpec, path: Path) -> ModelSpec:
    """The model in `path`, if one in the catalog makes the same calls. Any paths are that one's."""
    models = sorted(map(catalog.model, catalog.model_files), key=lambda model: model.name != spec.name)
    forms = [
        merged(model.parameters, changes)
        for model in models
        if model.adapter == spec.adapter
        for changes in ({}, *model.profiles.values())
    ]
    # The file's own class list holds, so the parameter has nothing to add.
    asked = {name: value for name, value in spec.parameters.items() if name != "class_names"}
    for known in forms:
        same_call = all((asked.get(name) or None) == (known.get(name) or None) for name in _CALL)
        if same_call and set(_import_paths(asked)) <= set(_import_paths(known)):
            paths = {name: known.get(name, "") for name in asked | known if is_path_parameter(name)}
            parts = {key: restrict_to_catalog(catalog, part, path) for key, part in spec.parts.items()}
            return spec.model_copy(update={"parameters": asked | paths, "parts": parts, "weights": None})
    code = [spec.adapter, *_import_paths(asked), *(str(asked[name]) for name in _CALL if asked.get(name))]
    raise InputError(
        f"{path} asks to run {' with '.join(dict.fromkeys(code))}, which no model in the catalog names. "
        "If you trust it, add the model's definition with --catalog."
    )


def _import_paths(value: Any) -> list[str]:
    return list(filter(IMPORT_PATH.fullmatch, strings(value)))
