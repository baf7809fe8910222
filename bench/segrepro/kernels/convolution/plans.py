"""What to do with each call of a convolution, remembered by its shapes.

Deciding afresh takes a tenth of a millisecond, which a small layer would notice.
"""

from typing import Any, NamedTuple

import torch

from segrepro.kernels.convolution.calls import READERS, Call, are_float32, is_plain, need_gradients
from segrepro.kernels.convolution.choice import (
    IS_AVX2,
    MATRIX,
    STOCK,
    Method,
    choose,
    has_narrow_map,
    needs_detour,
)
from segrepro.kernels.convolution.fusion import is_worth_fusing

IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MOST_PLANS = 4096
_USUAL_ARGUMENTS = frozenset({int, tuple, str})


class Plan(NamedTuple):
    geometry: tuple[Any, ...]
    """The fields of a `Call` that follow its tensors."""
    method: Method | None = None
    """None stands for a detour."""
    fuses: bool = False


_plans: dict[Any, Plan | None] = {}


def plan_for(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Call, Plan] | None:
    """None if the call is best left to torch."""
    # torch's own layers pass numbers and tuples, by position.
    if kwargs or len(args) < 3 or not _USUAL_ARGUMENTS.issuperset(map(type, args[3:])):
        call = READERS[func](*args, **kwargs)
        return (call, plan) if call and (plan := _decide(call)) else None
    tensors = [
        is_plain(each) and (each.shape, each.stride(), each.dtype, each.requires_grad) for each in args[:3]
    ]
    key = (
        func,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        args[2] is None,
        *tensors,
        *args[3:],
    )
    try:
        known = _plans[key]
    except KeyError:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        call = READERS[func](*args)
        known = _plans[key] = _decide(call) if call else None
    return (Call(*args[:3], *known.geometry), known) if known else None


def _decide(call: Call) -> Plan | None:
    detour = Plan(call[3:]) if needs_detour(call) else None
    if not (IS_X86 and are_float32(*call[:3])) or torch.is_autocast_enabled("cpu"):
        return detour
    method = choose(call)
    fuses = is_worth_fusing(call, method)
    # With AVX2, a narrow map's backward pass is quicker without the detour.
    if not IS_AVX2 and method is not MATRIX and has_narrow_map(call) and need_gradients(*call[:3]):
        return detour
    return Plan(call[3:], method, fuses) if fuses or method is not STOCK else None
