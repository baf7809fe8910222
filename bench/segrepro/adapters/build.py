"""Builds the adapter that a model's definition names."""

import inspect
import pkgutil
from typing import Any

from segrepro.adapters.weights import load_weights
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError, unknown_name


def build(spec: ModelSpec, classes: int, *, pretrained: bool) -> Any:
    """The adapter, with its parts. `pretrained` loads the weights that the definition starts from."""
    adapter_class = _import(spec)
    parts = {key: build(part, classes, pretrained=pretrained) for key, part in spec.parts.items()}
    arguments = {"classes": classes, "pretrained": pretrained and spec.weights is None}
    arguments |= spec.parameters | parts
    _check_arguments(spec, inspect.signature(adapter_class), arguments)
    adapter = adapter_class(**arguments)
    if pretrained and spec.weights is not None:
        load_weights(adapter, spec.weights)
    return adapter


def _import(spec: ModelSpec) -> Any:
    try:
        return pkgutil.resolve_name(spec.adapter)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f'Model "{spec.name}": cannot import {spec.adapter} ({error}). '
            "Install its package, or put its folder on PYTHONPATH."
        ) from error


def _check_arguments(spec: ModelSpec, signature: inspect.Signature, arguments: dict[str, Any]) -> None:
    try:
        signature.bind(**arguments)
    except TypeError as error:
        where = f'Model "{spec.name}"'
        for name in spec.parameters:
            if name not in signature.parameters and repr(name) in str(error):
                raise unknown_name("parameter", name, signature.parameters, where) from error
        raise InputError(f"{where}: {spec.adapter} cannot be built: {error}.") from error
