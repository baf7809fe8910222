"""Tests an adapter against the contract in protocols.py, on generated images."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from segrepro.adapters.support.build import build
from segrepro.adapters.support.weights import load_weights, save_weights, stored_spec
from segrepro.catalog.libraries import first_line
from segrepro.catalog.models import ModelSpec
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import fast_path
from segrepro.protocols import (
    VOID,
    Batch,
    MaskSource,
    Prediction,
    Proposer,
    Segmenter,
    Trainable,
    channels_of,
)

SIZE = (64, 96)
ODD_SIZES = ((37, 53), (65, 33))
TINY_SIZES = ((1, 1), (2, 7))

_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 2e-2
"""As a share of the outputs' spread. A GPU chooses another algorithm for each shape of batch."""
_LEARNING_RATE = 1e-4
_MOST_STEPS = 20
_LEAST_FALL = 1e-3
_MOST_MASKS = 20


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "FAILED", "skipped"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status:8}{self.name}{': ' if self.detail else ''}{self.detail}"


class _Broken(Exception):
    """The adapter breaks the contract."""


class _Skip(Exception):
    """The contract does not ask this of the adapter."""


def verify(model: Any, spec: ModelSpec, classes: int, hardware: Hardware) -> Iterator[Check]:
    """Yield each contract check as it finishes. `model`, built from `spec`, is trained a little."""
    trial = _Trial(hardware.place(model), spec, classes, hardware)
    # Training comes early because a head that starts at zero would pass the comparisons with any fault.
    checks: dict[str, Callable[[], None]] = {
        "protocol": trial.protocol,
        "shapes": trial.shapes,
        "class names": trial.class_names,
        "stored masks": trial.stored_masks,
        "losses backpropagate": trial.losses_backpropagate,
        "losses fall": trial.losses_fall,
        "all-void batch": trial.all_void_batch,
        "finite scores": trial.finite_scores,
        "logits, not probabilities": trial.not_probabilities,
        "odd sizes": lambda: trial.sizes(ODD_SIZES),
        "tiny sizes": lambda: trial.sizes(TINY_SIZES),
        "batch independence": trial.batch_independence,
        "input left unchanged": trial.input_unchanged,
        "determinism": trial.determinism,
        "weights round trip": trial.round_trip,
    }
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            with hardware.arithmetic(), fast_path(hardware):
                check()
        except _Skip as reason:
            outcome = Check(name, "skipped", str(reason))
        except _Broken as fault:
            outcome = Check(name, "FAILED", str(fault))
        except Exception as error:  # The adapter is a user's code, and whatever it raises is the finding.
            outcome = Check(name, "FAILED", f"{type(error).__name__}: {first_line(error)}")
        else:
            outcome = Check(name, "ok")
        yield outcome


def _expect(holds: Any, fault: str) -> None:
    if not holds:
        raise _Broken(fault)


