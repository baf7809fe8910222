"""Using a caller's own module, and handing it back as it was."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from segrepro.adapters.base import TorchAdapter
from segrepro.adapters.module import Module
from segrepro.catalog.models import FITTING
from segrepro.catalog.settings import Names, Settings, names
from segrepro.errors import InputError


def is_plain_module(model: object) -> bool:
    """Whether it is a network and no adapter. Having `predict` is no sign: smp's networks have one."""
    if not isinstance(model, nn.Module) or isinstance(model, TorchAdapter):
        return False
    predict = getattr(model, "predict", None)
    returned = inspect.signature(predict).return_annotation if inspect.ismethod(predict) else ""
    return type(model).forward is not nn.Module.forward and "Prediction" not in str(returned)


def as_adapter(model: Any, classes: int, settings: Settings, accepted: Names) -> Any:
    """An adapter as it is, or a plain network behind `Module`. Other settings must be `accepted`."""
    settings.require_among(accepted | names("model", FITTING), "segrepro")
    fitting = {
        key: value
        for key, value in settings.over("model", dict.fromkeys(FITTING)).items()
        if value is not None
    }
    if not is_plain_module(model):
        if fitting:
            raise InputError(
                f"{type(model).__name__} is an adapter, which prepares its own input. "
                f"Leave out {', '.join(fitting)}."
            )
        return model
    for name in fitting.keys() & {"mean", "std"}:
        fitting[name] = np.ravel(fitting[name]).tolist()
    adapter = Module(classes, False, factory=lambda: model, **fitting)
    vars(adapter).update(
        {name: getattr(model, name, None) for name in ("class_names", "trained_on", "pixel_range")}
    )
    return adapter


@contextmanager
def borrowed(model: object) -> Iterator[None]:
    """Restore a module's parameters, gradients and buffers afterwards, with their device and layout."""
    layers = list(model.modules()) if isinstance(model, nn.Module) else []
    parameters = {p: (p.data, p.grad) for layer in layers for p in layer.parameters(recurse=False)}
    buffers = [(layer, list(layer.named_buffers(recurse=False, remove_duplicate=False))) for layer in layers]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, (values, gradient) in parameters.items():
            parameter.data, parameter.grad = values, gradient
        for layer, own in buffers:
            for name, buffer in own:
                setattr(layer, name, buffer)
