"""One optimisation step, and the state that it changes."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, SegreproError
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import ForwardPasses, forward_pass
from segrepro.kernels.forms import triton_works
from segrepro.out_of_memory import Remedy, making_room
from segrepro.progress import say
from segrepro.protocols import Batch, Proposer, Trainable
from segrepro.training.allocator import keep_freed_memory
from segrepro.training.compiled import Compiler, Objective
from segrepro.training.losses import Losses
from segrepro.training.pieces import adds_up, pieces_of

ENDLESS = sys.maxsize
"""The steps of a trainer that is only being timed. It leaves compiling to its caller."""

_DROP_FACTOR = 0.1
_COMPILING_DEVICE = "cuda"
_LEAST_LOSS_SCALE = 2**-10


def lr_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the recipe's learning rate at a step, counted from 0, of a schedule of `steps`."""
    warmup = round(recipe.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    shape = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "poly": max(0, 1 - progress) ** recipe.poly_power,
    }
    return shape[recipe.schedule] * _DROP_FACTOR ** sum(step >= drop for drop in _drop_steps(recipe, steps))


def check_trainable(model: Any, name: str) -> None:
    if not (isinstance(model, nn.Module) and isinstance(model, Trainable)):
        raise InputError(
            f'Model "{name}" cannot be trained. Evaluate it, or set recipe = "" in its definition.'
        )


def total_loss(model: Any, batch: Batch) -> Tensor:
    """Under cross-entropy, whatever the recipe."""
    return torch.stack(list(model.losses(batch).values())).sum()


