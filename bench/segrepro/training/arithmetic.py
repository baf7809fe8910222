"""Counts the floating-point operations of a training step."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.protocols import Batch
from segrepro.training.sampling import Sampler
from segrepro.training.trainer import total_loss

_COUNTED_IMAGES = 2  # the fewest that batch normalisation always accepts
_SIZED_STEPS = 32


def flop_counter() -> FlopCounterMode:
    """A multiply-add is 2. Only convolutions, matrix products and attention count."""
    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return FlopCounterMode(display=False, custom_mapping={cpu_attention: _attention_flops})


def step_gflop(model: Any, batch: Batch, sampler: Sampler, hardware: Hardware) -> float:
    """Forward and backward, on a part of `batch`, scaled to a whole batch of the mean size.

    It runs a copy of the model, as a step would move its running statistics. Frozen weights are shared.
    """
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    twin, part = deepcopy(model, frozen), slice(_COUNTED_IMAGES)
    batch = replace(
        batch,
        images=batch.images[part],
        labels=batch.labels[part],
        boxes=batch.boxes and batch.boxes[part],
        features=batch.features and [maps[part] for maps in batch.features],
    )
    with flop_counter() as counter:
        with forward_pass(hardware):
            loss = total_loss(twin, batch)
        loss.backward()
    pixels = fmean(
        len(draws) * math.prod(sampler.batch_shape(draws))
        for draws in map(sampler.draws, range(_SIZED_STEPS))
    )
    return float(counter.get_total_flops() * pixels / batch.labels.numel() / 1e9)


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any
) -> int:
    """torch counts fused attention on a GPU alone, and a count must not depend on the device."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
