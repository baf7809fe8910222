"""Decides which of a GPU run's steps are worth compiling into CUDA graphs, and compiles them.

A step of few images waits on kernel launches, which a graph removes. But each shape of batch is compiled
apart, so a run starts eagerly and watches which shapes it gets.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.errors import first_line
from segrepro.out_of_memory import is_out_of_memory
from segrepro.progress import say
from segrepro.protocols import VOID, Batch
from segrepro.training.batches import PADDING

Objective = Callable[[Batch], Tensor]
Size = tuple[int, int]

WATCHED_STEPS = 100
MOST_SHAPES = 8
"""Also how many forms of one function torch.compile keeps."""
STEPS_TO_REPAY_COMPILING = 4_000
"""For each shape. Compiling and launching both take longer in a deeper network, so one count serves all."""
STEPS_TO_REPAY_AUTOTUNING = 500
MOST_GROWTH = 1.5
"""Of a batch's area, by padding."""

_LEAST_COVERAGE = 0.8  # graphs keep memory of their own, which a few of the steps do not justify
_SIDE_MULTIPLE = 32
_OPTIONS: dict[str, str] = {"mode": "reduce-overhead"}


def shapes_worth_compiling(seen: Counter[Size], steps_left: int) -> set[Size]:
    expected = {shape: count * steps_left / seen.total() for shape, count in seen.most_common(MOST_SHAPES)}
    chosen = {shape for shape, steps in expected.items() if steps >= STEPS_TO_REPAY_COMPILING}
    return chosen if sum(seen[shape] for shape in chosen) / seen.total() >= _LEAST_COVERAGE else set()


def shapes_to_pad_to(seen: Counter[Size], steps_left: int) -> set[Size]:
    """For batches of too many shapes: a few larger ones, each holding the most that the others do not."""
    candidates = sorted({(_rounded_up(height), _rounded_up(width)) for height, width in seen}, key=math.prod)
    left, held = Counter(seen), Counter[Size]()
    for _ in range(MOST_SHAPES):
        gains = {each: sum(left[size] for size in left if _holds(each, size)) for each in candidates}
        best = max(gains, key=gains.__getitem__)
        held[best] += gains[best]
        left = Counter({size: count for size, count in left.items() if not _holds(best, size)})
    chosen = {shape for shape in held if held[shape] * steps_left / seen.total() >= STEPS_TO_REPAY_COMPILING}
    return chosen if sum(held[shape] for shape in chosen) / seen.total() >= _LEAST_COVERAGE else set()


def _rounded_up(side: int) -> int:
    return math.ceil(side / _SIDE_MULTIPLE) * _SIDE_MULTIPLE


def _holds(shape: Size, size: Size) -> bool:
    return size[0] <= shape[0] and size[1] <= shape[1] and math.prod(shape) <= MOST_GROWTH * math.prod(size)


def _padded(batch: Batch, shapes: Iterable[Size]) -> Batch:
    """At the smallest of the shapes that holds it, with void below and to the right; or as it is."""
    height, width = size = batch.labels.shape[1], batch.labels.shape[2]
    shape = min((shape for shape in shapes if _holds(shape, size)), key=math.prod, default=size)
    if shape == size:
        return batch
    margins = (0, shape[1] - width, 0, shape[0] - height)
    images = F.pad(batch.images.permute(0, 2, 3, 1), (0, 0, *margins), value=PADDING).permute(0, 3, 1, 2)
    return replace(batch, images=images, labels=F.pad(batch.labels, margins, value=VOID))


class Compiler:
    """Without `compiles`, it only lets cuDNN tune itself. With `pads`, it may pad batches to a few shapes."""

    def __init__(
        self, objective: Objective, steps: int, *, compiles: bool = True, pads: bool = False
    ) -> None:
        self.padded_to: list[Size] = []
        self._objective = objective
        self._steps = steps
        self._compiles, self._pads = compiles, pads
        self._seen: Counter[Size] = Counter()
        self._shapes: set[Size] = set()
        self._compiled = objective

    def watch(self, batch: Batch, step: int) -> None:
        """Call once for each step, before `run`."""
        if self._seen.total() == WATCHED_STEPS:
            return
        self._seen[batch.labels.shape[1], batch.labels.shape[2]] += 1
        if self._seen.total() < WATCHED_STEPS or not self._compiles:
            return
        self._shapes = shapes_worth_compiling(self._seen, self._steps - step)
        if not self._shapes and self._pads:
            self._shapes = shapes_to_pad_to(self._seen, self._steps - step)
            self.padded_to = sorted(self._shapes)
        if self._shapes:
            padding = (
                ", to which images are padded (pad_to_compile=false stops that)" if self.padded_to else ""
            )
            say(f"Compiling the training step. Shapes of batch: {len(self._shapes)}{padding}.")
            self._compiled = _compile(self._objective)

    def run(self, batch: Batch, differentiate: Callable[[Objective, Batch], Tensor]) -> Tensor:
        """`differentiate` the objective, in whichever form suits the batch. It may be called twice."""
        shaped = _padded(batch, self._shapes) if self.padded_to else batch
        tunes = self._steps >= STEPS_TO_REPAY_AUTOTUNING
        if tuple(shaped.labels.shape[1:]) in self._shapes:
            try:
                torch.compiler.cudagraph_mark_step_begin()
                with _autotuning(tunes):  # The next replay overwrites a graph's outputs.
                    return differentiate(self._compiled, shaped).clone()
            except Exception as error:  # If the fault is the model's own, the eager step raises it again.
                if is_out_of_memory(error):
                    raise
                cause = f"{type(error).__name__}: {first_line(error)}"
            say(f"Compiling failed ({cause}). Training goes on without it.")
            self.stop()
        with _autotuning(tunes and len(self._seen) <= MOST_SHAPES):
            return differentiate(self._objective, batch)

    def stop(self) -> bool:
        """Compile no more, and free the graphs, which outlive whatever made them. False if there are none."""
        had_graphs = self._compiled is not self._objective
        self._compiles, self._shapes, self._compiled = False, set(), self._objective
        if had_graphs:
            torch.compiler.reset()
        return had_graphs


def _compile(objective: Objective) -> Objective:
    from torch._functorch import config

    torch.compiler.reset()  # Forms that were compiled earlier would count towards the limit.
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
