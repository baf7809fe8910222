"""Reads a split in the background, and gathers images of one size into batches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from segrepro.catalog.advice import SMALLER_IMAGE
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.hardware import Hardware, upload
from segrepro.out_of_memory import Halving, advising
from segrepro.readers.io.prefetch import in_threads, one_ahead

T = TypeVar("T")

_LARGEST_BLOCK = 32
_FEWEST_BLOCKS = 8
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**19, 2**22
_CLASSES_AT_FULL_BATCH = 256
_WAITING_PIXELS = 2**23


@dataclass(frozen=True)
class Sample:
    position: int
    id: str
    image: np.ndarray
    truth: np.ndarray | None = None
    boxes: np.ndarray | None = None
    features: list[np.ndarray] | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[0], self.image.shape[1]


def stacked_features(images: Sequence[Sequence[np.ndarray | Tensor]], device: torch.device) -> list[Tensor]:
    """Each image's cached (h, w, channels) maps as the batch's (N, channels, h, w) float32 maps."""
    uploaded = ([upload(torch.as_tensor(each), device) for each in maps] for maps in images)
    return [_stacked_as_float(maps).permute(0, 3, 1, 2) for maps in zip(*uploaded, strict=True)]


def _stacked_as_float(maps: Sequence[Tensor]) -> Tensor:
    """A CPU converts as it copies. On a GPU, that would be a launch for each image."""
    if maps[0].is_cpu:
        return torch.stack(list(maps), out=torch.empty(len(maps), *maps[0].shape))
    return torch.stack(list(maps)).float()


def block_size(images: int) -> int:
    """Batches form inside blocks of consecutive images, and shards take whole blocks.

    So an image meets the same batch however many shards there are, and even its rounding is the same.
    """
    return min(_LARGEST_BLOCK, 1 << (max(1, images // _FEWEST_BLOCKS).bit_length() - 1))


def shard_positions(images: int, rank: int, world: int) -> list[int]:
    if not 0 <= rank < world:
        raise ValueError(f"There is no shard {rank} of {world}.")
    block = block_size(images)
    return [position for position in range(images) if position // block % world == rank]


def batch_pixels(classes: int, options: EvaluationOptions, hardware: Hardware) -> float:
    """How many pixels a batch may hold, allowing for a model that scores every one of them."""
    growth = max(options.test_scales) ** 2 * max(1, classes / _CLASSES_AT_FULL_BATCH)
    return (_GPU_BATCH_PIXELS if hardware.is_gpu else _CPU_BATCH_PIXELS) / growth


def batches(
    read: Callable[[int], Sample],
    positions: Sequence[int],
    block: int,
    pixels: float,
    warp: tuple[int, int] | None,
) -> Generator[list[Sample], None, None]:
    """Every sample once. Those in a batch have one size, or will have once they are warped."""
    blocks = groupby(in_threads(read, positions), lambda sample: sample.position // block)
    yield from one_ahead(batch for _, samples in blocks for batch in _by_size(samples, pixels, warp))


def within_memory(
    work: Callable[[Sequence[Sample]], T], batches: Iterable[list[Sample]], hardware: Hardware
) -> Iterator[T]:
    """The result of `work` on each batch, or on each of its parts once a whole one has not fitted."""
    halving = Halving()
    for batch in batches:
        with advising(hardware, "one image of {1}×{0} pixels".format(*batch[0].size), SMALLER_IMAGE):
            yield from halving.map(work, batch)


def _by_size(
    samples: Iterable[Sample], pixels: float, warp: tuple[int, int] | None
) -> Iterator[list[Sample]]:
    waiting: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        height, width = size = warp or sample.size
        waiting.setdefault(size, []).append(sample)
        if (len(waiting[size]) + 1) * height * width > pixels:
            yield waiting.pop(size)
        while (
            sum(held.size[0] * held.size[1] for batch in waiting.values() for held in batch) > _WAITING_PIXELS
        ):
            yield waiting.pop(next(iter(waiting)))
    yield from waiting.values()
