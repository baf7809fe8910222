"""The one evaluator: a model and a split in, per-image counts out."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.batches import (
    Sample,
    batch_pixels,
    batches,
    block_size,
    shard_positions,
    within_memory,
)
from segrepro.evaluation.exhibits import attachment_names
from segrepro.evaluation.pairs import present_in
from segrepro.evaluation.predictor import Predictor, check_class_names, evaluating
from segrepro.evaluation.scorers import Scorers
from segrepro.evaluation.shards import Shard, merge
from segrepro.evaluation.stored_masks import evaluate_stored_masks, is_stored_masks
from segrepro.hardware import Hardware
from segrepro.outputs import Outputs
from segrepro.progress import track
from segrepro.protocols import RegionSegmenter
from segrepro.readers.split import Split
from segrepro.scoring.protocol import evenly_spaced, sampled
from segrepro.store.features import FeatureCache
from segrepro.store.results import Evaluation


def evaluate_split(
    model: Any,
    split: Split,
    options: EvaluationOptions,
    hardware: Hardware,
    *,
    scorers: Collection[str] = ("plain",),
    folder: Path | None = None,
    **cached: Any,
) -> Evaluation:
    """Score a model with each of `scorers`, which `Evaluation` lists, in one forward pass.

    `folder` is where the caller will save the result. It is checked first, and brings thumbnails.
    `cached` holds the proposals and features of `evaluate_shard`.
    """
    if names := attachment_names(sampled(split, options), scorers):
        if folder is None:
            raise InputError(
                "A gallery, or a split with no labels, needs a folder for its files. Give `out`."
            )
        Outputs(folder, names)
    if is_stored_masks(model):
        return evaluate_stored_masks(model, split, options, scorers, thumbnails=bool(folder))
    return merge(
        [evaluate_shard(model, split, options, hardware, scorers=scorers, thumbnails=bool(folder), **cached)]
    )


def evaluate_shard(
    model: Any,
    split: Split,
    options: EvaluationOptions,
    hardware: Hardware,
    *,
    scorers: Iterable[str] = ("plain",),
    proposals: Sequence[np.ndarray] | None = None,
    features: FeatureCache | None = None,
    shard: tuple[int, int] = (0, 1),
    thumbnails: bool = True,
) -> Shard:
    """The part of `evaluate_split` that falls to one (rank, world), for `merge`.

    `proposals` holds (n, 4) boxes for each image of the split, or of its `sampled` part. `features` must be
    of the one view that `options` asks for.
    """
    split = split.within(getattr(model, "pixel_range", None))
    proposals = _for_sample(proposals, split, options) if isinstance(model, RegionSegmenter) else None
    split = _checked(model, split, options)
    positions, classes = shard_positions(len(split), *shard), len(split.dataset.classes)
    scoring = Scorers(scorers, split, options, thumbnails)
    predictor = Predictor(
        model, classes, options, hardware, scoring.heads, "crf" in scoring.names, proposals is not None
    )
    informed = options.oracle or {"truth-filter", "sweep"} & {*scoring.names}

    def read(position: int) -> Sample:
        truth = split.labels(position) if split.labelled else None
        boxes = None if proposals is None else proposals[position].reshape(-1, 4)
        maps = features.read(features.positions[split.ids[position]]) if features else None
        return Sample(position, split.ids[position], split.image(position), truth, boxes, maps)

    def score(batch: Sequence[Sample]) -> Sequence[Sample]:
        known = (np.ascontiguousarray(sample.truth) for sample in batch if sample.truth is not None)
        truths = [torch.tensor(truth, device=hardware.device) for truth in known]
        present = present_in(truths, classes) if informed else None
        scoring.add(predictor(batch, present), truths, present)
        return batch

    pixels = batch_pixels(classes, options, hardware)
    whole = batches(read, positions, block_size(len(split)), pixels, options.warp)
    with evaluating(model, hardware), closing(whole):
        finished = chain.from_iterable(within_memory(score, whole, hardware))
        for _ in track(finished, f"Evaluating on {split.dataset.name}", len(positions)):
            pass
    return scoring.shard


def _checked(model: object, split: Split, options: EvaluationOptions) -> Split:
    """The images to score, if this model can be scored on them."""
    check_class_names(model, split.dataset.classes)
    subject = f"The {split.name} split of {split.dataset.name}"
    if not len(split):
        raise InputError(f"{subject} has no images to score. Choose another.")
    if not split.labelled and options.oracle:
        raise InputError(f"{subject} has no labels for `oracle` to tell the model. Choose another.")
    return sampled(split, options)


def _for_sample(
    proposals: Sequence[np.ndarray] | None, split: Split, options: EvaluationOptions
) -> Sequence[np.ndarray] | None:
    positions = evenly_spaced(len(split), options.max_images)
    if proposals is None or len(proposals) == len(positions):
        return proposals
    if len(proposals) != len(split):
        raise InputError(f"There are proposals for {len(proposals)} images, but the split has {len(split)}.")
    return [proposals[position] for position in positions]