class Trainer:
    """Owns the optimiser and the weight average of a model on its device.

    A step that runs out of memory calls `make_room`, then gives up its CUDA graphs, then splits its batch.
    """

    def __init__(
        self,
        model: Any,
        recipe: Recipe,
        hardware: Hardware,
        steps: int,
        seed: int = 0,
        make_room: Remedy = lambda: False,
    ) -> None:
        self.model = hardware.place(model)
        self.objective = Losses(model, recipe, hardware.device)
        self.named_losses: dict[str, Tensor] = {}
        """Those of the latest step, until the next one begins."""
        self._recipe = recipe
        self._hardware = hardware
        self._forward_pass = ForwardPasses(hardware)
        self._steps = steps
        self._seed = seed
        self._trunks: list[nn.Module] = model.trunks() if hasattr(model, "trunks") else []
        self._learnt = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._packed = {name: _packed(weight.detach()) for name, weight in self._learnt.items()}
        self._optimizer = self._build_optimizer()
        self._live = {name: t for name, t in model.state_dict().items() if t.is_floating_point()}
        self._average = {name: t.clone() for name, t in self._live.items()} if recipe.weight_average else {}
        model.train()
        if recipe.freeze_norm:
            for norm in _batch_norms(self._trunks):
                norm.eval()
        self._statistics = [
            statistic
            for norm in _batch_norms([model])
            if norm.training
            for statistic in (norm.running_mean, norm.running_var)
            if statistic is not None
        ]
        self._earlier_statistics = [statistic.clone() for statistic in self._statistics]
        self._couples_images = any(
            norm.training or norm.running_mean is None for norm in _batch_norms([model])
        )
        # float16 would round small gradients to 0. With a fused optimiser the scaler never waits for a GPU.
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "float16")
        self._make_room = make_room
        self._piece_images: int | None = None
        self._padded_earlier: list[tuple[int, int]] = []
        self._compiler = self._build_compiler()
        if not hardware.is_gpu:
            keep_freed_memory(self)

    @property
    def padded_to(self) -> list[tuple[int, int]]:
        """The shapes to which this run has padded images, also before it was resumed."""
        return sorted({*self._padded_earlier, *self._compiler.padded_to})

    def step(self, batch: Batch, step: int) -> Tensor:
        """Update the weights, and return the loss without waiting for the device."""
        attempts = count()

        def differentiate(objective: Objective, batch: Batch) -> Tensor:
            self._start_attempt(step, again=next(attempts) > 0)
            losses, named = [], []
            for piece in pieces_of(batch, self._piece_images) if self._piece_images else [batch]:
                with self._forward_pass(piece.images.shape):
                    loss = objective(piece)
                self._backward(loss)
                losses.append(loss.detach())
                named.append(self.objective.named)
            self.named_losses = {name: reduce(torch.add, (each[name] for each in named)) for name in named[0]}
            return reduce(torch.add, losses)

        self._compiler.watch(batch, step)
        remedies = self._make_room, self.give_up_graphs, partial(self._split_further, batch)
        # A step that is being timed must be the step that was asked for.
        loss = making_room(
            lambda: self._compiler.run(batch, differentiate), *(() if self._steps == ENDLESS else remedies)
        )
        self._descend(step)
        return loss

    def forward(self, batch: Batch, step: int, objective: Objective) -> Tensor:
        self._seed_step(step)
        with self._forward_pass(batch.images.shape):
            return objective(batch)

    def update(self, loss: Tensor, step: int) -> None:
        self._backward(loss)
        self._descend(step)

    def give_up_graphs(self) -> bool:
        """Go on eagerly, in less memory. False if there were no CUDA graphs."""
        if had_graphs := self._compiler.stop():
            say("The GPU is short of memory, so training goes on without compiling.")
        return had_graphs

    def close(self) -> None:
        """Free the CUDA graphs' memory, which torch would keep for as long as the process lives."""
        self._compiler.stop()

    def check_gradients(self) -> None:
        """The scaler skips a step whose gradients overflow, so a run could skip all and seem to train."""
        if self._scaler.get_scale() < _LEAST_LOSS_SCALE:
            raise SegreproError("The gradients keep overflowing float16. Use --set precision=float32.")

    def _build_compiler(self) -> Compiler:
        recipe, device, model = self._recipe, self._hardware.device, self.model
        has_triton = triton_works(device)  # asked now, since its trial waits for the GPU
        # A Proposer's boxes differ in number from batch to batch.
        applies = (
            device.type == _COMPILING_DEVICE and self._steps != ENDLESS and not isinstance(model, Proposer)
        )
        # Padding would enter batch statistics, shrink an image that the model warps, and miss its features.
        warps = any(getattr(model, name, None) for name in ("input_size", "input_shape"))
        return Compiler(
            self.objective,
            min(self._steps, recipe.max_steps or self._steps) if applies else 0,
            compiles=applies and self.objective.compiles and (has_triton or not self._hardware.is_gpu),
            pads=recipe.pad_to_compile and not (self._couples_images or warps or recipe.cache_features),
        )

    def _start_attempt(self, step: int, again: bool) -> None:
        """An attempt that fails half-way has left gradients, and moved the running statistics."""
        self._forget_gradients()
        self._seed_step(step)
        if self._statistics:
            both = self._earlier_statistics, self._statistics
            torch._foreach_copy_(*(reversed(both) if again else both))

    def _split_further(self, batch: Batch) -> bool:
        images = self._piece_images or len(batch.images)
        self._forget_gradients()
        if images == 1 or self._couples_images:
            return False
        if not (self._piece_images or adds_up(self.model, self.objective, batch, self._hardware)):
            return False
        self._piece_images = math.ceil(images / 2)
        say(f"Memory is short, so each batch's gradient is summed over pieces of {self._piece_images}.")
        return True

    def _backward(self, loss: Tensor) -> None:
        with self._hardware.arithmetic():
            self._scaler.scale(loss).backward()

    def _descend(self, step: int) -> None:
        self._set_rate(step)
        for name, weight in self._learnt.items():
            self._packed[name].grad = None if weight.grad is None else _packed(weight.grad)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._forget_gradients()
        if self._average:
            horizon = max(1.0, min(step + 1, self._recipe.weight_average * self._steps))
            torch._foreach_lerp_(list(self._average.values()), list(self._live.values()), 1 / horizon)

    def _forget_gradients(self) -> None:
        for name, weight in self._learnt.items():
            weight.grad = self._packed[name].grad = None

    def weights(self) -> dict[str, Tensor]:
        """A copy of the weights that the run would deliver now."""
        return {name: t.clone() for name, t in (self.model.state_dict() | self._average).items()}

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """Within this, the model holds `weights()`."""
        training = {name: self._live[name].clone() for name in self._average}
        try:
            _copy(self._average, self._live)
            yield
        finally:
            _copy(training, self._live)

    @torch.no_grad()
    def estimate_norms(self, batches: Iterable[Batch]) -> None:
        """Replace the running statistics that training moved by plain means over `batches`."""
        for norm in _batch_norms([self.model]):
            if norm.training:
                norm.reset_running_stats()
                norm.momentum = None
        self._seed_step(self._steps)
        for batch in batches:
            with forward_pass(self._hardware):
                self.model.losses(batch)

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        state |= {f"average/{name}": tensor for name, tensor in self._average.items()}
        for name, weight in self._packed.items():
            slots = self._optimizer.state.get(weight, {})
            state |= {f"optimizer/{name}/{slot}": _unpacked(t) for slot, t in slots.items() if t is not None}
        if self.padded_to:
            state["padded_to"] = torch.tensor(self.padded_to)
        return state | {f"scaler/{name}": torch.tensor(n) for name, n in self._scaler.state_dict().items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(section(state, "model"))
        _copy(section(state, "average"), self._average)
        if "padded_to" in state:
            self._padded_earlier = [(height, width) for height, width in state["padded_to"].tolist()]
        if scaler := section(state, "scaler"):  # a checkpoint from another kind of card has none
            self._scaler.load_state_dict({name: number.item() for name, number in scaler.items()})
        for path, tensor in section(state, "optimizer").items():
            name, _, slot = path.rpartition("/")
            weight = self._packed[name]
            # Fused optimisers walk raw memory, so each buffer needs its weight's layout.
            like = (
                torch.empty_like(tensor, device=weight.device) if slot == "step" else torch.empty_like(weight)
            )
            self._optimizer.state[weight][slot] = like.copy_(_packed(tensor))

    def _build_optimizer(self) -> torch.optim.Optimizer:
        recipe = self._recipe
        pretrained = {id(parameter) for trunk in self._trunks for parameter in trunk.parameters()}
        grouped: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self._learnt.items():
            rate = recipe.lr * (1.0 if id(parameter) in pretrained else recipe.head_lr_factor)
            rate *= recipe.bias_lr_factor if name.endswith("bias") else 1.0
            decay = recipe.weight_decay if parameter.dim() > 1 else 0.0
            grouped.setdefault((rate, decay), []).append(self._packed[name])
        groups = [
            {"params": parameters, "full_lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in grouped.items()
        ]
        if recipe.optimizer == "adamw":
            return torch.optim.AdamW(groups, recipe.lr, betas=(recipe.momentum, 0.999), fused=True)
        optimizer = torch.optim.SGD(groups, recipe.lr, recipe.momentum, fused=True)
        # The fused form fails when a parameter gets its first gradient later than the others.
        for parameter in (parameter for parameters in grouped.values() for parameter in parameters):
            if recipe.momentum:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _set_rate(self, step: int) -> None:
        factor = lr_factor(self._recipe, step, self._steps)
        for group in self._optimizer.param_groups:
            group["lr"] = group["full_lr"] * factor
        if self._recipe.optimizer == "sgd" and step in _drop_steps(self._recipe, self._steps):
            # Caffe's velocity already holds the old rate, so a drop leaves it unchanged.
            for slots in self._optimizer.state.values():
                slots["momentum_buffer"].div_(_DROP_FACTOR)

    def _seed_step(self, step: int) -> None:
        """Dropout and anchor sampling depend on (seed, step) alone, so no generator is checkpointed."""
        self._hardware.seed(int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0]))


def section(state: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    prefix = f"{name}/"
    return {path.removeprefix(prefix): tensor for path, tensor in state.items() if path.startswith(prefix)}


def _packed(tensor: Tensor) -> Tensor:
    """A channels-last weight as a contiguous view. The CPU's fused optimisers would copy any other."""
    return tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor


def _unpacked(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2) if tensor.dim() == 4 else tensor


def _drop_steps(recipe: Recipe, steps: int) -> list[int]:
    return [round(share * steps) for share in recipe.drops]


def _batch_norms(roots: Iterable[nn.Module]) -> list[_BatchNorm]:
    return [module for root in roots for module in root.modules() if isinstance(module, _BatchNorm)]


def _copy(sources: dict[str, Tensor], targets: dict[str, Tensor]) -> None:
    for name, source in sources.items():
        targets[name].copy_(source)
