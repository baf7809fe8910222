"""Using a caller's own module, and handing it back as it was."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from segrepro.adapters.base import TorchAdapter


def is_plain_module(model: object) -> bool:
    """Whether it is a network and no adapter. Having `predict` is no sign: smp's networks have one."""
    if not isinstance(model, nn.Module) or isinstance(model, TorchAdapter):
        return False
    predict = getattr(model, "predict", None)
    returned = inspect.signature(predict).return_annotation if inspect.ismethod(predict) else ""
    return type(model).forward is not nn.Module.forward and "Prediction" not in str(returned)


@contextmanager
def borrowed(model: object) -> Iterator[None]:
    """Each parameter, gradient and buffer gets its memory back, and so its device and layout."""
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
