"""The slow, obvious forms of the upsampling kernels, and inputs that exercise the fast ones."""

from contextlib import contextmanager

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from segrepro.protocols import VOID

LAYOUTS = {
    "planar": lambda scores: scores.contiguous(),
    "channels last": lambda scores: scores.contiguous(memory_format=torch.channels_last),
    "transposed": lambda scores: scores.transpose(2, 3).contiguous().transpose(2, 3),
    # NaN surrounds these two, so reading past an edge shows.
    "cropped": lambda scores: F.pad(scores, (1, 17, 1, 1, 1, 1), value=torch.nan)[:, 1:-1, 1:-1, 1:-17],
    "some channels": lambda scores: LAYOUTS["channels last"](
        F.pad(scores, (0, 0, 0, 0, 1, 17), value=torch.nan)
    )[:, 1:-17],
}


@st.composite
def scores_and_sizes(draw):
    """Scores of any layout, and a size that is larger, smaller or the same along each axis."""
    shape = [draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 5, 15, 16, 17, 33, 40]))]
    cells = draw(st.integers(1, 6)), draw(st.sampled_from([1, 2, 3, 7, 16, 17, 35]))
    size = tuple(draw(st.sampled_from([n, 2 * n]) | st.integers(1, 45)) for n in cells)
    torch.manual_seed(draw(st.integers(0, 999)))
    scores = torch.randn(*shape, *cells) + draw(st.sampled_from([0, 3])) * torch.randn(*shape, 1, 1)
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](scores), size


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def upsample(scores, size):
    return F.interpolate(scores, size, mode="bilinear", align_corners=False)


def assert_best(labels, scores, size, allowed=None):
    """Each label's score is the highest allowed one, up to float32 rounding."""
    full = upsample(scores.double(), size)
    if allowed is not None:
        full.masked_fill_(~allowed[:, :, None, None], -torch.inf)
    assert labels.shape == (len(scores), *size)
    shortfall = full.amax(1) - full.gather(1, labels[:, None].long())[:, 0]
    assert shortfall.max() <= 1e-5 * scores.abs().max().item()


def plain_loss(scores, labels, weights=None, reduction="mean"):
    """In float64: the loss and its gradient."""
    scores = scores.detach().double().requires_grad_()
    loss = F.cross_entropy(
        upsample(scores, labels.shape[1:]),
        labels.long(),
        None if weights is None else weights.double(),
        ignore_index=VOID,
        reduction=reduction,
    )
    return loss.detach(), torch.autograd.grad(loss, scores)[0]


def plain_sweep(scores, truth, removal_order, addition_order, most):
    """Upsample once, then mask and score each setting."""
    classes = len(scores)
    known = torch.from_numpy(truth != VOID)
    answers = torch.from_numpy(truth)[known].long()
    pixels = upsample(scores[None], truth.shape)[0].permute(1, 2, 0)[known]
    present = set(answers.unique().tolist())
    counts = torch.zeros(most + 1, most + 1, 3, classes, dtype=torch.int64)
    counts[:, :, 2] = answers.bincount(minlength=classes)
    masked = torch.empty_like(pixels)
    for removed, added in np.ndindex(most + 1, most + 1):
        if allowed := (present - set(removal_order[:removed])) | set(addition_order[:added]):
            penalty = torch.tensor([0 if c in allowed else -torch.inf for c in range(classes)])
            predicted = torch.add(pixels, penalty, out=masked).argmax(1)
            counts[removed, added, 0] = predicted[predicted == answers].bincount(minlength=classes)
            counts[removed, added, 1] = predicted.bincount(minlength=classes)
    return counts.numpy()
