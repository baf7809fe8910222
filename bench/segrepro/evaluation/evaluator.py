"""The one evaluator: a model and a split in, per-image counts out."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segrepro.adapters.masks import Masks
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.batches import Sample, batch_pixels, batches, block_size, shard_positions
from segrepro.evaluation.predictor import Predictor, check_class_names, evaluating
from segrepro.evaluation.scorers import Scorers
from segrepro.evaluation.shards import merge, shard_arrays
from segrepro.hardware import Hardware
from segrepro.progress import track
from segrepro.protocols import MaskSource, RegionSegmenter, Segmenter
from segrepro.readers.io.decode import as_ids
from segrepro.readers.io.prefetch import in_threads
from segrepro.readers.split import Split
from segrepro.scoring.ids import check_same_size
from segrepro.scoring.protocol import evenly_spaced, protocol_of, sampled
from segrepro.store.features import FeatureCache
from segrepro.store.results import Evaluation

__all__ = ["evaluate_split", "merge", "sampled"]

_FOR_STORED_MASKS = {"plain", "gallery", "boundary", "average", "max_images"}


def evaluate_split(
    model: Any,
    split: Split,
    options: EvaluationOptions,
    hardware: Hardware,
    *,
    scorers: Iterable[str] = ("plain",),
    folder: Path | None = None,
    proposals: Sequence[np.ndarray] | None = None,
    features: FeatureCache | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Evaluation:
    """Score a model with each of `scorers`, which `Evaluation` lists, in one forward pass.

    `folder` receives the gallery, and an unlabelled split's archives. `proposals` holds (n, 4) boxes for
    each image of the split, or of its `sampled` part. With a `shard` of (rank, world), the result is only
    for `merge`, which writes the files. `features` must be of the one view that `options` asks for.
    """
    check_class_names(model, split.dataset.classes)
    boxes = _for_sample(proposals, split, options) if isinstance(model, RegionSegmenter) else None
    split = sampled(split, options)
    positions = shard_positions(len(split), *shard)
    scoring = Scorers(scorers, split, options)
    _check_request(split, options, scoring, has_folder=folder is not None or shard[0] > 0)
    if isinstance(model, MaskSource) and not isinstance(model, Segmenter):
        _score_masks(model, split, positions, options, scoring)
    else:
        predictor = Predictor(
            model,
            len(split.dataset.classes),
            options,
            hardware,
            heads=scoring.heads,
            crf="crf" in scoring.names,
            regions=boxes is not None,
        )
        _score_model(predictor, split, positions, boxes, features, scoring)
    part = Evaluation(
        ids=tuple(split.ids[position] for position in positions),
        classes=split.dataset.classes,
        protocol=protocol_of(split, options),
        counts=scoring.counts(),
        arrays=scoring.arrays() | shard_arrays(positions, scoring.files, folder),
    )
    return merge([part]) if shard[1] == 1 else part


def _check_request(split: Split, options: EvaluationOptions, scoring: Scorers, has_folder: bool) -> None:
    subject = f"The {split.name} split of {split.dataset.name}"
    if not len(split):
        raise InputError(f"{subject} has no images to score. Choose another.")
    if not split.labelled and options.oracle:
        raise InputError(f"{subject} has no labels for `oracle` to tell the model. Choose another.")
    if not split.labelled and not has_folder:
        raise InputError(f"{subject} has no labels. Choose another, or give a folder for its predictions.")
    if scoring.pictured and not has_folder:
        raise InputError("The gallery needs a folder to be written in.")


def _for_sample(
    proposals: Sequence[np.ndarray] | None, split: Split, options: EvaluationOptions
) -> Sequence[np.ndarray] | None:
    positions = evenly_spaced(len(split), options.max_images)
    if proposals is None or len(proposals) == len(positions):
        return proposals
    if len(proposals) != len(split):
        raise InputError(f"There are proposals for {len(proposals)} images, but the split has {len(split)}.")
    return [proposals[position] for position in positions]


def _score_model(
    predictor: Predictor,
    split: Split,
    positions: Sequence[int],
    proposals: Sequence[np.ndarray] | None,
    features: FeatureCache | None,
    scoring: Scorers,
) -> None:
    def read(position: int) -> Sample:
        truth = split.labels(position) if split.labelled else None
        boxes = None if proposals is None else proposals[position].reshape(-1, 4)
        maps = features.read(features.positions[split.ids[position]]) if features else None
        return Sample(position, split.ids[position], split.image(position), truth, boxes, maps)

    def finished() -> Iterable[Sample]:
        pixels = batch_pixels(predictor.classes, predictor.options, predictor.hardware)
        for batch in batches(read, positions, block_size(len(split)), pixels, predictor.options.warp):
            scoring.score(batch, predictor)
            yield from batch

    with evaluating(predictor.model, predictor.hardware):
        for _ in track(finished(), f"Evaluating on {split.dataset.name}", len(positions)):
            pass


def _score_masks(
    source: MaskSource, split: Split, positions: Sequence[int], options: EvaluationOptions, scoring: Scorers
) -> None:
    if refused := sorted({*scoring.names, *options.model_dump(exclude_defaults=True)} - _FOR_STORED_MASKS):
        raise InputError(
            f"Stored masks have no scores, which {', '.join(refused)} would need. Evaluate the model instead."
        )
    if isinstance(source, Masks):
        source.read_as(split.dataset)

    def read(position: int) -> tuple[Sample, np.ndarray]:
        image_id = split.ids[position]
        where = f"The prediction for {image_id}"
        truth = split.labels(position) if split.labelled else None
        # Where the photo is not shown, the truth gives the size without the cost of decoding it.
        image = split.image(position) if truth is None or position in scoring.pictured else truth
        mask = split.dataset.from_file_ids(as_ids(np.asarray(source.mask(image_id)), where), where)
        check_same_size(mask.shape, where, image.shape[:2], "its image")
        return Sample(position, image_id, image, truth), mask

    for sample, labels in track(in_threads(read, positions), "Scoring masks", len(positions)):
        scoring.score_mask(sample, labels)
