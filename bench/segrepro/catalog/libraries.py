"""The optional libraries behind adapters. Asking whether one is installed imports nothing."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from segrepro.errors import InputError
from segrepro.errors import first_line as first_line


class Library(NamedTuple):
    module: str
    install: str


LIBRARIES = {
    "segrepro.adapters.smp": Library("segmentation_models_pytorch", "pip install 'segrepro[smp]'"),
    "segrepro.adapters.transformers": Library("transformers", "pip install 'segrepro[transformers]'"),
    "segrepro.adapters.onnx": Library("onnxruntime", "pip install 'segrepro[onnx]'"),
    "segrepro.adapters.detectron2": Library("detectron2", "conda install -c conda-forge detectron2"),
}
"""By the module of the adapter that needs each."""


def missing_library(adapter: str) -> Library | None:
    """The library that a `module:Class` adapter needs, if it is not installed."""
    library = LIBRARIES.get(adapter.partition(":")[0])
    return library if library and find_spec(library.module) is None else None


def require(adapter_module: str) -> Any:
    library = LIBRARIES[adapter_module]
    try:
        return import_module(library.module)
    except ImportError as error:
        raise InputError(
            f"This model needs {library.module} ({error}). Install it with: {library.install}"
        ) from error
