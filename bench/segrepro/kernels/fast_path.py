"""Gives any torch model the quickest form of each convolution on a CPU, without touching the model.

Within `fast_path`, every call of a torch function comes here first, whichever layer makes it.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from segrepro.hardware import Hardware
from segrepro.kernels.attention import attention
from segrepro.kernels.convolution.calls import READERS, Call
from segrepro.kernels.convolution.choice import IS_AVX2, detour, needs_detour
from segrepro.kernels.convolution.fusion import Fusion
from segrepro.kernels.convolution.plans import Plan, plan_for
from segrepro.kernels.int8 import Int8

FORMS: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: attention} if IS_AVX2 else {}
"""Quicker forms of other functions. Each takes its function's arguments, and may return None to decline.

A gain in attention has been measured only with AVX2."""

_COMPILER_READS_CALLS = torch.__version__ >= "2.14"
"""The compiler of torch 2.10 cannot trace a named tuple's properties. Those between have not been tried."""


def fast_path(hardware: Hardware) -> AbstractContextManager[Any]:
    """Does nothing on a GPU, or if the hardware has it turned off."""
    return _FastPath() if hardware.fast_path and not hardware.is_gpu else nullcontext()


@contextmanager
def forward_pass(hardware: Hardware) -> Iterator[Any]:
    """Around a model's forward pass: the hardware's precision, and the fast path."""
    int8 = Int8() if hardware.precision == "int8" and not _is_observed() else nullcontext()
    with hardware.autocast(), fast_path(hardware) as path, int8:
        yield path


class ForwardPasses:
    """`forward_pass` for one model's many batches.

    Looking at every call slows a narrow network, so it stops for shapes on which it has changed nothing.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._stock = hardware, replace(hardware, fast_path=False)
        self._unchanged: set[Hashable] = set()

    @contextmanager
    def __call__(self, shapes: Hashable) -> Iterator[None]:
        with forward_pass(self._stock if shapes in self._unchanged else self._hardware) as path:
            yield
        # A compiled pass shows no calls, and would be compiled again without the fast path.
        if path is not None and path.saw_convolution and not path.is_used:
            self._unchanged.add(shapes)


class _FastPath(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_convolution = self.is_used = False
        self._fusion = Fusion()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._fusion.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            call = READERS[func](*args, **kwargs) if _COMPILER_READS_CALLS and func in READERS else None
            return detour(call) if call is not None and needs_detour(call) else func(*args, **kwargs)
        result = self._fusion.follow(func, args, kwargs)
        if func in READERS:
            self.saw_convolution = True
            if planned := plan_for(func, args, kwargs):
                self.is_used = True
                return self._convolve(*planned)
        elif func in FORMS:
            result = None if _is_observed() else FORMS[func](*args, **kwargs)
            self.is_used |= result is not None or _is_observed()
        return func(*args, **kwargs) if result is None else result

    def _convolve(self, call: Call, plan: Plan) -> Tensor:
        if plan.method is None or _is_observed():
            return detour(call) if needs_detour(call) and not _is_checkpointed() else call.stock()
        return self._fusion.start(call, plan.method) if plan.fuses else plan.method(call)


def _is_observed() -> bool:
    """FLOP counters, compilers, tracers, `torch.func` and forward AD see only torch's own operators."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _is_checkpointed() -> bool:
    """The backward pass then repeats the layer by torch, and must find the same tensors saved."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
