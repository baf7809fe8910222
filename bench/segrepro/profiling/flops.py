"""Floating-point operations by torch's own counter, and the operators that it passes over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from segrepro.training.arithmetic import flop_counter

_NO_ARITHMETIC = (
    *("alias", "arange", "cat", "clone", "constant_pad", "copy", "detach", "empty", "fill", "full"),
    *("lift_fresh", "local_scalar", "new_", "ones", "stack", "to_copy", "unsafe_view", "zero"),
)


@dataclass(frozen=True)
class Flops:
    total: int
    uncounted: tuple[str, ...]


def count_flops(work: Callable[[], object]) -> Flops:
    """Run `work` once."""
    counter = flop_counter()
    with torch.no_grad(), _Operators() as seen, counter:
        work()
    names = {packet.__name__.strip("_") for packet in seen.packets if packet not in counter.flop_registry}
    uncounted = sorted(name for name in names if not name.startswith(_NO_ARITHMETIC))
    return Flops(counter.get_total_flops(), tuple(uncounted))


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.packets: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace not in ("prim", "profiler"):
            self.packets.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))
