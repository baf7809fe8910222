"""Reproduce and benchmark semantic segmentation.

The public functions load on first use, so importing the package never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segrepro.api import evaluate as evaluate
    from segrepro.api import profile as profile
    from segrepro.errors import InputError as InputError
    from segrepro.kernels.argmax import upsample_argmax as upsample_argmax
    from segrepro.kernels.crf import dense_crf as dense_crf
    from segrepro.networks.holistic import holistic_filter as holistic_filter
    from segrepro.workflows.score import score as score

_HOMES = {
    "InputError": "errors",
    "dense_crf": "kernels.crf",
    "evaluate": "api",
    "holistic_filter": "networks.holistic",
    "profile": "api",
    "score": "workflows.score",
    "upsample_argmax": "kernels.argmax",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segrepro' has no attribute {name!r}")
    return getattr(import_module(f"segrepro.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
