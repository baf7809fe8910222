"""Runs a model under the evaluation options, holds it to its contract, and turns scores into labels."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.catalog.advice import SMALLER_MODEL
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError, SegreproError, unknown_name
from segrepro.evaluation.batches import Sample, stacked_features
from segrepro.evaluation.tta import View, log_of, over_views
from segrepro.hardware import Hardware
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.fast_path import ForwardPasses
from segrepro.out_of_memory import advising
from segrepro.progress import say
from segrepro.protocols import OracleSegmenter, Prediction, RegionSegmenter, Segmenter
from segrepro.readers.io.opening import check_size

MAX_CRF_SCORES = 2**26
"""Pixels times classes in one image. The CRF works on every pixel's probabilities."""

_RULED_OUT = -1e4
"""Stands in for a score of −∞, which would turn into NaN when it is interpolated."""


@contextmanager
def evaluating(model: object, hardware: Hardware) -> Iterator[None]:
    """Put a torch model on the device in evaluation mode, and give each layer its mode back afterwards."""
    with advising(hardware, "the model's weights", SMALLER_MODEL):
        network = hardware.place(model) if isinstance(model, nn.Module) else nn.Module()
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        with torch.inference_mode():
            yield
    finally:
        network.train(modes[network])
        for layer, training in modes.items():
            layer.training = training


def check_class_names(model: object, classes: Sequence[str]) -> None:
    """Refuse weights that were trained for other classes, or for the same in another order.

    Case, spaces and punctuation may differ, and a name may be a list of synonyms. Long lists, such as
    ADE20K's, circulate in several wordings, so one name in ten may differ if it names no other class.
    """
    names = getattr(model, "class_names", None) or classes
    if list(names) == list(map(str, range(len(classes)))):  # It was given only their number.
        return
    pairs = enumerate(zip_longest(names, classes, fillvalue=""))
    differing = [(index, own, wanted) for index, (own, wanted) in pairs if not _same_class(own, wanted)]
    owned, listed = set(map(_spelling, names)), set(map(_spelling, classes))
    moved = [each for each in differing if _spelling(each[1]) in listed or _spelling(each[2]) in owned]
    if not differing:
        return
    index, own, wanted = (moved or differing)[0]
    own, wanted = (f'"{name}"' if name else "missing" for name in (own, wanted))
    example = f"class {index} is {own} in the model and {wanted} in the dataset"
    if moved or len(names) != len(classes) or len(differing) > len(classes) // 10:
        raise InputError(
            f"The model's {len(names)} classes are not the dataset's {len(classes)}: {example}. "
            "Use the dataset that it was trained on, or correct the class list or the model's class_names."
        )
    say(f"Taking {len(differing)} of {len(classes)} class names as other words for the same: {example}.")


def _same_class(own: str, wanted: str) -> bool:
    synonyms = [{_spelling(name), *map(_spelling, re.split("[,;]", name))} for name in (own, wanted)]
    return bool(set.intersection(*synonyms) - {""}) or own == wanted


def _spelling(name: str) -> str:
    return re.sub(r"[\s_/-]", "", name).casefold()


@dataclass(frozen=True)
class Scored:
    """A batch, and a model's scores for it."""

    samples: Sequence[Sample]
    view: View
    """The whole images as the model was given them: warped, if that was asked for."""
    heads: dict[str, Tensor]
    label_logits: Tensor | None

    @property
    def scores(self) -> Tensor:
        return next(iter(self.heads.values()))

    def labels(self, scores: Tensor, allowed: Tensor | None = None) -> list[Tensor]:
        """Each image's (H, W) int16 labels, at its own size."""
        maps = upsample_argmax(scores, self.view.size, allowed, dtype=torch.int16)
        return [_unwarped(labels, sample.size) for labels, sample in zip(maps, self.samples, strict=True)]

    def refined(self, scores: Tensor) -> Tensor:
        """Log-probabilities at the images' size, after a dense CRF."""
        from segrepro.kernels.crf import dense_crf

        refined = []
        for image, own in zip(self.view.images, scores, strict=True):
            probabilities = F.interpolate(own[None].float(), self.view.size, mode="bilinear")[0].softmax(
                dim=0
            )
            refined.append(log_of(dense_crf(image[:3].permute(1, 2, 0), probabilities)))
        return torch.stack(refined) if len(refined) > 1 else refined[0][None]


