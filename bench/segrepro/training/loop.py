"""The one training loop: step, validate, checkpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segrepro.adapters.support.weights import read_metadata, read_tensors, save_tensors
from segrepro.catalog.advice import smaller_step
from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, SegreproError
from segrepro.hardware import Hardware
from segrepro.out_of_memory import advising, making_room
from segrepro.progress import say, track
from segrepro.protocols import Batch, Proposer
from segrepro.readers.dataset import Split
from segrepro.store.features import FeatureCache
from segrepro.store.results import Point, Training
from segrepro.training.arithmetic import step_gflop
from segrepro.training.batches import Batches
from segrepro.training.clock import Clock
from segrepro.training.decoded import Decoded
from segrepro.training.distributed import Ranks, shared_step
from segrepro.training.heldout import held_out_score
from segrepro.training.interrupts import interrupts_deferred
from segrepro.training.sampling import Sampler, hold_out
from segrepro.training.trainer import Trainer, section

CHECKPOINT_SECONDS = 120.0
_WORTH_SAVING_SECONDS = 20.0
_SEEDS_PER_RANK = 2**32  # ranks draw different dropout masks
_GPU_LOSS_CHECK_STEPS = 100  # reading a loss waits for the GPU


@dataclass
class _Progress:
    """What a checkpoint holds beside the trainer's state."""

    losses: Tensor
    step: int = 0
    train_seconds: float = 0.0
    curve: list[Point] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    named_losses: dict[str, Tensor] = field(default_factory=dict)

    def record(self, loss: Tensor, named: dict[str, Tensor]) -> None:
        """Finish a step. All its losses are copied in one launch."""
        for name in named:
            if name not in self.named_losses:
                self.named_losses[name] = torch.zeros_like(self.losses)
        histories = [self.losses, *(self.named_losses[name] for name in named)]
        torch._foreach_copy_([history[self.step] for history in histories], [loss, *named.values()])
        self.step += 1

    def best_point(self) -> Point:
        return max(self.curve, key=lambda point: point.score or 0.0)


def needs_objects(model: Any, recipe: Recipe) -> bool:
    return isinstance(model, Proposer) or recipe.regions != "image"


def sampling_recipe(model: Any, recipe: Recipe, decoded: Decoded) -> Recipe:
    """The recipe with the size that samples are drawn at. Refuses padding that a cache cannot follow."""
    shape = getattr(model, "input_shape", None)
    if shape and not (recipe.resize or recipe.shorter_side or recipe.longer_side or recipe.crop):
        return recipe.model_copy(update={"resize": shape})
    if recipe.cache_features and recipe.batch_size > 1:
        sizes = np.rint([recipe.view.resized(*size) for size in np.unique(decoded.sizes, axis=0)])
        if np.ptp(sizes, axis=0).any():
            raise InputError(
                "The images differ in size, and cached features cannot follow the padding of a batch. "
                "Set resize=[HEIGHT,WIDTH], batch_size=1 or cache_features=false."
            )
    return recipe


