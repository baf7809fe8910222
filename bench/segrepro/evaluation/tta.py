"""Test-time scales, flips and sliding windows, averaged as probabilities at the scores' own resolution."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.adapters.support.resize import warp
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.progress import say
from segrepro.protocols import Prediction
from segrepro.readers.io.opening import check_size

MAX_AVERAGED_SCORES = 2**27
"""For one image, over all its heads: 512 MiB. Past this, views are averaged on a coarser grid."""

_CHUNK_SCORES = 2**23


@dataclass(frozen=True)
class View:
    """(N, K, H, W) uint8 images, and each one's proposals in the same pixels."""

    images: Tensor
    boxes: list[Tensor] | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]

    def resized(self, size: tuple[int, int]) -> "View":
        if size == self.size:
            return self
        factors = (size[1] / self.size[1], size[0] / self.size[0]) * 2
        return self._moved(warp(self.images, size), lambda boxes: boxes * boxes.new_tensor(factors))

    def cropped(self, top: int, left: int, height: int, width: int) -> "View":
        if (height, width) == self.size:
            return self

        def inside(boxes: Tensor) -> Tensor:
            boxes = (boxes - boxes.new_tensor((left, top) * 2)).clamp(min=0)
            boxes = boxes.minimum(boxes.new_tensor((width, height) * 2))
            return boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]

        return self._moved(self.images[..., top : top + height, left : left + width], inside)

    def flipped(self) -> "View":
        def mirrored(boxes: Tensor) -> Tensor:
            x0, y0, x1, y1 = boxes.unbind(dim=1)
            return torch.stack([self.size[1] - x1, y0, self.size[1] - x0, y1], dim=1)

        return self._moved(self.images.flip(-1), mirrored)

    def _moved(self, images: Tensor, move: Callable[[Tensor], Tensor]) -> "View":
        return replace(self, images=images, boxes=self.boxes and [move(boxes) for boxes in self.boxes])


def over_views(forward: Callable[[View], Prediction], whole: View, options: EvaluationOptions) -> Prediction:
    """One prediction from every view that `options` asks for. Each scale and flip has an equal say."""
    sizes = [_scaled(whole.size, scale) for scale in sorted(options.test_scales, reverse=True)]
    flips = (False, True) if options.test_flip else (False,)
    if len(sizes) * len(flips) == 1 and max(sizes[0]) <= (options.window or math.inf):
        return forward(whole.resized(sizes[0]))

    sums: dict[str, Tensor] = {}
    label_logits = defaultdict(list)
    for size in sizes:
        scaled = whole.resized(size)
        rows, columns = (_Windows(length, options) for length in size)
        for top, left, flip in product(rows.starts, columns.starts, flips):
            view = scaled.cropped(top, left, rows.side, columns.side)
            prediction = forward(view.flipped() if flip else view)
            for head, scores in prediction.scores.items():
                if head not in sums:
                    sums[head] = _blank(scores, rows, columns, len(prediction.scores))
                _add(
                    sums[head],
                    scores,
                    rows.cells(top, sums[head].shape[2]),
                    columns.cells(left, sums[head].shape[3]),
                    flip,
                )
            if prediction.label_logits is not None:
                label_logits[size, flip].append(prediction.label_logits.float())
            # Or they would still be held while the model makes the next view's.
            del prediction, scores
    # A class is in the image if it is in any window.
    confidences = [torch.stack(windows).amax(dim=0) for windows in label_logits.values()]
    return Prediction(
        {head: log_of(total.div_(len(sizes) * len(flips))) for head, total in sums.items()},
        torch.stack(confidences).mean(dim=0) if confidences else None,
    )


def log_of(probabilities: Tensor) -> Tensor:
    """Finite log-probabilities, in place."""
    return probabilities.clamp_(min=torch.finfo(torch.float32).tiny).log_()


def _scaled(size: Sequence[int], scale: float) -> tuple[int, int]:
    height, width = (max(1, round(length * scale)) for length in size)
    check_size(height, width, f"An image of {size[1]}×{size[0]} at the test scale {scale:g}")
    return height, width


@dataclass(frozen=True)
class _Cells:
    """Along one axis, the cells of the average whose centres lie in one window."""

    span: slice
    places: np.ndarray
    """Of the centres, from −1 to 1 across the window."""
    shares: np.ndarray
    """One over the number of windows that cover each."""


class _Windows:
    """Along one axis. The last window ends at the image's edge, so nothing is padded."""

    def __init__(self, length: int, options: EvaluationOptions) -> None:
        self.length = length
        self.side = min(length, options.window or length)
        stride = options.window_stride or max(1, 2 * self.side // 3)
        self.starts = [*range(0, length - self.side, stride), length - self.side]

    def cells(self, start: int, count: int) -> _Cells:
        centres = (np.arange(count) + 0.5) * self.length / count
        span = slice(*np.searchsorted(centres, [start, start + self.side]).tolist())
        starts, inside = np.array(self.starts)[:, None], centres[span]
        cover = ((starts <= inside) & (inside < starts + self.side)).sum(axis=0)
        return _Cells(span, 2 * (inside - start) / self.side - 1, 1 / cover)


def _blank(scores: Tensor, rows: _Windows, columns: _Windows, heads: int) -> Tensor:
    """Zeros for the whole image, as fine as one window's `scores` if that fits."""
    images, classes, height, width = scores.shape
    height, width = round(height * rows.length / rows.side), round(width * columns.length / columns.side)
    excess = math.sqrt(heads * classes * height * width / MAX_AVERAGED_SCORES)
    if excess > 1:
        height, width = max(1, int(height / excess)), max(1, int(width / excess))
        _say_coarser()
    return torch.zeros(images, classes, height, width, device=scores.device)


@cache
def _say_coarser() -> None:
    say(
        f"An image has more than {MAX_AVERAGED_SCORES:,} scores to average, so its views are averaged on "
        "a coarser grid than the model's, which softens fine outlines."
    )


def _add(total: Tensor, scores: Tensor, rows: _Cells, columns: _Cells, flip: bool) -> None:
    """Add one view's probabilities, a few classes at a time so that nothing as large as it is made."""
    region = total[..., rows.span, columns.span]
    if not region.numel():
        return
    across = total.new_tensor(-columns.places if flip else columns.places)
    grid = torch.stack(torch.meshgrid(across, total.new_tensor(rows.places), indexing="xy"), dim=-1)
    grid = grid.expand(len(scores), -1, -1, -1)
    shares = total.new_tensor(rows.shares)[:, None] * total.new_tensor(columns.shares)
    step = max(1, _CHUNK_SCORES // max(scores[:, 0].numel(), region[:, 0].numel()))
    parts = scores.split(step, dim=1)
    normaliser = reduce(torch.logaddexp, (part.float().logsumexp(dim=1, keepdim=True) for part in parts))
    for part, target in zip(parts, region.split(step, dim=1), strict=True):
        probabilities = (part - normaliser).exp_()
        target.addcmul_(
            F.grid_sample(probabilities, grid, padding_mode="border", align_corners=False), shares
        )
