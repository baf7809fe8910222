"""A recipe's `loss`: a weighted sum of named losses, such as `cross_entropy + 0.5 * dice + mine:edges`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from segrepro.errors import unknown_name

CROSS_ENTROPY = "cross_entropy"
LOSSES = (CROSS_ENTROPY, "dice", "focal", "lovasz", "ohem")

_SPELLINGS = {"ce": CROSS_ENTROPY, "cross-entropy": CROSS_ENTROPY, "lovász": "lovasz"}
_PLUS = re.compile(r"(?<![\d.][eE])\+")  # not that of 1e+3
_HOOK = re.compile(r"\w[\w.]*:[\w.]+")


def loss_terms(loss: Any) -> dict[str, float]:
    """Each name's weight, from a sum, a list of terms, or a table of weights."""
    if isinstance(loss, Mapping):
        loss = [f"{weight} * {name}" for name, weight in loss.items()]
    written = " + ".join(map(str, loss)) if isinstance(loss, list | tuple) else str(loss)
    terms: dict[str, float] = {}
    for term in _PLUS.split(written):
        factor, _, name = (part.strip() for part in term.rpartition("*"))
        try:
            weight = float(factor or 1)
        except ValueError:
            weight = math.nan
        if not (name and 0 <= weight < math.inf):
            raise ValueError('write a sum with weights of 0 or more, as in "cross_entropy + 0.5 * dice"')
        if not _HOOK.fullmatch(name):
            name = _SPELLINGS.get(name.lower(), name.lower())
            if name not in LOSSES:
                raise ValueError(f"{unknown_name('loss', name, LOSSES)} Name your own as module:function")
        if weight:
            terms[name] = terms.get(name, 0) + weight
    if not terms:
        raise ValueError("give at least one loss a weight above 0")
    return terms


def canonical_loss(loss: Any) -> str:
    """One spelling for each sum, so that it has one key."""
    terms = sorted(loss_terms(loss).items())
    return " + ".join(name if weight == 1 else f"{weight!r} * {name}" for name, weight in terms)
