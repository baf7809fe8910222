"""A transformer's attention on a CPU, where no gradient is wanted.

Each lane is one query. Its scores against every key then lie in a column, so the softmax needs no sum across
lanes, and both products read them as they are, from the nearest caches.
"""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels._lanes import (
    LANES,
    exp2,
    kernel,
    load,
    maximum,
    padded,
    scratch,
    splat,
    store,
    subroutine,
    transpose,
)
from segrepro.kernels._operands import suit_forward_kernel
from segrepro.kernels._products import multiply_transposed
from segrepro.kernels._threads import parallel_map

_DEPTHS = range(2 * LANES, 129, LANES)
FEWEST_TOKENS, MOST_KEYS = 128, 4096
"""With fewer, packing costs more than it saves. With more, the keys outgrow the processor's caches."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **_: Any,
) -> Tensor | None:
    """`F.scaled_dot_product_attention` of (N, heads, tokens, depth) float32, or None for another call."""
    if attn_mask is not None or dropout_p or is_causal or not all(map(_suits, (query, key, value))):
        return None
    (images, heads), depth, keys = query.shape[:2], query.shape[3], key.shape[2]
    if not key.shape == value.shape == (images, heads, keys, depth) or keys > MOST_KEYS or (scale or 0) < 0:
        return None
    result = torch.empty_like(query)  # The layout of torch's result, on which the caller's views rely.
    arrays = [each.detach().numpy() for each in (query, key, value, result)]
    factor = math.log2(math.e) * (depth**-0.5 if scale is None else scale)
    heads_in_all, threads = list(product(range(images), range(heads))), torch.get_num_threads()

    def attend(thread: int) -> None:
        room = [
            scratch(lines, LANES)
            for lines in (*[padded(keys) * depth // LANES] * 2, depth, padded(keys), LANES)
        ]
        for head in heads_in_all[thread::threads]:
            _attend(*(array[head] for array in arrays), factor, *room)

    parallel_map(attend, range(threads))
    return result


def _suits(tokens: Tensor) -> bool:
    shaped = suit_forward_kernel(tokens) and tokens.dim() == 4 and tokens.stride(3) == 1
    return shaped and tokens.shape[2] >= FEWEST_TOKENS and tokens.shape[3] in _DEPTHS


@subroutine
def _exponentiate(scores: np.ndarray, keys: int, factor: float, room: np.ndarray) -> Any:
    """Turn scores into the softmax's numerators, and return one over their sums."""
    # Two running maxima, as each must wait for its last.
    peaks = others = load(scores, (keys - 1, 0))
    for line in range(0, keys - 1, 2):
        peaks, others = maximum(peaks, load(scores, (line, 0))), maximum(others, load(scores, (line + 1, 0)))
    peaks, sums = maximum(peaks, others), splat(0)
    for line in range(keys):
        powers = exp2((load(scores, (line, 0)) - peaks) * splat(factor))
        store(scores, (line, 0), powers)
        sums += powers
    store(room, (0, 0), sums)
    for lane in range(LANES):
        room[0, lane] = np.float32(1) / room[0, lane]
    return load(room, (0, 0))


@kernel
def _attend(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    result: np.ndarray,
    factor: float,
    packed_keys: np.ndarray,
    packed_values: np.ndarray,
    queries: np.ndarray,
    scores: np.ndarray,
    square: np.ndarray,
) -> None:
    """One head, whose four arrays are (tokens, depth). The rest is room to work in."""
    keys, depth = key.shape
    for c in range(0, depth, LANES):
        for token in range(0, keys, LANES):
            line = token // LANES * depth + c
            transpose(key, (token, c), key.strides[0] // 4, keys - token, packed_keys, (line, 0))
        for token in range(keys):
            store(packed_values, (c // LANES * keys + token, 0), load(value, (token, c)))
    for first in range(0, len(query), LANES):
        count = min(LANES, len(query) - first)
        for c in range(0, depth, LANES):
            transpose(query, (first, c), query.strides[0] // 4, count, queries, (c, 0))
        for token in range(0, keys, LANES):
            multiply_transposed(packed_keys, token // LANES * depth, queries, 0, scores, token, depth)
        shares = _exponentiate(scores, keys, factor, square)
        for c in range(0, depth, LANES):
            multiply_transposed(packed_values, c // LANES * keys, scores, 0, queries, 0, keys)
            for line in range(LANES):
                store(queries, (line, 0), load(queries, (line, 0)) * shares)
            transpose(queries, (0, 0), LANES, LANES, square, (0, 0))
            for lane in range(count):
                store(result, (first + lane, c), load(square, (lane, 0)))
