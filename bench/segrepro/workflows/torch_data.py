"""Reads the (image, mask) pairs of a torch Dataset or DataLoader as arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from segrepro.errors import InputError
from segrepro.progress import track
from segrepro.protocols import VOID

Pair = tuple[np.ndarray, np.ndarray]

_CHECKED_FOR_RANDOMNESS = 12
_SAMPLER_PASSES = 32
"""How long an endless sampler is followed, in lengths of its dataset."""
_MASK_KEYS = ("mask", "label", "labels", "target")


def pairs(source: Any, classes: int, void: int | None) -> Iterator[Pair]:
    """(H, W, 3) uint8 or float32 images, and (H, W) labels with VOID. Each is read once."""
    samples, count = _samples(source)
    kinds, has_void, has_object = set(), False, False
    for position, sample in enumerate(track(samples, "Reading the dataset", count) if count else samples):
        where = f"Sample {position} of the dataset"
        image, mask = _arrays(sample, where)
        labels = _labels(mask, classes, void, where)
        image = _channels_last(image, labels.shape, where, isinstance(_split(sample, where)[0], Tensor))
        kinds.add(image.dtype)
        if len(kinds) > 1:
            raise InputError(f"{where} is {image.dtype}, and those before it are not. Give all in one type.")
        has_void, has_object = has_void or labels.min() == VOID, has_object or labels.max() > 0
        yield image, labels
    if void == 255 and has_void and not has_object:
        raise InputError(
            "The dataset's masks hold only 0 and 255, and 255 is void, so predicting nothing would score "
            "100. If 255 marks the object, give `mask // 255`. If it is unlabelled, make it -1, with void=-1."
        )
    if not kinds:
        raise InputError(
            "The dataset gave no samples. If it is an iterator that was used up, make a new one."
        )


def refuse_random(source: Any) -> None:
    """Training reads each sample once, which would freeze a random transform at its first draw."""
    dataset: Any = source.dataset if isinstance(source, data.DataLoader) else source
    for position in range(min(_CHECKED_FOR_RANDOMNESS, len(dataset)) if _is_indexed(dataset) else 0):
        first, second = (_split(dataset[position], f"Sample {position} of the dataset") for _ in range(2))
        if not all(
            np.array_equal(_array(a), _array(b), equal_nan=True) for a, b in zip(first, second, strict=True)
        ):
            raise InputError(
                f"Sample {position} of the dataset differs each time it is read. segrepro reads it once, and "
                "augments by itself so that a run can be repeated and resumed. Take the random transforms "
                "out, and give them as augment=TRANSFORM, or as crop, scales, rotation and colour_jitter."
            )


def _is_indexed(dataset: Any) -> bool:
    return (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, data.IterableDataset)
    )


def _samples(source: Any) -> tuple[Iterable[Any], int]:
    """The samples, and their number if it is known. A loader neither shuffles them nor drops the last."""
    if not isinstance(source, data.DataLoader):
        return ((source[i] for i in range(len(source))), len(source)) if _is_indexed(source) else (source, 0)
    order = _positions(source) if _is_indexed(source.dataset) else None
    plain = source.batch_sampler is None or source.collate_fn is data.default_collate
    loader = data.DataLoader(
        source.dataset,
        None
        if plain
        else 1,  # A collate function may prepare the samples, and must not pad them to each other.
        sampler=order,
        num_workers=source.num_workers,
        collate_fn=_unchanged if source.collate_fn is data.default_collate else source.collate_fn,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
        generator=torch.Generator(),
    )
    return loader if plain else map(_only_sample, loader), len(order or ())


def _positions(loader: Any) -> list[int]:
    """The samples that a loader can draw, in order. A sampler may be all that splits train from val."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, data.SequentialSampler | data.RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    draws = islice(sampler, _SAMPLER_PASSES * len(loader.dataset))
    return sorted({int(position) for draw in draws for position in np.ravel(draw)})


def _unchanged(sample: Any) -> Any:
    return sample


def _only_sample(batch: Any) -> Any:
    if isinstance(batch, list) and len(batch) == 1:
        return batch[0]
    return tuple(each[0] for each in _split(batch, "A batch of the loader"))


def _split(sample: Any, where: str) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and "image" in sample and (keys := [k for k in _MASK_KEYS if k in sample]):
        return sample["image"], sample[keys[0]]
    if isinstance(sample, tuple | list) and len(sample) >= 2:
        return sample[0], sample[1]
    raise InputError(
        f'{where} is a {type(sample).__name__}. Give (image, mask), or a dict with "image" and "mask".'
    )


def _arrays(sample: Any, where: str) -> Pair:
    image, mask = _split(sample, where)
    if isinstance(image, Image.Image) and image.mode in ("P", "RGBA", "LA", "CMYK", "1"):
        image = image.convert("RGB")
    return _array(image), _array(mask)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def _labels(mask: np.ndarray, classes: int, void: int | None, where: str) -> np.ndarray:
    if mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
        mask = mask[0] if mask.shape[0] == 1 else mask[..., 0]
    if mask.ndim != 2 or not mask.size or mask.dtype.kind not in "iubf":
        raise InputError(
            f"{where} has a mask of {mask.dtype} and shape {mask.shape}. Give (H, W) class indices, "
            "with no colours and no one-hot channels."
        )
    if mask.dtype.kind == "f" and (mask != mask.round()).any():
        raise InputError(
            f"{where} has a mask with fractions. Give class indices: ToTensor divides them by 255, and a "
            "bilinear resize blends them."
        )
    labels = mask.astype(np.int64)
    is_void = labels == (VOID if void is None else void)
    unknown = labels[((labels < 0) | (labels >= classes)) & ~is_void]
    if len(unknown):
        raise InputError(
            f"{where} has the label {unknown[0]}, and the classes are 0 to {classes - 1}. Correct `classes`, "
            f"or pass void={unknown[0]} if it marks unlabelled pixels."
        )
    labels[is_void] = VOID
    return labels.astype(np.int16)


def _channels_last(image: np.ndarray, size: tuple[int, ...], where: str, channels_first: bool) -> np.ndarray:
    """The mask's size tells the layout. If it fits both, a tensor is (C, H, W) and an array (H, W, C)."""
    layouts = [image[..., None]] if image.ndim == 2 else []
    if image.ndim == 3:
        layouts = [image.transpose(1, 2, 0), image][:: 1 if channels_first else -1]
    fitting = [each for each in layouts if each.shape in ((*size, 3), (*size, 1))]
    if not fitting:
        raise InputError(
            f"{where} has an image of shape {image.shape} and a mask of shape {size}. Give RGB or grey "
            "images of the mask's size. More bands are read from a folder of TIFF files."
        )
    if image.dtype != np.uint8 and (image.dtype.kind != "f" or not np.isfinite(image).all()):
        raise InputError(f"{where} has an image of {image.dtype}. Give uint8, or floats that are all finite.")
    return np.broadcast_to(fitting[0], (*size, 3)).astype(
        np.uint8 if image.dtype == np.uint8 else np.float32, "C"
    )
