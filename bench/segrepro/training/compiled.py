"""Decides which of a GPU run's steps are worth compiling into CUDA graphs, and compiles them.

A step of few images waits on kernel launches, which a graph removes. But each shape of batch is compiled
apart, so a run starts eagerly and watches which shapes it gets.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from segrepro.progress import say
from segrepro.protocols import Batch

Objective = Callable[[Batch], Tensor]

WATCHED_STEPS = 100
MOST_SHAPES = 8
"""Also how many forms of one function torch.compile keeps."""
STEPS_TO_REPAY_COMPILING = 4_000
"""For each shape. Compiling and launching both take longer in a deeper network, so one count serves all."""
STEPS_TO_REPAY_AUTOTUNING = 500

_LEAST_COVERAGE = 0.8  # graphs keep memory of their own, which a few of the steps do not justify
_OPTIONS: dict[str, str] = {"mode": "reduce-overhead"}


def shapes_worth_compiling(seen: Counter[torch.Size], steps_left: int) -> set[torch.Size]:
    expected = {shape: count * steps_left / seen.total() for shape, count in seen.most_common(MOST_SHAPES)}
    chosen = {shape for shape, steps in expected.items() if steps >= STEPS_TO_REPAY_COMPILING}
    return chosen if sum(seen[shape] for shape in chosen) / seen.total() >= _LEAST_COVERAGE else set()


class Compiler:
    def __init__(self, objective: Objective, steps: int) -> None:
        self._objective = objective
        self._steps = steps
        self._seen: Counter[torch.Size] = Counter()
        self._shapes: set[torch.Size] = set()
        self._compiled = objective

    def run(self, batch: Batch, step: int, differentiate: Callable[[Objective], Tensor]) -> Tensor:
        """`differentiate` the objective, in whichever form suits the batch. It may be called twice."""
        self._watch(batch.images.shape, self._steps - step)
        with _autotuning(self._steps >= STEPS_TO_REPAY_AUTOTUNING and len(self._seen) <= MOST_SHAPES):
            if batch.images.shape in self._shapes:
                try:
                    torch.compiler.cudagraph_mark_step_begin()
                    # The next replay overwrites a graph's outputs.
                    return differentiate(self._compiled).clone()
                except Exception as error:  # If the fault is the model's own, the eager step raises it again.
                    self._shapes = set()
                    cause = str(error).strip().partition("\n")[0]
                    say(f"Compiling failed ({type(error).__name__}: {cause}). Training goes on without it.")
                torch.compiler.reset()
            return differentiate(self._objective)

    def _watch(self, shape: torch.Size, steps_left: int) -> None:
        if self._seen.total() == WATCHED_STEPS:
            return
        self._seen[shape] += 1
        if self._seen.total() == WATCHED_STEPS:
            self._shapes = shapes_worth_compiling(self._seen, steps_left)
            if self._shapes:
                say(f"Compiling the training step. Shapes of batch: {len(self._shapes)}.")
                self._compiled = _compile(self._objective)


def _compile(objective: Objective) -> Objective:
    from torch._functorch import config

    torch.compiler.reset()  # An earlier run's graphs would count towards the limit, and hold memory.
    compiled = torch.compile(objective, fullgraph=True, dynamic=False, **_OPTIONS)  # type: ignore[call-overload]

    def traced(batch: Batch) -> Tensor:
        # By default the backward pass is traced under autocast, which would round the float32 scorers'.
        with config.patch(backward_pass_autocast="off"):  # type: ignore[attr-defined]
            return compiled(batch)

    return traced


@contextmanager
def _autotuning(wanted: bool) -> Iterator[None]:
    """cuDNN times its algorithms the first time that it meets a shape, and keeps the choice."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = wanted or before
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