def _unwarped(labels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize labels back to the image's size, by the nearest pixel centre."""
    for axis, length in enumerate(size):
        if labels.shape[axis] != length:
            centres = 2 * torch.arange(length, device=labels.device) + 1
            labels = labels.index_select(axis, centres * labels.shape[axis] // (2 * length))
    return labels


@dataclass(frozen=True)
class Predictor:
    model: Any
    classes: int
    options: EvaluationOptions
    hardware: Hardware
    heads: Sequence[str] = ()
    """Those wanted besides the model's answer."""
    crf: bool = False
    """Whether the caller will refine the scores, even if the options do not."""
    regions: bool = False
    """Whether the samples come with proposals."""

    def __post_init__(self) -> None:
        options, name = self.options, type(self.model).__name__
        if options.oracle and not isinstance(self.model, OracleSegmenter):
            raise InputError(
                f"{name} cannot be told an image's classes: it has no predict_knowing(). "
                "Turn `oracle` off; the truth-filter scorer works with any model."
            )
        if not (options.oracle or self.regions or isinstance(self.model, Segmenter)):
            needs = "stored proposals" if isinstance(self.model, RegionSegmenter) else "a predict() method"
            raise InputError(f"{name} cannot label images without {needs}.")
        if options.window_stride and options.window_stride > (options.window or 0):
            raise InputError(
                f"window_stride={options.window_stride} needs a `window` at least that large, "
                "or some pixels would be in no window."
            )
        if options.warp:
            check_size(*options.warp, f"warp={list(options.warp)}")

    def __call__(self, samples: Sequence[Sample], present: Tensor | None = None) -> Scored:
        """Score one batch. `present` is the truth's (N, C) classes, which only an oracle run passes on."""
        self._check_crf_fits(samples[0])
        view = self._view(samples)
        maps = [sample.features for sample in samples if sample.features]
        cached = {"features": stacked_features(maps, self.hardware.device)} if maps else {}
        prediction = over_views(lambda part: self._forward(part, present, **cached), view, self.options)
        heads = {name: _finite(scores, samples) for name, scores in prediction.scores.items()}
        scored = Scored(samples, view, heads, prediction.label_logits)
        if self.options.crf:
            return replace(scored, heads={name: scored.refined(scores) for name, scores in heads.items()})
        return scored

    def _check_crf_fits(self, sample: Sample) -> None:
        height, width = self.options.warp or sample.size
        if (self.crf or self.options.crf) and height * width * self.classes > MAX_CRF_SCORES:
            raise InputError(
                f"{sample.id}: a CRF on {width}×{height} pixels of {self.classes:,} classes is past "
                f"the limit of {MAX_CRF_SCORES:,} pixels × classes. "
                "Set `warp` to a smaller size, or turn `crf` off."
            )

    def _view(self, samples: Sequence[Sample]) -> View:
        device, views = self.hardware.device, []
        for sample in samples:
            image = torch.tensor(np.ascontiguousarray(sample.image)[None], device=device).permute(0, 3, 1, 2)
            boxes = [torch.tensor(sample.boxes, dtype=torch.float32, device=device)] if self.regions else None
            views.append(View(image, boxes).resized(self.options.warp or sample.size))
        images = (
            torch.cat([view.images.permute(0, 2, 3, 1) for view in views]).contiguous().permute(0, 3, 1, 2)
        )
        return View(images, [boxes for view in views for boxes in view.boxes or ()] or None)

    @cached_property
    def _forward_pass(self) -> ForwardPasses:
        return ForwardPasses(self.hardware)

    def _forward(self, view: View, present: Tensor | None, **cached: list[Tensor]) -> Prediction:
        with self._forward_pass((view.images.shape, *cached, *map(len, view.boxes or ()))):
            if self.options.oracle:
                prediction = self.model.predict_knowing(view.images, present, **cached)
            elif self.regions:
                prediction = self.model.predict_regions(view.images, view.boxes)
            else:
                prediction = self.model.predict(view.images, **cached)
        if not isinstance(prediction, Prediction) or not prediction.scores:
            raise InputError(
                f"{type(self.model).__name__} returned {type(prediction).__name__} without scores. "
                'Return segrepro.protocols.Prediction({"main": logits}).'
            )
        heads = {}
        for name in (next(iter(prediction.scores)), *self.heads):
            if name not in prediction.scores:
                raise unknown_name("head", name, prediction.scores)
            heads[name] = self._checked(prediction.scores[name], len(view.images))
        return Prediction(heads, prediction.label_logits)

    def _checked(self, scores: Tensor, images: int) -> Tensor:
        if scores.ndim != 4 or len(scores) != images or not scores.is_floating_point():
            raise InputError(
                f"The model gave {scores.dtype} scores of shape {tuple(scores.shape)} for {images} images. "
                "It must give floating-point (images, classes, height, width)."
            )
        if scores.shape[1] != self.classes:
            raise InputError(
                f"The model scores {scores.shape[1]} classes, but the dataset has {self.classes}. "
                "Use the dataset that it was trained on, or train it on this one."
            )
        return scores.to(self.hardware.device)


def _finite(scores: Tensor, samples: Sequence[Sample]) -> Tensor:
    lowest, highest = torch.stack([scores.amin(), scores.amax()]).tolist()
    if not highest < torch.inf:
        faulty = next(
            sample for sample, own in zip(samples, scores, strict=True) if not own.amax() < torch.inf
        )
        raise SegreproError(
            f"The model's scores for {faulty.id} are NaN or infinite, so it has no score. "
            "Check its weights, and try --set precision=float32."
        )
    return scores.nan_to_num(neginf=_RULED_OUT) if lowest == -torch.inf else scores
