"""How large a model is."""

import torch
from torch import nn

from segrepro.adapters.support.build import build
from segrepro.catalog.models import ModelSpec
from segrepro.store.results import Size

MIB = 2**20
_FLOAT32_BYTES = 4


def size_of(model: object) -> Size | None:
    """A model's parameter count and size, or None if its weights are outside torch."""
    if not isinstance(model, nn.Module):
        return None
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Size(parameters=parameters, size_mib=_FLOAT32_BYTES * parameters / MIB)


def size_without_weights(spec: ModelSpec, classes: int) -> Size | None:
    """Built on the meta device, which holds shapes and no values."""
    with torch.device("meta"):
        return size_of(build(spec, classes, pretrained=False))
