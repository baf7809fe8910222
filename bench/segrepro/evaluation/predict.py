"""Masks and overlays for images that belong to no dataset."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.batches import Sample, batch_pixels, batches, block_size, within_memory
from segrepro.evaluation.predictor import Predictor, evaluating
from segrepro.hardware import Hardware
from segrepro.outputs import Outputs
from segrepro.progress import track
from segrepro.readers.dataset import Dataset
from segrepro.readers.io.bands import as_rgb, to_bytes
from segrepro.readers.io.decode import read_image
from segrepro.readers.io.pairing import IMAGE_SUFFIXES, normalised, walk
from segrepro.readers.io.palette import write_mask
from segrepro.readers.io.prefetch import in_threads

FOLDERS = ("predictions", "overlays")
"""Not `masks`, which is where a dataset beside the images would keep its truth."""


def predict_images(
    model: Any,
    paths: Iterable[Path],
    colours: np.ndarray,
    options: EvaluationOptions,
    hardware: Hardware,
    out: Path,
    dataset: Dataset | None = None,
) -> list[tuple[Path, Path]]:
    """Write a palette mask of class indices and an overlay for each image, and return their paths.

    `paths` are images or folders of them. Outputs keep each image's path below the folder they all share.
    With `dataset`, masks hold the ids of its label files instead. `colours` are the classes', (C, 3).
    """
    predictor = Predictor(model, len(colours), options, hardware)
    photos = _photos(paths, out)
    names = [[f"{folder}/{name}" for folder in FOLDERS] for name in _output_names(photos)]
    outputs = Outputs(out, chain.from_iterable(names), photos)

    def read(position: int) -> Sample:
        photo = photos[position]
        return Sample(
            position, str(photo), to_bytes(read_image(photo), getattr(model, "pixel_range", None), photo)
        )

    def label(batch: Sequence[Sample]) -> list[tuple[Sample, np.ndarray]]:
        scored = predictor(batch)
        return list(
            zip(batch, [labels.cpu().numpy() for labels in scored.labels(scored.scores)], strict=True)
        )

    def labelled() -> Iterator[tuple[Sample, np.ndarray]]:
        pixels = batch_pixels(len(colours), options, hardware)
        whole = batches(read, range(len(photos)), block_size(len(photos)), pixels, options.warp)
        with closing(whole):
            yield from chain.from_iterable(within_memory(label, whole, hardware))

    def write(finished: tuple[Sample, np.ndarray]) -> None:
        sample, labels = finished
        mask, overlay = names[sample.position]
        with outputs.replacing(mask) as draft:
            if dataset:
                dataset.write_labels(draft, labels)
            else:
                write_mask(draft, labels, colours)
        with outputs.replacing(overlay) as draft:
            Image.fromarray(as_rgb(sample.image) // 2 + (colours // 2)[labels]).save(
                draft, "PNG", compress_level=1
            )

    with closing(outputs), evaluating(model, hardware):
        for _ in track(in_threads(write, labelled()), "Predicting", len(photos)):
            pass
    return [(out / mask, out / overlay) for mask, overlay in names]


def _photos(paths: Iterable[Path], out: Path) -> list[Path]:
    earlier = [(out / folder).resolve() for folder in FOLDERS]
    photos = []
    for path in map(Path, paths):
        if path.is_dir():
            found = sorted(file for _, file in walk(path, IMAGE_SUFFIXES))
            found = [file for file in found if not any(map(file.resolve().is_relative_to, earlier))]
            if not found:
                raise InputError(f"{path} holds no images, outputs in {out} aside. Check the path.")
            photos += found
        elif path.is_file():
            photos.append(path)
        else:
            raise InputError(f"There is no image at {path}. Check the path.")
    if not photos:
        raise InputError("Give at least one image.")
    # Not `resolve`: a link's own name is the one that its user knows.
    return list(dict.fromkeys(Path(os.path.abspath(photo)) for photo in photos))  # noqa: PTH100


def _output_names(photos: Sequence[Path]) -> list[str]:
    """Distinct even where case is ignored. Equal stems keep their extension, or gain a number."""
    root = os.path.commonpath([photo.parent for photo in photos])
    relative = [photo.relative_to(root) for photo in photos]
    stems = Counter(_folded(path.with_suffix("")) for path in relative)
    names, taken = [], set()
    for path in relative:
        name = base = str(path if stems[_folded(path.with_suffix(""))] > 1 else path.with_suffix(""))
        number = 1
        while _folded(name) in taken:
            number += 1
            name = f"{base}-{number}"
        taken.add(_folded(name))
        names.append(f"{name}.png")
    return names


def _folded(name: object) -> str:
    return normalised(str(name)).casefold()
