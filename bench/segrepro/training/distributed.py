"""The processes that share one job under torchrun, and the training step that they take together.

A rank that fails must not leave the others waiting. So ranks `meet` before each exchange, and one that
has failed or was interrupted goes to the next meeting with its error, which all of them then raise.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, SegreproError, first_line
from segrepro.protocols import Batch
from segrepro.training.interrupts import interrupts_deferred
from segrepro.training.pieces import pixel_weight
from segrepro.training.trainer import Trainer

T = TypeVar("T")

_PATIENCE = timedelta(days=30)  # rank 0 may be decoding a dataset, or waiting for another command's job


@dataclass
class Ranks:
    """The processes that share a job. By default there is one, and nothing is communicated."""

    rank: int = 0
    world: int = 1
    tensors: Any = None
    """The process group for tensors on the device. Meetings use gloo, and so never wait for a GPU."""
    lost: bool = False
    """An exchange broke off, so no other can follow."""
    _stopped: bool = False

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        tensors = distributed.new_group(backend="nccl" if device.type == "cuda" else "gloo")
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), tensors)

    def leave(self) -> None:
        if not self.lost:
            distributed.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> tuple[int, int]:
        return self.rank, self.world

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block in which an error on one rank is raised on all."""
        self._stopped = False
        try:
            yield
        except BaseException as error:
            if not (self._stopped or self.lost):
                self.meet(error)
            raise
        self.meet()

    def meet(self, error: BaseException | None = None) -> None:
        """Wait for the others, and raise what stopped any of them."""
        if self.world == 1:
            return
        with interrupts_deferred():
            with self.exchanging():
                stopping = torch.tensor([int(error is not None)])
                distributed.all_reduce(stopping)
            if not stopping.item():
                return
            self._stopped = True
            errors = [each for each in self._all(error and self._portable(error)) if each]
            if any(isinstance(each, KeyboardInterrupt) for each in errors):
                raise KeyboardInterrupt
            raise error or errors[0]

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in order."""
        if self.world == 1:
            return [value]
        with interrupts_deferred():
            self.meet()
            return self._all(value)

    def announce(self, value: T) -> T:
        """Rank 0's value. Only for use outside `together`."""
        return self._all(value)[0]

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Around code that the others are waiting inside, so that a failure cannot be told to them."""
        try:
            yield
        except Exception as error:
            self.lost = True
            raise SegreproError(
                f"Rank {self.rank} lost touch with the others, perhaps because one was killed or ran out "
                f"of memory ({first_line(error)}). Run the same command to go on from the last checkpoint."
            ) from error

    def _all(self, value: T) -> list[T]:
        values = [value] * self.world
        with self.exchanging():
            distributed.all_gather_object(values, value)
        return values

    def _portable(self, error: BaseException) -> BaseException:
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        if isinstance(error, SegreproError):
            return type(error)(str(error))
        return SegreproError(f"On rank {self.rank}, {type(error).__name__}: {error}")


def check_batch(recipe: Recipe, world: int, name: str) -> None:
    if recipe.batch_size < world:
        raise InputError(
            f"{name} has batch_size = {recipe.batch_size}, which {world} ranks cannot share. Start fewer "
            f"ranks, use --set batch_size={world}, or leave out torchrun to give each GPU a job of its own."
        )


class _Objective(nn.Module):
    """DDP follows `forward`, which an adapter need not have."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self._objective = trainer.model, trainer.objective
        # Some adapters leave parameters out of some steps, so DDP must look. It warns if it finds none.
        self.never_used = nn.Parameter(next(self.model.parameters()).new_zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        return self._objective(batch)


def shared_step(trainer: Trainer, ranks: Ranks, batch_size: int) -> Callable[[Batch, int], Tensor]:
    """`trainer.step`, given this rank's part of a batch of `batch_size`. Meet before each call."""
    if ranks.world == 1:
        return trainer.step
    with interrupts_deferred():
        ranks.meet()
        with ranks.exchanging():
            objective = DistributedDataParallel(
                _Objective(trainer), process_group=ranks.tensors, find_unused_parameters=True
            )

    def summed(value: Tensor) -> Tensor:
        with ranks.exchanging():
            distributed.all_reduce(value, group=ranks.tensors)
        return value

    def step(batch: Batch, number: int) -> Tensor:
        # DDP averages over ranks. Weighted by its share of the images, a loss that is a mean over images
        # becomes the whole batch's mean; the divisor makes a pixel loss the whole batch's too.
        share = len(batch.images) / batch_size
        batch = replace(batch, pixel_divisor=summed(pixel_weight(batch)) * share)
        loss = trainer.forward(batch, number, objective) * share
        ranks.meet()
        with ranks.exchanging(), warnings.catch_warnings():
            # A 1×1 kernel's two layouts have different strides and the same memory.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            trainer.update(loss * ranks.world, number)
        named = trainer.objective.named
        losses = summed(torch.stack([loss.detach(), *(share * each for each in named.values())]))
        trainer.named_losses = dict(zip(named, losses[1:], strict=True))
        return losses[0]

    return step
