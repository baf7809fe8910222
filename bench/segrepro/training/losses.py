"""The losses that a recipe can name, and the objective that sums them.

logits: (N, C, H, W) float32. labels: (N, H, W) int64 class indices, or VOID.
Void pixels count in no loss, and a batch that is all void has a loss of 0.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.catalog.definitions import Recipe
from segrepro.catalog.loss_terms import CROSS_ENTROPY, loss_terms
from segrepro.errors import InputError
from segrepro.kernels.loss import upsample_cross_entropy
from segrepro.protocols import VOID, Batch
from segrepro.training.hooks import Hook

_TINY = 1e-7
_CONTRACT = (
    "A loss takes (N, C, H, W) float32 logits and (N, H, W) int64 labels, in which -1 is void, "
    "and returns a scalar tensor that depends on the logits."
)


def dice(logits: Tensor, labels: Tensor) -> Tensor:
    """1 − soft Dice over the whole batch, averaged over all classes. One with no true pixel adds 0."""
    labelled, indices = (labels != VOID).float(), labels.clamp(min=0)
    probabilities = logits.softmax(1)
    of_truth = probabilities.gather(1, indices[:, None])[:, 0] * labelled
    # Summing each row of pixels first keeps float32 accurate over millions of them.
    rows = logits.new_zeros(*labels.shape[:2], logits.shape[1])
    overlap, truth = (rows.scatter_add(2, indices, each).sum((0, 1)) for each in (of_truth, labelled))
    predicted = (probabilities * labelled[:, None]).sum((0, 2, 3))
    return ((1 - 2 * overlap / (predicted + truth).clamp(min=_TINY)) * (truth > 0)).mean()


def focal(
    logits: Tensor,
    labels: Tensor,
    gamma: float,
    class_weights: Tensor | None = None,
    divisor: Tensor | None = None,
) -> Tensor:
    """−(1 − p)^γ log p of the true class's softmax probability (Lin et al., 2017), averaged as in
    cross-entropy."""
    surprise = F.cross_entropy(logits, labels, ignore_index=VOID, reduction="none")
    weights = (labels != VOID).float()
    if class_weights is not None:
        weights = weights * class_weights[labels.clamp(min=0)]
    # Below γ = 1, the power has no finite gradient at 0.
    focus = (-torch.expm1(-surprise)).clamp(min=_TINY) ** gamma
    return (weights * focus * surprise).sum() / (weights.sum() if divisor is None else divisor).clamp(
        min=_TINY
    )


def lovasz(logits: Tensor, labels: Tensor) -> Tensor:
    """Lovász-softmax (Berman et al., 2018) over the whole batch, averaged over the classes that it holds."""
    present = [label for label in labels.unique().tolist() if label != VOID]
    probabilities = logits.softmax(1).transpose(0, 1)[present].flatten(1)
    labels = labels.flatten()
    labelled = labels != VOID
    # Once the errors are ranked, the loss is linear in the probabilities.
    slopes, offset = torch.zeros_like(probabilities), logits.new_zeros(())
    for label, own, slope in zip(present, probabilities.detach(), slopes, strict=True):
        is_true = labels == label
        errors = torch.where(is_true, 1 - own, own)
        # After the last true pixel the Jaccard loss stays at 1, so smaller errors need no sorting.
        pixels = (labelled & (errors >= errors[is_true].min())).nonzero()[:, 0]
        pixels = pixels[errors[pixels].argsort(descending=True, stable=True)]
        hits = is_true[pixels]
        found, truth = hits.cumsum(0), hits.sum()
        union = truth + torch.arange(1, len(hits) + 1, device=hits.device) - found
        # The rise in Jaccard loss at each pixel, in a form that subtracts no two numbers near 1.
        rises = torch.where(hits, 1 / union, (truth - found) / (union * (union - 1)).clamp(min=1))
        slope[pixels] = torch.where(hits, -rises, rises)
        offset += (rises * hits).sum()
    return (offset + (probabilities * slopes).sum()) / max(1, len(present))


@torch.no_grad()
def hard_labels(logits: Tensor, labels: Tensor, threshold: float, least_share: float) -> Tensor:
    """Online hard example mining: void, except where the true class has a probability below `threshold`,
    or the pixel is among the hardest `least_share` of the batch."""
    surprise = F.cross_entropy(logits, labels, ignore_index=VOID, reduction="none")
    least = max(1, math.ceil(least_share * labels.numel()))
    cut = surprise.flatten().topk(least, sorted=False).values.min()
    return torch.where((surprise >= cut) | ((-surprise).exp() < threshold), labels, VOID)


class Losses:
    """A model's losses under a recipe. Calling it gives their sum, and leaves each of them in `named`."""

    def __init__(self, model: Any, recipe: Recipe, device: torch.device | None = None) -> None:
        self.named: dict[str, Tensor] = {}
        """The adapter's losses if it has several, and the weighted terms of its first pixel loss."""
        self._model, self._recipe = model, recipe
        self._terms = loss_terms(recipe.loss)
        self._hooks = {name: Hook(recipe, name, "loss", _CONTRACT) for name in self._terms if ":" in name}
        for hook in self._hooks.values():
            if isinstance(hook.function, nn.Module):
                hook.function.to(device)
        self.compiles = not self._hooks and "lovasz" not in self._terms
        """Whether no shape in it depends on the data."""
        if recipe.aux_weight:
            if not hasattr(model, "train_aux_heads"):
                raise InputError(
                    f"{type(model).__name__} has no auxiliary head to weigh. Leave out aux_weight."
                )
            model.train_aux_heads(recipe.aux_weight)

    def __call__(self, batch: Batch) -> Tensor:
        heads: list[dict[str, Tensor]] = []

        def criterion(scores: Tensor, batch: Batch) -> Tensor:
            heads.append(self._weighted_terms(scores, batch))
            return torch.stack(list(heads[-1].values())).sum()

        plain = self._recipe.loss == CROSS_ENTROPY
        losses = self._model.losses(batch if plain else replace(batch, criterion=criterion))
        if not (plain or heads):
            raise InputError(
                f"{type(self._model).__name__} computes its own losses, so loss = {self._recipe.loss!r} "
                "would change nothing. Leave it out, or call `pixel_loss` in the adapter's `losses`."
            )
        named = {**(losses if len(losses) > 1 else {}), **(heads[0] if heads else {})}
        self.named = {name: loss.detach() for name, loss in named.items()}
        return torch.stack(list(losses.values())).sum()

    def _weighted_terms(self, scores: Tensor, batch: Batch) -> dict[str, Tensor]:
        recipe, weights, divisor = self._recipe, batch.class_weights, batch.pixel_divisor
        with torch.autocast(scores.device.type, enabled=False):
            logits, labels = scores.float(), batch.labels.long()
            if logits.shape[2:] != labels.shape[1:] and self._terms.keys() != {CROSS_ENTROPY}:
                logits = F.interpolate(logits, labels.shape[1:], mode="bilinear")
            known: dict[str, Callable[[], Tensor]] = {
                CROSS_ENTROPY: lambda: upsample_cross_entropy(scores, batch.labels, weights, divisor),
                "dice": lambda: dice(logits, labels),
                "focal": lambda: focal(logits, labels, recipe.focal_gamma, weights, divisor),
                "lovasz": lambda: lovasz(logits, labels),
                "ohem": lambda: upsample_cross_entropy(
                    scores, hard_labels(logits, labels, recipe.ohem_threshold, recipe.ohem_share), weights
                ),
            }
            return {
                name: weight * (known[name]() if name in known else self._own(name, logits, labels))
                for name, weight in self._terms.items()
            }

    def _own(self, name: str, logits: Tensor, labels: Tensor) -> Tensor:
        if not (labels != VOID).any():  # the hook's mean over no pixels would be NaN
            return (0 * logits).sum()
        hook = self._hooks[name]
        # A copy, since hooks often overwrite void in place, and other terms read the same labels.
        loss = hook(logits.contiguous(), labels.clone())
        if not isinstance(loss, Tensor):
            raise hook.fault(f"returned a {type(loss).__name__}")
        if loss.numel() != 1:
            raise hook.fault(f"returned a tensor of shape {tuple(loss.shape)}")
        if logits.requires_grad and not loss.requires_grad:
            raise hook.fault("returned a loss that has no gradient")
        return loss.float().reshape(())