@dataclass(frozen=True)
class _Trial:
    model: Any
    spec: ModelSpec
    classes: int
    hardware: Hardware

    def protocol(self) -> None:
        fits = isinstance(self.model, Segmenter | Proposer | MaskSource)
        _expect(fits, "it has none of predict(images), propose(images) and mask(image_id)")

    def shapes(self) -> None:
        self._outputs(self._batch().images)

    def class_names(self) -> None:
        if not (names := getattr(self.model, "class_names", None)):
            raise _Skip("it names none")
        _expect(len(names) == self.classes, f"it names {len(names)} classes, not {self.classes}")

    def stored_masks(self) -> None:
        if not isinstance(self.model, MaskSource) or not hasattr(self.model, "ids"):
            raise _Skip("it lists none")
        for image_id in list(self.model.ids)[:_MOST_MASKS]:
            mask = np.asarray(self.model.mask(image_id))
            fits = mask.ndim == 2 and mask.dtype.kind in "iu"
            _expect(fits, f"{image_id} is {mask.dtype} of shape {mask.shape}, not integer (height, width)")

    def losses_backpropagate(self) -> None:
        loss = self._loss(self._batch())
        _expect(loss.requires_grad, "the losses do not depend on any parameter")
        self.model.zero_grad()
        loss.backward()
        gradients = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        for name, gradient in gradients.items():
            _expect(gradient.isfinite().all(), f"the gradient of {name} is NaN or infinite")
        _expect(any(gradient.any() for gradient in gradients.values()), "every gradient is zero")

    def losses_fall(self) -> None:
        batch = self._batch()
        first = loss = self._loss(batch)
        optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], _LEARNING_RATE)
        for _ in range(_MOST_STEPS):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss = self._loss(batch)
            if loss < first - _LEAST_FALL * first.abs():
                return
        raise _Broken(f"{_MOST_STEPS} steps on one batch took the loss from {first:.4g} to {loss:.4g}")

    def all_void_batch(self) -> None:
        batch = self._batch()
        boxes = [own[:0] for own in batch.boxes or ()]
        self._loss(replace(batch, labels=torch.full_like(batch.labels, VOID), boxes=boxes))

    def finite_scores(self) -> None:
        images = self._batch().images
        self._finite(torch.cat([images[:1], torch.zeros_like(images[:1]), torch.full_like(images[:1], 255)]))

    def not_probabilities(self) -> None:
        if not isinstance(self.model, Segmenter):
            raise _Skip("it gives no scores")
        scores = self._outputs(self._batch().images)[0][0]
        sum_to_one = self.classes > 1 and scores.min() >= 0 and (scores.sum(dim=0) - 1).abs().max() < 1e-3
        _expect(not sum_to_one, "the scores sum to 1 at each pixel: leave the softmax out, or take its log")

    def sizes(self, sizes: tuple[tuple[int, int], ...]) -> None:
        for height, width in sizes:
            self._finite(self._batch((height, width)).images[:1])

    def batch_independence(self) -> None:
        images = self._batch().images
        alone = [outputs for image in images.split(1) for outputs in self._outputs(image)]
        self._same(self._outputs(images), alone, "an image alone and in a batch")

    def input_unchanged(self) -> None:
        batch, kept = self._batch(), self._batch()
        self._outputs(batch.images)
        _expect(torch.equal(batch.images, kept.images), "predicting changed the images")
        if isinstance(self.model, Trainable):
            self._loss(batch)
            same = torch.equal(batch.images, kept.images) and torch.equal(batch.labels, kept.labels)
            _expect(same, "losses() changed the batch")

    def determinism(self) -> None:
        images = self._batch().images
        self._same(self._outputs(images), self._outputs(images), "two calls on the same images")

    def round_trip(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise _Skip("it is no nn.Module, so the harness does not save it")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "weights.safetensors"
            save_weights(self.model, path, self.spec, [str(index) for index in range(self.classes)])
            torch.manual_seed(1)
            rebuilt = build(stored_spec(self.model, self.spec), self.classes, pretrained=False)
            load_weights(rebuilt, path)
        images = self._batch().images
        restored = replace(self, model=self.hardware.place(rebuilt))._outputs(images)
        self._same(self._outputs(images), restored, "the model and its copy from saved weights")

    def _batch(self, size: tuple[int, int] = SIZE) -> Batch:
        """A dark and a bright image. Each shows one object and has a row of void."""
        height, width = size
        top, left = height // 4, width // 4
        labels = torch.zeros(2, height, width, dtype=torch.int16)
        labels[:, top:, left:] = self.classes - 1
        labels[:, -1] = VOID
        shape = (2, channels_of(self.spec.modality, getattr(self.model, "pixel_range", None)), height, width)
        images = torch.randint(64, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        images[:, 0, top:, left:] += 96
        images[1] += 96
        device = self.hardware.device
        box = torch.tensor([[left, top, width, height]], dtype=torch.float32, device=device)
        images = images.to(device, memory_format=torch.channels_last)
        return Batch(images, labels.to(device), boxes=[box, box])

    def _loss(self, batch: Batch) -> Tensor:
        if not isinstance(self.model, Trainable):
            raise _Skip("it has no losses(batch)")
        _expect(isinstance(self.model, nn.Module), "it has losses(batch), but only an nn.Module is trained")
        torch.manual_seed(0)  # the same dropout each time, so that only the weights move the loss
        losses = self.model.train().losses(batch)  # type: ignore[attr-defined]
        _expect(isinstance(losses, dict) and losses, "losses() must return a dict of named scalars")
        for name, loss in losses.items():
            fits = isinstance(loss, Tensor) and loss.ndim == 0 and loss.dtype == torch.float32
            _expect(fits, f'the loss "{name}" is not a float32 scalar')
            _expect(loss.isfinite(), f'the loss "{name}" is {loss.item()}')
        return torch.stack(list(losses.values())).sum()

    def _outputs(self, images: Tensor) -> list[list[Tensor]]:
        """Each image's scores and label logits, or its boxes, once their shapes are found right."""
        if not isinstance(self.model, Segmenter | Proposer):
            raise _Skip("it takes no images")
        if isinstance(self.model, nn.Module):
            self.model.eval()
        with torch.inference_mode():
            if isinstance(self.model, Segmenter):
                tensors = self._checked(self.model.predict(images), len(images))
                return [[tensor[index].clone() for tensor in tensors] for index in range(len(images))]
            proposals = self.model.propose(images)
        fits = len(proposals) == len(images) and all(own.shape[1:] == (4,) for own in proposals)
        _expect(fits, "propose() must return one (proposals, 4) tensor for each image")
        return [[own.clone()] for own in proposals]

    def _checked(self, prediction: Any, images: int) -> list[Tensor]:
        fits = isinstance(prediction, Prediction) and prediction.scores
        _expect(fits, f'predict() gave {type(prediction).__name__}, not Prediction({{"main": logits}})')
        wanted = (images, self.classes)
        for head, scores in prediction.scores.items():
            _expect(
                scores.ndim == 4
                and scores.shape[:2] == wanted
                and scores.numel()
                and scores.is_floating_point(),
                f'"{head}" is {scores.dtype} of shape {tuple(scores.shape)}, '
                f"not floating-point ({images}, {self.classes}, h, w)",
            )
        if (labels := prediction.label_logits) is None:
            return [*prediction.scores.values()]
        _expect(labels.shape == wanted, f"label_logits has shape {tuple(labels.shape)}, not {wanted}")
        return [*prediction.scores.values(), labels]

    def _finite(self, images: Tensor) -> None:
        """−∞ passes: it is the log-probability of a class that is ruled out."""
        finite = all((tensor < torch.inf).all() for outputs in self._outputs(images) for tensor in outputs)
        _expect(finite, f"NaN or infinity for images of {images.shape[3]}×{images.shape[2]} pixels")

    def _same(self, first: list[list[Tensor]], second: list[list[Tensor]], subjects: str) -> None:
        tolerance = _GPU_TOLERANCE if self.hardware.is_gpu else _CPU_TOLERANCE
        for outputs, twins in zip(first, second, strict=True):
            for one, other in zip(outputs, twins, strict=True):
                _expect(one.shape == other.shape, f"{subjects} give outputs of different shapes")
                if one.numel():
                    one, other = (tensor.float().nan_to_num(0, 0, 0) for tensor in (one, other))
                    gap, spread = (one - other).abs().max(), one.max() - one.min()
                    allowed = tolerance * spread + 1e-5 * one.abs().max()
                    _expect(
                        gap <= allowed, f"{subjects} differ by {gap:.3g}, in outputs that span {spread:.3g}"
                    )
