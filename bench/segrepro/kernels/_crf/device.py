"""Mean-field inference in torch, for scores that are on a GPU.

Splatting, blurring and slicing are each a weighted sum of table rows, which `embedding_bag` does in one
launch, without atomic additions and so in a fixed order. Both kernels share one table. Building it waits for
the device a few times, to learn sizes; iterating never does.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from segrepro.kernels._crf.geometry import FRACTION_BITS, ONE, GaussianKernel, Kernels

# One GPU thread sums one bag, and a vertex in a clear sky gathers many thousands of pixels. So the splat
# sums short runs first, and then each vertex's runs.
RUN_LENGTH = 64


@dataclass(frozen=True)
class WeightedSums:
    """A sparse matrix. Row i sums table[indices] × weights, from offsets[i] to the next offset."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor | None = None

    @classmethod
    def of_rows(cls, indices: Tensor, weights: Tensor) -> "WeightedSums":
        offsets = torch.arange(0, indices.numel(), indices.shape[1], device=indices.device)
        return cls(indices.flatten(), offsets, weights.flatten())

    def __call__(self, table: Tensor) -> Tensor:
        return embedding_bag(self.indices, table, self.offsets, mode="sum", per_sample_weights=self.weights)


def infer(image: np.ndarray | Tensor, probabilities: Tensor, kernels: Kernels, iterations: int) -> Tensor:
    colours = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    stages = build_filter(colours.to(probabilities.device), kernels)
    prior = probabilities.flatten(1).T.contiguous().log()
    return mean_field(prior, stages, iterations).T.contiguous().view(probabilities.shape)


def mean_field(prior: Tensor, stages: list[WeightedSums], iterations: int) -> Tensor:
    """(pixels, C) beliefs from (pixels, C) log-probabilities."""
    beliefs = prior.softmax(1)
    for _ in range(iterations):
        beliefs = _apply(stages, beliefs).add_(prior).softmax(1)
    return beliefs


def build_filter(image: Tensor, kernels: Kernels) -> list[WeightedSums]:
    """The stages that take beliefs to messages: splat, blur along each axis, slice."""
    device = image.device
    y, x = torch.meshgrid(*(torch.arange(side, device=device) for side in image.shape[:2]), indexing="ij")
    features = torch.cat([x[..., None], y[..., None], image.long()], 2).flatten(0, 1)
    axes = max(len(kernel.steps) for kernel in kernels)

    # Vertex 0 stands for every one that no pixel touches, and always holds 0.
    count, corners, shares = 1, [], []
    neighbours = [torch.zeros(axes, 1, 3, dtype=torch.int64, device=device)]
    for kernel in kernels:
        codes, weights = _enclose(features, kernel)
        distinct, numbers = codes.unique(return_inverse=True)
        corners.append(numbers + count)
        shares.append(weights)
        neighbours.append(_link(distinct, kernel.steps, axes, count))
        count += len(distinct)
    taps = torch.tensor([1, 0.5, 0.5], dtype=torch.float32, device=device).repeat(count, 1)
    blurs = [WeightedSums.of_rows(along, taps) for along in torch.cat(neighbours, 1)]

    vertices = torch.cat(corners, 1)
    by_vertex, order = vertices.flatten().sort(stable=True)
    pixels = order // vertices.shape[1]
    starts = by_vertex != pad(by_vertex[:-1], (1, 0))
    starts[::RUN_LENGTH].fill_(True)
    runs = starts.nonzero()[:, 0]
    first_runs = torch.searchsorted(by_vertex[runs], torch.arange(count, device=device))
    merge = WeightedSums(torch.arange(len(runs), device=device), first_runs)

    def onto_lattice(weights: Tensor) -> list[WeightedSums]:
        return [WeightedSums(pixels, runs, weights.flatten()[order]), merge, *blurs]

    density = _apply(onto_lattice(torch.cat(shares, 1)), taps.new_ones(len(features), 1))[:, 0]
    for kernel, numbers, weights in zip(kernels, corners, shares, strict=True):
        weights *= (kernel.weight / (weights * density[numbers]).sum(1, keepdim=True)).sqrt()
    normalised = torch.cat(shares, 1)
    return [*onto_lattice(normalised), WeightedSums.of_rows(vertices, normalised)]


def _apply(stages: list[WeightedSums], values: Tensor) -> Tensor:
    for stage in stages:
        values = stage(values)
    return values


def _enclose(features: Tensor, kernel: GaussianKernel) -> tuple[Tensor, Tensor]:
    """The codes and barycentric weights of each pixel's simplex, both (pixels, d + 1)."""
    projection, strides = features.new_tensor(kernel.projection), features.new_tensor(kernel.strides)
    positions = (features[:, None] * projection).sum(2)
    # Comparing every pair ranks five numbers without a sort. The earlier axis wins a tie.
    fractions = positions & (ONE - 1)
    keys = fractions * 8 - torch.arange(len(strides), device=features.device)
    ahead = keys[:, None, :] >= keys[:, :, None]
    ranks = ahead.sum(2) - 1
    falling = torch.empty_like(fractions).scatter_(1, ranks, fractions)
    moves = torch.empty_like(fractions).scatter_(1, ranks, (ahead * strides).sum(2))
    codes = ((positions >> FRACTION_BITS) * strides).sum(1, keepdim=True) + pad(moves, (1, 0))
    return codes, (pad(falling, (1, 0), value=ONE) - pad(falling, (0, 1))).float() / ONE


def _link(distinct: Tensor, steps: tuple[int, ...], axes: int, first: int) -> Tensor:
    """(axes, vertices, 3): each vertex and its two neighbours. Along an axis that it lacks, it has none."""
    wanted = distinct[:, None] + distinct.new_tensor([(0, step, -step) for step in steps])[:, None]
    found = torch.searchsorted(distinct, wanted).clamp_(max=len(distinct) - 1)
    linked = pad(torch.where(distinct[found] == wanted, found + first, 0), (0, 0, 0, 0, 0, axes - len(steps)))
    linked[len(steps) :, :, 0] = linked[0, :, 0]
    return linked
