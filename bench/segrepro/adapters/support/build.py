"""Builds the adapter that a model's definition names."""

import inspect
from pathlib import Path
from typing import Any

from segrepro.adapters.support.channels import CHANNEL_KEYWORDS, take_channels
from segrepro.adapters.support.importing import neighbours_of, resolve
from segrepro.adapters.support.weights import load_weights, read_metadata
from segrepro.catalog.definitions import validated
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError, unknown_name
from segrepro.protocols import PixelRange, channels_of


def build(spec: ModelSpec, classes: int, *, pretrained: bool) -> Any:
    """The adapter, with its parts. `pretrained` loads the weights that the definition starts from.

    Four parameters serve every adapter. `code_path` is a Python file that needs no installing, `factory`
    arrives as the callable that it names, `class_names` says what the weights predict, and `pixel_range`
    which bands they take.
    """
    where, parameters = f'Model "{spec.name}"', dict(spec.parameters)
    code_path, class_names = parameters.pop("code_path", ""), parameters.pop("class_names", None)
    if class_names and not (isinstance(class_names, list) and all(isinstance(n, str) for n in class_names)):
        raise InputError(f'{where}: write class_names as a list of names, such as ["sky", "road"].')
    parameters.pop("pixel_range", None)
    weights = spec.weights if pretrained else None
    stored = _stored_range(spec.weights) if spec.weights and spec.weights.exists() else None
    pixel_range = spec.pixel_range or stored
    adapter_class = resolve(spec.adapter, code_path, where)
    if "factory" in parameters:
        parameters["factory"] = resolve(parameters["factory"], code_path, where)
        named = inspect.signature(parameters["factory"]).parameters.keys() & CHANNEL_KEYWORDS
        if named and (bands := stored if weights and read_metadata(weights) else pixel_range):
            parameters["arguments"] = dict.fromkeys(named, len(bands)) | (parameters.get("arguments") or {})
    starts_itself = pretrained and spec.weights is None  # a checkpoint holds the parts too
    parts = {key: build(part, classes, pretrained=starts_itself) for key, part in spec.parts.items()}
    arguments = {"classes": classes, "pretrained": starts_itself}
    arguments |= parameters | parts
    _check_arguments(spec, inspect.signature(adapter_class), arguments)
    with neighbours_of(spec.parameters.get("factory", spec.adapter), code_path):
        adapter = adapter_class(**arguments)
    if weights:
        take_channels(adapter, channels_of("rgb", stored))
        load_weights(adapter, weights)
    if pixel_range:
        take_channels(adapter, channels_of("rgb", pixel_range))
        vars(adapter)["pixel_range"] = pixel_range
    if class_names:
        vars(adapter)["class_names"] = tuple(class_names)
    return adapter


def _stored_range(weights: Path) -> PixelRange | None:
    metadata = read_metadata(weights)
    return (
        validated(ModelSpec, metadata["model"], weights).pixel_range
        if metadata and "model" in metadata
        else None
    )


def _check_arguments(spec: ModelSpec, signature: inspect.Signature, arguments: dict[str, Any]) -> None:
    try:
        signature.bind(**arguments)
    except TypeError as error:
        where = f'Model "{spec.name}"'
        for name in arguments:
            if name in spec.parameters and name not in signature.parameters and repr(name) in str(error):
                raise unknown_name("parameter", name, signature.parameters, where) from error
        raise InputError(f"{where}: {spec.adapter} cannot be built: {error}.") from error
