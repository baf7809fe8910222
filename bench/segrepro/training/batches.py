"""Turns draws into augmented batches on the training device."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segrepro.adapters.support.resize import warp, warp_labels
from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError
from segrepro.evaluation.batches import stacked_features
from segrepro.hardware import upload
from segrepro.out_of_memory import making_room
from segrepro.progress import say
from segrepro.protocols import VOID, Batch
from segrepro.readers.io.prefetch import in_threads
from segrepro.store.features import FeatureCache
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Draw, Sampler

PADDING = 116  # near the mean of photographs, so padding normalises to about zero

_BACKGROUND = 0
# Of the GPU's free memory. The network needs the rest, and a head on cached features needs little.
_RESIDENT_SHARE, _RESIDENT_SHARE_WITH_FEATURES = 0.3, 0.7
_UPLOAD_BYTES = 2**28


class _Read(NamedTuple):
    """What was read ahead for a draw. None stands for what was resident at the time."""

    draw: Draw
    window: Tensor | None
    features: list[Tensor] | None


def augmentation(recipe: Recipe, classes: int) -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]:
    """What becomes of a cropped and flipped sample. torchvision's transforms load only if there are any."""
    if not recipe.augmentations:
        return lambda photo, labels, seed: (photo, labels)
    from segrepro.training.augment import Augmentation

    return Augmentation(recipe, classes, PADDING)


