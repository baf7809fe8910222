"""Pixel counts the slow, obvious way, and masks to count."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays


def slow_counts(truth, prediction, classes):
    """(3, C) correct, predicted and true pixels, where -1 is void."""
    truth, prediction = np.asarray(truth), np.asarray(prediction)
    return np.array(
        [
            [((truth == c) & (prediction == c)).sum() for c in range(classes)],
            [((truth >= 0) & (prediction == c)).sum() for c in range(classes)],
            [(truth == c).sum() for c in range(classes)],
        ]
    )


def blocks(generator, size, ids, side=4):
    """A mask of square patches."""
    cells = generator.choice(ids, (-(-size[0] // side), -(-size[1] // side)))
    return cells.repeat(side, 0).repeat(side, 1)[: size[0], : size[1]]


@st.composite
def mask_pairs(draw, classes=5):
    """An int16 truth and prediction, with void in either, from noise to long runs."""
    shape, stretch = draw(array_shapes(min_dims=2, max_dims=2, max_side=7)), draw(st.sampled_from([1, 9]))
    masks = arrays(np.int16, shape, elements=st.integers(-1, classes - 1))
    return draw(masks).repeat(stretch, 1), draw(masks).repeat(stretch, 1)
