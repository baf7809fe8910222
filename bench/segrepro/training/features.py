"""Runs a model's frozen trunk once over a split, to fill the feature cache."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segrepro.adapters.support.resize import warp
from segrepro.catalog.advice import SMALLER_VIEW
from segrepro.catalog.definitions import FeatureView
from segrepro.errors import InputError, SegreproError
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.out_of_memory import Halving, advising
from segrepro.progress import say, track
from segrepro.protocols import Cacheable
from segrepro.readers.dataset import Split
from segrepro.readers.io.prefetch import in_threads
from segrepro.scoring.protocol import evenly_spaced
from segrepro.store.features import FEATURE_INDEX, FeatureCache
from segrepro.training.allocator import keep_freed_memory
from segrepro.training.interrupts import interrupts_deferred

COMMIT_SECONDS = 30.0
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**18, 2**22
_SAMPLED_IMAGES = 5
_SAME_TRUNK_ERROR = 0.2
"""Relative. Rounding to bfloat16 on another machine stays well below it, and other weights far above."""


def cache_features(
    model: Any, split: Split, view: FeatureView, hardware: Hardware, folder: Path
) -> FeatureCache:
    """Fill the cache in `folder`, from wherever an earlier attempt stopped."""
    cache = FeatureCache(folder)
    if len(cache) and (mismatch := cache_mismatch(model, split, view, hardware, cache)):
        say(f"{mismatch}. Starting again.")
        (folder / FEATURE_INDEX).unlink()
        cache = FeatureCache(folder)
    if len(cache):
        say(f"Resuming from image {len(cache)}.")
    else:
        cache.weights, cache.precision = _frozen_digest(model), hardware.precision
    if hardware.device.type == "cpu":
        keep_freed_memory(cache)
    remaining = range(len(cache), len(split))
    images = in_threads(lambda position: _viewed(model, split, position, view), remaining)
    images = track(images, f"Caching features of {split.dataset.name}/{split.name}", len(remaining))
    started, cpu_started = time.perf_counter() - cache.seconds, time.process_time() - cache.cpu_seconds

    def commit() -> None:
        cache.seconds, cache.cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        cache.commit()

    try:
        committed = time.monotonic()
        batches = _batches(images, _GPU_BATCH_PIXELS if hardware.is_gpu else _CPU_BATCH_PIXELS)
        halving, extract = Halving(), partial(_extract, model, hardware=hardware)
        with evaluating(model, hardware):
            for maps in (maps for batch in batches for maps in halving.map(extract, batch)):
                with interrupts_deferred():
                    cache.append(zip(split.ids[len(cache) :], zip(*maps, strict=True), strict=False))
                    if time.monotonic() - committed >= COMMIT_SECONDS:
                        commit()
                        committed = time.monotonic()
    except KeyboardInterrupt:
        commit()
        raise
    commit()
    return cache


def cache_bytes(model: Any, split: Split, view: FeatureView, hardware: Hardware) -> int:
    """The size of the split's cache, from one image's features and a few images' sizes."""
    images = [_viewed(model, split, each, view) for each in evenly_spaced(len(split), _SAMPLED_IMAGES)]
    with evaluating(model, hardware):
        first = sum(each.nbytes for each in _extract(model, images[:1], hardware))
    return round(len(split) * first * float(np.mean([image.numel() for image in images])) / images[0].numel())


def cache_mismatch(
    model: Any, split: Split, view: FeatureView, hardware: Hardware, cache: FeatureCache
) -> str | None:
    """Why the cache is not what the model would compute here, if it is not.

    A key cannot see new weights under an old name, what `precision=auto` comes to, or a changed library.
    """
    if cache.weights and cache.weights != _frozen_digest(model):
        return f"{cache.path} was computed by other weights than this trunk's"
    if cache.precision not in ("", hardware.precision):
        return f"{cache.path} was computed in {cache.precision}, and this job runs in {hardware.precision}"
    with evaluating(model, hardware):
        fresh = [each[0] for each in _extract(model, [_viewed(model, split, 0, view)], hardware)]
    for new, old in zip(fresh, cache.read(cache.positions[split.ids[0]]), strict=True):
        new, old = new.astype(np.float32), old.astype(np.float32)
        if new.shape != old.shape or np.linalg.norm(new - old) > _SAME_TRUNK_ERROR * np.linalg.norm(old):
            return f"{cache.path} does not hold what this trunk computes: its weights or code have changed"
    return None


def _frozen_digest(model: Any) -> str:
    """Of the weights and statistics of the trunk's frozen layers, whatever the model calls them."""
    hashed = hashlib.sha256()
    trunks = model.trunks() if hasattr(model, "trunks") else []
    for layer in (layer for trunk in trunks for layer in trunk.modules()):
        weights = list(layer.parameters(recurse=False))
        if weights and not any(weight.requires_grad for weight in weights):
            for tensor in (*weights, *layer.buffers(recurse=False)):
                hashed.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def _viewed(model: Any, split: Split, position: int, view: FeatureView) -> Tensor:
    """(1, K, H, W) uint8: the image as a training batch would hold it."""
    image = torch.tensor(split.image(position))[None].permute(0, 3, 1, 2)
    height, width = (max(1, round(side)) for side in view.resized(*image.shape[-2:]))
    image = warp(warp(image, (height, width)), getattr(model, "input_shape", (height, width)))
    return image.flip(-1) if view.flip else image


def _batches(images: Iterator[Tensor], pixels: int) -> Iterator[list[Tensor]]:
    """Consecutive images of one size."""
    for (height, width), alike in groupby(images, lambda image: image.shape[-2:]):
        while batch := list(islice(alike, max(1, pixels // (height * width)))):
            yield batch


def _extract(model: Any, images: Sequence[Tensor], hardware: Hardware) -> list[np.ndarray]:
    """The (N, h, w, channels) float16 maps of images of one size, within `evaluating`."""
    if not isinstance(model, Cacheable):
        raise InputError(f"{type(model).__name__} has no frozen_features(). Use --set cache_features=false.")
    task = "the features of one image of {1}×{0} pixels".format(*images[0].shape[-2:])
    with advising(hardware, task, SMALLER_VIEW), forward_pass(hardware):
        maps = model.frozen_features(torch.cat(list(images)).to(hardware.device))
        maps = [
            each.permute(0, 2, 3, 1).to(torch.float16, memory_format=torch.contiguous_format) for each in maps
        ]
    if not maps:
        raise InputError("cache_features needs a frozen trunk. Set frozen_stages, or cache_features=false.")
    if not all(each.sum(dtype=torch.float32).isfinite() for each in maps):
        raise SegreproError(
            "The trunk's features are NaN, or too large for float16. Use --set cache_features=false."
        )
    return [each.contiguous().cpu().numpy() for each in maps]