class Batches:
    """A run's augmented batches. With a `shard` of (rank, world), that rank's part of each.

    `features` are the caches of the plain view and, if the recipe flips, of the flipped view.
    """

    def __init__(
        self,
        decoded: Decoded,
        sampler: Sampler,
        device: torch.device,
        *,
        boxes: bool,
        features: Sequence[FeatureCache] = (),
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self._features = features
        self._part = slice(shard[0], None, shard[1])
        self._decoded = decoded
        self._sampler = sampler
        self._device = device
        self._with_boxes = boxes
        if boxes and (sampler.recipe.rotation or sampler.recipe.augment):
            raise InputError(
                "Boxes cannot follow `rotation` or `augment`. Leave them out of a proposer's recipe."
            )
        self._augment = augmentation(sampler.recipe, decoded.classes)
        weights = sampler.class_weights(lambda draw: self._labels(draw, self._window_from_disk(draw)).numpy())
        self._class_weights = None if weights is None else torch.from_numpy(weights).to(device)
        self._resident: dict[Path, Tensor] = {}
        if device.type == "cuda":
            share = _RESIDENT_SHARE_WITH_FEATURES if features else _RESIDENT_SHARE
            self.keep_resident(share * torch.cuda.mem_get_info(device)[0])

    def keep_resident(self, room: float = math.inf) -> None:
        """Hold on the device each cache that fits in `room` bytes, so that no step copies from it."""
        caches: list[FeatureCache | Decoded] = [*self._features, self._decoded]
        for cache in caches:
            if (total := int(cache.offsets[-1])) < room:
                room -= total
                whole = torch.empty(total, dtype=torch.uint8, device=self._device)
                for start in range(0, total, _UPLOAD_BYTES):
                    chunk = np.fromfile(cache.path, np.uint8, min(_UPLOAD_BYTES, total - start), offset=start)
                    whole[start : start + len(chunk)] = torch.from_numpy(chunk)
                self._resident[cache.path] = whole

    def give_up_resident(self) -> bool:
        """Read from the disk from now on, which changes no batch. False if nothing was resident."""
        held, self._resident = bool(self._resident), {}
        if held:
            say("The GPU is short of memory, so the training data will be read from the disk.")
        return held

    def stream(self, steps: range, workers: int | None = None) -> Iterator[Batch]:
        """The batch of each step. Workers are threads that read ahead; they never change a batch."""
        if workers is None:
            workers = 0 if self._device.type == "cpu" else 4
        draws = map(self._sampler.draws, steps)
        for size, reads in in_threads(self._read, draws, workers) if workers else map(self._read, draws):
            yield making_room(partial(self._assemble, size, reads), self.give_up_resident)

    def _read(self, draws: list[Draw]) -> tuple[tuple[int, int], list[_Read]]:
        """A batch's height and width, and whatever it needs from the disk."""

        def read(draw: Draw) -> _Read:
            on_disk = self._features and self._features[draw.flip].path not in self._resident
            window = None if self._decoded.path in self._resident else self._window_from_disk(draw)
            return _Read(draw, window, self._maps_from_disk(draw) if on_disk else None)

        return self._sampler.batch_shape(draws), [read(draw) for draw in draws[self._part]]

    def _window_from_disk(self, draw: Draw) -> Tensor:
        rows = self._decoded.rows(draw.image, draw.top, draw.top + draw.height)
        return self._pinned(torch.from_numpy(rows)[:, draw.left : draw.left + draw.width])

    def _maps_from_disk(self, draw: Draw) -> list[Tensor]:
        return [self._pinned(torch.from_numpy(each)) for each in self._features[draw.flip].read(draw.image)]

    def _pinned(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().pin_memory() if self._device.type == "cuda" else tensor

    def _window(self, draw: Draw) -> Tensor:
        """(height, width, depth) uint8."""
        decoded = self._decoded
        if decoded.path not in self._resident:
            return self._window_from_disk(draw)
        start, end = decoded.offsets[draw.image : draw.image + 2].tolist()
        whole = self._resident[decoded.path][start:end].view(*decoded.sizes[draw.image].tolist(), -1)
        return whole[draw.top : draw.top + draw.height, draw.left : draw.left + draw.width]

    def _maps(self, draw: Draw) -> list[Tensor]:
        """(height, width, channels) float16."""
        cache = self._features[draw.flip]
        if cache.path not in self._resident:
            return self._maps_from_disk(draw)
        (start, end), shapes = cache.offsets[draw.image : draw.image + 2], cache.shapes[draw.image]
        maps = self._resident[cache.path][start:end].view(torch.float16).split([*map(math.prod, shapes)])
        return [each.view(shape) for each, shape in zip(maps, shapes, strict=True)]

    def _assemble(self, size: tuple[int, int], reads: list[_Read]) -> Batch:
        shape, device = (len(reads), *size), self._device
        images = torch.full((*shape, self._decoded.channels), PADDING, dtype=torch.uint8, device=device)
        labels = torch.full(shape, VOID, dtype=torch.int16, device=device)
        for place, (draw, window, _) in enumerate(reads):
            window = upload(self._window(draw) if window is None else window, device)
            filled = (place, slice(draw.size[0]), slice(draw.size[1]))
            photo, truth = self._photo(draw, window), self._labels(draw, window)
            if draw.flip:
                photo, truth = photo.flip(1), truth.flip(1)
            images[filled], labels[filled] = self._augment(photo, truth, draw.seed)
        host_boxes = [self._boxes(read.draw) for read in reads] if self._with_boxes else None
        boxes = host_boxes and [upload(own, device) for own in host_boxes]
        cached = [read.features or self._maps(read.draw) for read in reads if self._features]
        features = stacked_features(cached, device) if cached else None
        images = images.permute(0, 3, 1, 2)
        return Batch(
            images, labels, self._class_weights, boxes=boxes, features=features, host_boxes=host_boxes
        )

    def _photo(self, draw: Draw, window: Tensor) -> Tensor:
        channels = self._decoded.channels
        # A CPU resizes four bytes a pixel as quickly as three, and in less time than it takes to drop one.
        planes = window if window.is_cpu and window.shape[-1] <= 4 else window[..., :channels]
        return warp(planes[None].permute(0, 3, 1, 2), draw.size)[0, :channels].permute(1, 2, 0)

    def _labels(self, draw: Draw, window: Tensor) -> Tensor:
        def resized(planes: Tensor) -> Tensor:
            return warp_labels(_integers(planes)[None], draw.size)[0].int()

        channels, label_bytes = self._decoded.channels, self._decoded.label_bytes
        labels = resized(window[..., channels : channels + label_bytes]) + VOID
        if draw.instance:
            instances = resized(window[..., channels + label_bytes :])
            labels = labels.masked_fill((instances != draw.instance) & (labels != VOID), _BACKGROUND)
        return labels

    def _boxes(self, draw: Draw) -> Tensor:
        height, width = draw.size
        corners = self._decoded.boxes(draw.image).reshape(-1, 2, 2) - (draw.left, draw.top)
        corners = np.clip(corners * (width / draw.width, height / draw.height), 0, (width, height))
        if draw.flip:
            corners[:, :, 0] = width - corners[:, ::-1, 0]
        visible = corners[(corners[:, 1] > corners[:, 0]).all(axis=1)]
        return torch.from_numpy(visible.reshape(-1, 4).astype(np.float32))


def _integers(planes: Tensor) -> Tensor:
    """Little-endian bytes along the last axis."""
    low = planes[..., 0]
    return low if planes.shape[-1] == 1 else low + 256 * planes[..., 1].int()
