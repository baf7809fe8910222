"""One optimisation step, and the state that it changes."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError
from segrepro.hardware import Hardware
from segrepro.protocols import Batch, Proposer, Trainable
from segrepro.training.allocator import keep_freed_memory
from segrepro.training.compiled import Compiler, Objective

ENDLESS = sys.maxsize
"""The steps of a trainer that is only being timed. It leaves compiling to its caller."""

_DROP_FACTOR = 0.1
_COMPILING_DEVICE = "cuda"


def lr_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the recipe's learning rate at a step, counted from 0, of a schedule of `steps`."""
    warmup = round(recipe.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    shape = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shape[recipe.schedule] * _DROP_FACTOR ** sum(step >= drop for drop in _drop_steps(recipe, steps))


def check_trainable(model: Any, name: str) -> None:
    if not (isinstance(model, nn.Module) and isinstance(model, Trainable)):
        raise InputError(
            f'Model "{name}" cannot be trained. Evaluate it, or set recipe = "" in its definition.'
        )


def total_loss(model: Any, batch: Batch) -> Tensor:
    return torch.stack(list(model.losses(batch).values())).sum()


class Trainer:
    """Owns the optimiser and the weight average of a model on its device."""

    def __init__(self, model: Any, recipe: Recipe, hardware: Hardware, steps: int, seed: int = 0) -> None:
        self.model = hardware.place(model)
        self._recipe = recipe
        self._hardware = hardware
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
        self._objective = partial(total_loss, model)
        self._compiler: Compiler | None = None
        # A Proposer samples its anchors, so the shapes inside its step depend on the data.
        if hardware.device.type == _COMPILING_DEVICE and steps != ENDLESS and not isinstance(model, Proposer):
            self._compiler = Compiler(self._objective, min(steps, recipe.max_steps or steps))
        if hardware.device.type == "cpu":
            keep_freed_memory(self)

    def step(self, batch: Batch, step: int) -> Tensor:
        """Update the weights, and return the loss without waiting for the device."""

        def differentiate(objective: Objective) -> Tensor:
            self._forget_gradients()  # A compiled attempt may have failed half-way.
            loss = self.forward(batch, step, objective)
            loss.backward()
            return loss.detach()

        compiler = self._compiler
        loss = compiler.run(batch, step, differentiate) if compiler else differentiate(self._objective)
        self._descend(step)
        return loss

    def forward(self, batch: Batch, step: int, objective: Objective) -> Tensor:
        self._seed_step(step)
        with self._hardware.autocast():
            return objective(batch)

    def update(self, loss: Tensor, step: int) -> None:
        loss.backward()
        self._descend(step)

    def _descend(self, step: int) -> None:
        self._set_rate(step)
        for name, weight in self._learnt.items():
            self._packed[name].grad = None if weight.grad is None else _packed(weight.grad)
        self._optimizer.step()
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
            with self._hardware.autocast():
                self.model.losses(batch)

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        state |= {f"average/{name}": tensor for name, tensor in self._average.items()}
        for name, weight in self._packed.items():
            slots = self._optimizer.state.get(weight, {})
            state |= {f"optimizer/{name}/{slot}": _unpacked(t) for slot, t in slots.items() if t is not None}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(section(state, "model"))
        _copy(section(state, "average"), self._average)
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
        seed = int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._hardware.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)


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
