"""Gives any torch model the quickest form of each convolution on a CPU, without touching the model.

Within `fast_path`, every call of a torch function comes here first, whichever layer makes it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from segrepro.hardware import Hardware
from segrepro.kernels._convolution_forms import READERS
from segrepro.kernels.attention import attention
from segrepro.kernels.convolution import winograd_convolution
from segrepro.kernels.int8 import Int8

FORMS: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: attention}
"""Quicker forms of other functions. Each takes its function's arguments, and may return None to decline."""


def fast_path(hardware: Hardware) -> AbstractContextManager[Any]:
    """Does nothing on a GPU, or if the hardware has it turned off."""
    return _FastPath() if hardware.fast_path and not hardware.is_gpu else nullcontext()


@contextmanager
def forward_pass(hardware: Hardware) -> Iterator[None]:
    """Around a model's forward pass: the hardware's precision, and the fast path."""
    int8 = Int8() if hardware.precision == "int8" and not _is_observed() else nullcontext()
    with hardware.autocast(), fast_path(hardware), int8:
        yield


class _FastPath(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = None if torch.compiler.is_compiling() else self._quicker(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _quicker(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func in READERS and (call := READERS[func](*args, **kwargs)):
            return (
                winograd_convolution(*call) if not _is_observed() and call.suits_winograd() else call.detour()
            )
        return FORMS[func](*args, **kwargs) if func in FORMS and not _is_observed() else None


def _is_observed() -> bool:
    """FLOP counters, tracers and `torch.func` see only torch's own operators."""
    return (
        is_in_torch_dispatch_mode() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )
