"""Turns draws into augmented batches on the training device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from segrepro.adapters.support.resize import warp, warp_labels
from segrepro.evaluation.batches import stacked_features
from segrepro.protocols import VOID, Batch
from segrepro.readers.io.prefetch import in_threads
from segrepro.store.features import FeatureCache
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Draw, Sampler

_PADDING = 116  # near the mean of photographs, so padding normalises to about zero
_BACKGROUND = 0
_RESIDENT_SHARE = 0.3  # of the GPU's free memory; the network needs the rest
_UPLOAD_BYTES = 2**28

_Pixels = tuple[int, int, list[tuple[Draw, Tensor]], list[list[np.ndarray]]]
"""A batch's height and width, the window of each of its draws, and their cached features if any."""


class Batches:
    """With a `shard` of (rank, world), each batch is that rank's part, padded as the whole would be.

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
        weights = sampler.class_weights()
        self._class_weights = None if weights is None else torch.from_numpy(weights).to(device)
        self._resident: Tensor | None = None
        if (
            device.type == "cuda"
            and decoded.offsets[-1] < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self.keep_resident()

    def keep_resident(self) -> None:
        """Hold the whole decoded split on the device, so that no step copies pixels to it."""
        total = int(self._decoded.offsets[-1])
        self._resident = torch.empty(total, dtype=torch.uint8, device=self._device)
        for start in range(0, total, _UPLOAD_BYTES):
            chunk = np.fromfile(self._decoded.path, np.uint8, min(_UPLOAD_BYTES, total - start), offset=start)
            self._resident[start : start + len(chunk)] = torch.from_numpy(chunk)

    def stream(self, steps: range, workers: int | None = None) -> Iterator[Batch]:
        """The batch of each step. Workers are threads that read ahead; they never change a batch."""
        if workers is None:
            workers = 4 if self._device.type == "cuda" and self._resident is None else 0
        draws = map(self._sampler.draws, steps)
        for pixels in in_threads(self._read, draws, workers) if workers else map(self._read, draws):
            yield self._assemble(pixels)

    def _read(self, draws: list[Draw]) -> _Pixels:
        height, width = self._sampler.crop or map(max, zip(*(draw.size for draw in draws), strict=True))
        own = draws[self._part]
        features = [self._features[draw.flip].read(draw.image) for draw in own if self._features]
        return height, width, [(draw, self._window(draw)) for draw in own], features

    def _window(self, draw: Draw) -> Tensor:
        """(height, width, depth) uint8."""
        decoded, columns = self._decoded, slice(draw.left, draw.left + draw.width)
        if self._resident is not None:
            start, end = decoded.offsets[draw.image : draw.image + 2].tolist()
            whole = self._resident[start:end].view(*decoded.sizes[draw.image].tolist(), decoded.depth)
            return whole[draw.top : draw.top + draw.height, columns]
        rows = decoded.rows(draw.image, draw.top, draw.top + draw.height)
        window = torch.from_numpy(rows)[:, columns]
        return window.contiguous().pin_memory() if self._device.type == "cuda" else window

    def _assemble(self, pixels: _Pixels) -> Batch:
        height, width, windows, cached = pixels
        shape = (len(windows), height, width)
        images = torch.full(
            (*shape, self._decoded.channels), _PADDING, dtype=torch.uint8, device=self._device
        )
        labels = torch.full(shape, VOID, dtype=torch.int16, device=self._device)
        for place, (draw, window) in enumerate(windows):
            window = window.to(self._device, non_blocking=True)
            filled = (place, slice(draw.size[0]), slice(draw.size[1]))
            for batch, sample in ((images, self._photo(draw, window)), (labels, self._labels(draw, window))):
                batch[filled] = sample.flip(1) if draw.flip else sample
        boxes = [self._boxes(draw) for draw, _ in windows] if self._with_boxes else None
        features = stacked_features(cached, self._device) if cached else None
        return Batch(images.permute(0, 3, 1, 2), labels, self._class_weights, boxes=boxes, features=features)

    def _photo(self, draw: Draw, window: Tensor) -> Tensor:
        planes = window[None, :, :, : self._decoded.channels].permute(0, 3, 1, 2)
        return warp(planes, draw.size)[0].permute(1, 2, 0)

    def _labels(self, draw: Draw, window: Tensor) -> Tensor:
        channels, label_bytes = self._decoded.channels, self._decoded.label_bytes
        labels = _integers(window[..., channels : channels + label_bytes]) + VOID
        if draw.instance:
            instances = _integers(window[..., channels + label_bytes :])
            labels = labels.masked_fill((instances != draw.instance) & (labels != VOID), _BACKGROUND)
        return warp_labels(labels[None], draw.size)[0]

    def _boxes(self, draw: Draw) -> Tensor:
        height, width = draw.size
        corners = self._decoded.boxes(draw.image).reshape(-1, 2, 2) - (draw.left, draw.top)
        corners = np.clip(corners * (width / draw.width, height / draw.height), 0, (width, height))
        if draw.flip:
            corners[:, :, 0] = width - corners[:, ::-1, 0]
        visible = corners[(corners[:, 1] > corners[:, 0]).all(axis=1)]
        return torch.from_numpy(visible.reshape(-1, 4).astype(np.float32)).to(self._device, non_blocking=True)


def _integers(planes: Tensor) -> Tensor:
    """Little-endian bytes along the last axis."""
    low = planes[..., 0].int()
    return low if planes.shape[-1] == 1 else low + 256 * planes[..., 1].int()