def train(
    model: Any,
    split: Split,
    recipe: Recipe,
    hardware: Hardware,
    *,
    seed: int,
    cache: Path,
    checkpoint: Path,
    proposals: Sequence[np.ndarray] | None = None,
    features: Sequence[FeatureCache] = (),
    workers: int | None = None,
    on_point: Callable[[Point], None] = lambda point: None,
    ranks: Ranks | None = None,
) -> Training:
    """Train `model` in place, from the checkpoint if there is one, and leave it with the selected weights.

    `ranks` share each batch. Only the first of them validates, saves, and ends with the selected weights.
    `features` are the split's cached views, as `Batches` takes them. Their time counts as training.
    """
    ranks = ranks or Ranks()
    decoded = Decoded(split, cache, objects=needs_objects(model, recipe))
    trained_on, held = hold_out(len(split), recipe)
    held_out = split.take(held.tolist()) if len(held) and ranks.leads else None
    sampler = Sampler(decoded, trained_on, sampling_recipe(model, recipe, decoded), seed, proposals)
    batches = Batches(
        decoded,
        sampler,
        hardware.device,
        boxes=isinstance(model, Proposer),
        features=features,
        shard=ranks.shard,
    )
    steps = recipe.total_steps(len(split))
    validations = {-(-steps * point // recipe.validations) for point in range(1, recipe.validations + 1)}
    check_every = _GPU_LOSS_CHECK_STEPS if hardware.is_gpu else 1

    own_seed, scheduled = seed + ranks.rank * _SEEDS_PER_RANK, recipe.scheduled_steps(len(split))
    trainer = making_room(
        lambda: Trainer(model, recipe, hardware, scheduled, own_seed, batches.give_up_resident),
        batches.give_up_resident,
    )
    progress = _resume(checkpoint, trainer, torch.zeros(steps, device=hardware.device))
    take_step = shared_step(trainer, ranks, recipe.batch_size)
    feature_seconds = sum(cache.seconds for cache in features)
    clock = Clock(hardware.synchronise, progress.train_seconds or feature_seconds)

    def score_held_out(images: Split) -> float | None:
        advice = "Validation takes whole images: use --set holdout=0 --set select=last, or a `resize`."
        with advising(hardware, "a held-out image", advice, overrule=True):
            score = partial(held_out_score, model, images, recipe, hardware, *features[:1])
            return making_room(score, batches.give_up_resident, trainer.give_up_graphs)

    def validate_if_due() -> None:
        previous = progress.curve[-1].step if progress.curve else 0
        if progress.step not in validations or progress.step == previous:
            return
        with clock.paused():
            _check_finite(progress.losses, previous, progress.step)
            trainer.check_gradients()
            with interrupts_deferred() as interruptible, trainer.delivering(), interruptible():
                score = score_held_out(held_out) if held_out else None
            since = slice(previous, progress.step)
            point = Point(
                step=progress.step,
                train_seconds=clock.train_seconds,
                loss=progress.losses[since].mean().item(),
                losses={
                    name: each[since].mean().item() for name, each in sorted(progress.named_losses.items())
                },
                score=score,
            )
            with interrupts_deferred():
                progress.curve.append(point)
                if recipe.select == "best" and held_out and progress.best_point() is point:
                    progress.best = trainer.weights()
            on_point(point)

    def save() -> None:
        if mid_step or not ranks.leads:
            return
        with clock.paused(), interrupts_deferred():
            _check_finite(progress.losses, 0, progress.step)
            progress.train_seconds = clock.train_seconds
            _save(checkpoint, trainer, progress)

    saved_at, mid_step = time.monotonic(), False
    remaining = range(progress.step, steps)
    task = f"a training step with batch_size={recipe.batch_size}"
    try:
        validate_if_due()
        for batch in track(
            _explained(batches.stream(remaining, workers), decoded), "Training", len(remaining)
        ):
            with interrupts_deferred(), advising(hardware, task, smaller_step(recipe)):
                ranks.meet()
                mid_step = True
                loss = take_step(batch, progress.step)
                progress.record(loss, trainer.named_losses)
                mid_step = False
            if progress.step % check_every == 0:
                _check_finite(progress.losses, progress.step - check_every, progress.step)
            validate_if_due()
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                save()
                saved_at = time.monotonic()
        # From here on, the model no longer holds a state that training could go on from.
        if time.monotonic() - saved_at >= _WORTH_SAVING_SECONDS:
            save()
    except KeyboardInterrupt:
        save()
        raise
    except Exception:
        with suppress(Exception):  # the first error is the one to report
            save()
        raise
    finally:
        trainer.close()

    model.load_state_dict(progress.best or trainer.weights())
    gflop = None
    if held_out:
        # A model that torch's counter cannot follow still keeps its training.
        with clock.paused(), suppress(Exception):
            gflop = step_gflop(model, next(batches.stream(range(1), 0)), sampler, hardware)
    if recipe.norm_batches and ranks.leads:
        trainer.estimate_norms(batches.stream(range(steps, steps + min(steps, recipe.norm_batches)), workers))
    with clock.paused():
        return Training(
            steps=steps,
            images_per_step=recipe.batch_size,
            train_seconds=clock.train_seconds,
            feature_seconds=feature_seconds,
            step_gflop=gflop,
            padded_to=tuple(trainer.padded_to),
            class_images=tuple(sampler.class_images().tolist()),
            selected_step=progress.best_point().step if progress.best else steps,
            curve=tuple(progress.curve),
        )


def _explained(batches: Iterator[Batch], decoded: Decoded) -> Iterator[Batch]:
    try:
        yield from batches
    except InputError:  # It is a ValueError too, and an augmentation's own.
        raise
    except (OSError, ValueError, MemoryError) as error:
        raise SegreproError(
            f"Reading training data from {decoded.path} failed ({type(error).__name__}: {error}). "
            "Run the same command to go on from this step."
        ) from error


def _check_finite(losses: Tensor, start: int, end: int) -> None:
    faulty = (~losses[start:end].isfinite()).nonzero()
    if len(faulty):
        step = start + int(faulty[0])
        fix = "a lower lr" if losses.is_cpu else "a lower lr, or precision=float32"
        raise SegreproError(f"The loss became {losses[step].item()} at step {step + 1}. Try {fix}.")


def _save(path: Path, trainer: Trainer, progress: _Progress) -> None:
    tensors = trainer.state() | {f"best/{name}": tensor for name, tensor in progress.best.items()}
    tensors |= {f"named_losses/{name}": tensor for name, tensor in progress.named_losses.items()}
    curve = [point.model_dump() for point in progress.curve]
    metadata = {"step": progress.step, "train_seconds": progress.train_seconds, "curve": curve}
    save_tensors(tensors | {"losses": progress.losses}, path, metadata)


def _resume(path: Path, trainer: Trainer, losses: Tensor) -> _Progress:
    if not path.exists():
        return _Progress(losses)
    try:
        metadata, tensors = read_metadata(path), read_tensors(path)
    except InputError:
        metadata = None
    if metadata is None:
        say(f"The checkpoint {path} is damaged, so this training starts again.")
        return _Progress(losses)
    trainer.restore(tensors)
    say(f"Resuming from step {metadata['step']}.")
    return _Progress(
        losses=losses.copy_(tensors["losses"]),
        step=metadata["step"],
        train_seconds=metadata["train_seconds"],
        curve=[Point(**point) for point in metadata["curve"]],
        best=section(tensors, "best"),
        named_losses={
            name: each.to(losses.device) for name, each in section(tensors, "named_losses").items()
        },
    )
