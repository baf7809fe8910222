"""Reproduce and benchmark semantic segmentation.

The public functions load on first use, so importing the package never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segrepro.errors import InputError as InputError
    from segrepro.kernels.argmax import upsample_argmax as upsample_argmax
    from segrepro.kernels.crf import dense_crf as dense_crf
    from segrepro.networks.holistic import holistic_filter as holistic_filter
    from segrepro.scoring.metric import Metric as Metric
    from segrepro.workflows.compare import compare as compare
    from segrepro.workflows.evaluate import evaluate as evaluate
    from segrepro.workflows.export import export as export
    from segrepro.workflows.load import load as load
    from segrepro.workflows.plan import plan as plan
    from segrepro.workflows.predict import predict as predict
    from segrepro.workflows.profile import profile as profile
    from segrepro.workflows.rank import rank as rank
    from segrepro.workflows.reproduce import report as report
    from segrepro.workflows.reproduce import reproduce as reproduce
    from segrepro.workflows.score import score as score
    from segrepro.workflows.train import train as train

_HOMES = {
    "InputError": "errors",
    "Metric": "scoring.metric",
    "compare": "workflows.compare",
    "dense_crf": "kernels.crf",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "holistic_filter": "networks.holistic",
    "load": "workflows.load",
    "plan": "workflows.plan",
    "predict": "workflows.predict",
    "profile": "workflows.profile",
    "rank": "workflows.rank",
    "report": "workflows.reproduce",
    "reproduce": "workflows.reproduce",
    "score": "workflows.score",
    "train": "workflows.train",
    "upsample_argmax": "kernels.argmax",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segrepro' has no attribute {name!r}")
    return getattr(import_module(f"segrepro.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
