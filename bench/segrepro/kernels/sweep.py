"""Every setting of the label sweep (Hu et al., Figure 2 and Appendix B) in one pass over the pixels.

A setting allows some true classes and some added ones, so its answer at a pixel is the better of two
champions. Each family of sets is nested, so its champions come from one running maximum, and a
champion wins against a leading run of the other family's. A pixel is therefore described by one
outcome for each set, not one for each pair of sets: its champion, how many pairings the true classes
win, and whether the champion is right. Outcomes are counted by vertical runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segrepro.errors import InputError
from segrepro.kernels._bilinear import HUGE, NAN_SCORES, Axis, axis, check_scores
from segrepro.kernels._lanes import (
    LANES,
    bits,
    kernel,
    load,
    lowest_bit,
    mix,
    multiply_add,
    padded,
    scratch,
    splat,
    store,
    subroutine,
    where,
)
from segrepro.kernels._threads import parallel_map
from segrepro.protocols import VOID

Order = Sequence[int] | np.ndarray

# A set's row of working space holds these, for the pixels in hand.
SCORE, CHAMPION, WINS, OUTCOME, PREVIOUS, SET_COLUMNS = range(0, 6 * LANES, LANES)


def sweep_counts(
    scores: Tensor, truth: np.ndarray, removal_order: Order, addition_order: Order, most: int = 10
) -> np.ndarray:
    """One image's int64 (most + 1, most + 1, 3, C) counts: correct, predicted and true pixels.

    scores: (C, h, w), on any device. truth: (H, W) class indices, or VOID.

    Cell [r, a] scores `upsample_argmax` restricted to the classes in `truth`, less `removal_order[:r]`,
    plus `addition_order[:a]`. Where that leaves none, every pixel is a miss and nothing is predicted.
    """
    check_scores(scores[None], truth.shape)
    classes = len(scores)
    if most < 0:
        raise InputError(f"A sweep cannot remove and add {most} labels. Give 0 or more.")
    removals, additions = ([int(c) for c in order[:most]] for order in (removal_order, addition_order))
    lowest = int(truth.min())
    for c in (*removals, *additions, *{lowest, int(truth.max())} - {VOID}):
        if not 0 <= c < classes:
            raise InputError(f"The sweep was given class {c}, but the scores are for 0 to {classes - 1}.")
    if scores.amax().isnan():
        raise InputError(NAN_SCORES)

    truth = np.ascontiguousarray(truth, np.int16)
    true_pixels = np.zeros(classes + 1, np.int64)
    _count_runs(truth.ravel(), true_pixels)
    present = set(np.flatnonzero(true_pixels[:classes]).tolist())
    counts = np.zeros((most + 1, most + 1, 3, classes), np.int64)
    counts[:, :, 2] = true_pixels[:classes]
    if not present:
        return counts

    # The kernel sees only the classes involved, renumbered in order so that ties fall as before.
    involved = sorted(present.union(additions))
    kept = [present.difference(removals[:r]) for r in range(len(removals), -1, -1)]
    added = [set(additions[:a]) for a in range(len(additions) + 1)]
    planes = scores.detach()[involved].to("cpu", torch.float32).clamp(-HUGE, HUGE).contiguous().numpy()
    grid = _grid(_outcomes(planes, truth, np.array(involved), kept, added), len(kept))
    steps = np.arange(most + 1)
    rows, columns = len(removals) - np.minimum(steps, len(removals)), np.minimum(steps, len(additions))
    counts[:, :, :2, involved] = grid[rows[:, None], columns]
    return counts


def _outcomes(
    planes: np.ndarray, truth: np.ndarray, involved: np.ndarray, kept: list[set[int]], added: list[set[int]]
) -> np.ndarray:
    """Pixels by (set, pairings won by the true classes, champion, whether it is right).

    Each family is in growing order. The champion of an empty set is one past the last class.
    """
    newcomers = [
        sorted(larger - smaller)
        for family in (kept, added)
        for smaller, larger in zip([set(), *family], family, strict=False)
    ]
    members = np.searchsorted(involved, [c for group in newcomers for c in group])
    starts = np.cumsum([0, *map(len, newcomers)])
    numbers = np.full(involved[-1] + 2, VOID, np.float32)
    numbers[involved] = np.arange(len(involved))
    down, across = axis(planes.shape[1], truth.shape[0]), axis(planes.shape[2], truth.shape[1])
    before = np.repeat(np.arange(planes.shape[2]), np.diff(across.starts))
    before = np.pad(before, (0, LANES), "edge")
    shape = len(newcomers), max(len(kept), len(added)) + 1, len(involved) + 1, 2
    threads = min(torch.get_num_threads(), padded(truth.shape[1]) // LANES)

    def tally(thread: int) -> np.ndarray:
        # The extra outcome is that of a void pixel.
        tallies = np.zeros((shape[0], np.prod(shape[1:]) + 1), np.int64)
        strips = np.arange(thread * LANES, truth.shape[1], threads * LANES)
        work = scratch(len(planes), 4 * LANES), scratch(shape[0], SET_COLUMNS), scratch(len(truth), LANES)
        sets = members, starts, len(kept)
        _tally(planes, truth, numbers, *sets, down, across, before, strips, tallies, *work)
        return tallies[:, :-1].reshape(shape)

    return np.sum(parallel_map(tally, range(threads)), axis=0)


def _grid(outcomes: np.ndarray, kept: int) -> np.ndarray:
    """(kept sets, added sets, 2, classes) correct and predicted pixels."""
    added = len(outcomes) - kept
    at_most = outcomes[:, :, :-1].cumsum(1)
    # A kept set that wins n pairings wins those with the n smallest added sets. An added set that
    # loses n loses those with the n largest kept sets.
    by_kept = at_most[:kept, -1:] - at_most[:kept, :added]
    by_added = at_most[kept:, :kept][:, ::-1].swapaxes(0, 1)
    answers = by_kept + by_added
    return np.stack([answers[..., 1], answers.sum(-1)], axis=2)


@kernel
def _count_runs(labels: np.ndarray, pixels: np.ndarray) -> None:
    """`np.bincount` with void last, and quicker on labels, which come in runs."""
    start = 0
    for i in range(1, len(labels)):
        if labels[i] != labels[i - 1]:
            pixels[labels[start]] += i - start
            start = i
    pixels[labels[start]] += len(labels) - start


@subroutine
def _beats(score: Any, champion: Any, other_score: Any, other_champion: Any) -> Any:
    return (other_score < score) | ((other_score == score) & (champion < other_champion))


@kernel
def _tally(
    planes: np.ndarray,
    truth: np.ndarray,
    numbers: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    kept: int,
    down: Axis,
    across: Axis,
    before: np.ndarray,
    strips: np.ndarray,
    tallies: np.ndarray,
    edges: np.ndarray,
    sets: np.ndarray,
    answers: np.ndarray,
) -> None:
    """Walk down each strip of pixels. `edges` holds its scores on an even row and an odd row of cells."""
    classes, void = len(planes), tallies.shape[1] - 1
    zero, one = splat(0), splat(1)
    for x in strips:
        for y in range(len(truth)):
            store(answers, (y, 0), splat(VOID))
            for lane in range(min(LANES, truth.shape[1] - x)):
                answers[y, lane] = numbers[truth[y, x + lane]]
        for s in range(len(sets)):
            store(sets, (s, PREVIOUS), splat(void))
        unread = 0
        for row in range(planes.shape[1]):
            while unread <= down.after[row]:
                for lane in range(LANES):
                    left = before[x + lane]
                    right = across.after[left]
                    for c in range(classes):
                        edges[c, 2 * LANES + lane] = planes[c, unread, left]
                        edges[c, 3 * LANES + lane] = planes[c, unread, right]
                for c in range(classes):
                    edge = mix(
                        load(edges, (c, 2 * LANES)), load(edges, (c, 3 * LANES)), load(across.shares, x)
                    )
                    store(edges, (c, unread % 2 * LANES), edge)
                unread += 1
            top, bottom = row % 2 * LANES, down.after[row] % 2 * LANES
            for y in range(down.starts[row], down.starts[row + 1]):
                share, answer = splat(down.shares[y]), load(answers, (y, 0))
                score = champion = zero
                for s in range(len(sets)):
                    if s == 0 or s == kept:
                        score, champion = splat(-np.inf), splat(classes)
                    for member in range(starts[s], starts[s + 1]):
                        c = members[member]
                        values = mix(load(edges, (c, top)), load(edges, (c, bottom)), share)
                        better = _beats(values, splat(c), score, champion)
                        score, champion = where(better, values, score), where(better, splat(c), champion)
                    store(sets, (s, SCORE), score)
                    store(sets, (s, CHAMPION), champion)
                    store(sets, (s, WINS), zero)
                for s in range(kept):
                    score, champion, wins = load(sets, (s, SCORE)), load(sets, (s, CHAMPION)), zero
                    for other in range(kept, len(sets)):
                        won = _beats(
                            score, champion, load(sets, (other, SCORE)), load(sets, (other, CHAMPION))
                        )
                        wins += where(won, one, zero)
                        store(sets, (other, WINS), load(sets, (other, WINS)) + where(won, one, zero))
                    store(sets, (s, WINS), wins)
                for s in range(len(sets)):
                    champion = load(sets, (s, CHAMPION))
                    outcome = multiply_add(load(sets, (s, WINS)), splat(classes + 1), champion)
                    outcome = outcome + outcome + where(champion == answer, one, zero)
                    outcome = where(answer < zero, splat(void), outcome)
                    changed = bits(outcome != load(sets, (s, PREVIOUS)))
                    store(sets, (s, OUTCOME), outcome)
                    # A run's length is the row where it ends less the row where it starts.
                    while changed:
                        lane = lowest_bit(changed)
                        tallies[s, int(sets[s, PREVIOUS + lane])] += y
                        tallies[s, int(sets[s, OUTCOME + lane])] -= y
                        changed &= changed - 1
                    store(sets, (s, PREVIOUS), outcome)
        for s in range(len(sets)):
            for lane in range(LANES):
                tallies[s, int(sets[s, PREVIOUS + lane])] += len(truth)
