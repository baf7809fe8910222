import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segrepro.errors import InputError
from segrepro.networks.holistic import holistic_filter, patch_loss, patch_targets
from segrepro.protocols import VOID


def literal_filter(pixels, labels):
    return torch.logit(pixels.sigmoid() * labels.sigmoid()[..., None, None])


def test_filter_and_its_gradients_match_the_literal_form():
    torch.manual_seed(0)
    inputs = [torch.rand(2, 7, 5, 6) * 40 - 20, torch.rand(2, 7) * 40 - 20]
    single = [t.clone().requires_grad_() for t in inputs]
    double = [t.double().requires_grad_() for t in inputs]
    ours, literal = holistic_filter(*single), literal_filter(*double)
    torch.testing.assert_close(ours, literal.float())
    expected = [gradient.float() for gradient in torch.autograd.grad(literal.sum(), double)]
    torch.testing.assert_close(list(torch.autograd.grad(ours.sum(), single)), expected)


def test_filter_is_finite_at_the_extremes():
    values = torch.tensor([-1e4, -17.0, 0.0, 17.0, 1e4])
    pixels = values.expand(1, 5, 1, 5).clone().requires_grad_()
    labels = values[None].clone().requires_grad_()
    filtered = holistic_filter(pixels, labels)
    assert all(t.isfinite().all() for t in (filtered, *torch.autograd.grad(filtered.sum(), (pixels, labels))))
    assert filtered[0, 4, 0, :4].tolist() == values[:4].tolist()
    assert filtered[0, 0].max() <= -1e4
    assert filtered[0, 2, 0, 2].item() == pytest.approx(-math.log(3))


@pytest.mark.parametrize(("given", "expected"), [(torch.bfloat16, torch.float32), (torch.float64,) * 2])
def test_filter_works_in_float32_or_better(given, expected):
    filtered = holistic_filter(torch.ones(1, 2, 3, 3, dtype=given), torch.ones(1, 2, dtype=given))
    assert filtered.dtype == expected


def test_filter_refuses_shapes_that_would_broadcast():
    with pytest.raises(InputError, match=r"\(2, 3, 4, 4\) and \(1, 3\)"):
        holistic_filter(torch.zeros(2, 3, 4, 4), torch.zeros(1, 3))


def obvious_targets(labels, classes, stride, patch_size):
    window = max(1, round(patch_size / stride))
    rows, columns = (math.ceil(side / stride) for side in labels.shape[1:])
    targets = torch.zeros(len(labels), classes, rows, columns, dtype=torch.bool)
    for image, truth in enumerate(labels):
        for row in range(rows):
            for column in range(columns):
                y, x = (max(0, stride * (cell - window // 2)) for cell in (row, column))
                patch = truth[y : y + stride * window, x : x + stride * window]
                targets[image, list(set(patch.flatten().tolist()) - {VOID}), row, column] = True
    return targets


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([4, 8, 32]), st.integers(1, 40))
def test_patch_targets_match_the_obvious_version(height, width, stride, patch_size):
    torch.manual_seed(height * width)
    labels = torch.randint(300, (2, height, width), dtype=torch.int16)
    labels[torch.rand(labels.shape) < 0.5] = VOID
    expected = obvious_targets(labels, 300, stride, patch_size)
    assert torch.equal(patch_targets(labels, 300, stride, patch_size), expected)


def test_a_224_pixel_patch_reaches_three_cells_each_way():
    labels = torch.zeros(1, 1, 480, dtype=torch.int16)
    labels[0, 0, 8 * 32] = 1
    assert patch_targets(labels, 2, 32, 224)[0, 1, 0].nonzero().flatten().tolist() == list(range(5, 12))


def test_patch_loss_leaves_out_patches_with_no_label():
    logits = torch.tensor([[0.0, 9.0], [math.log(3), 9.0]]).view(1, 2, 1, 2)
    targets = torch.tensor([[False, False], [True, False]]).view(1, 2, 1, 2)
    assert patch_loss(logits, targets).item() == pytest.approx((math.log(2) + math.log(4 / 3)) / 2)
    assert patch_loss(logits, torch.zeros_like(targets)).item() == 0


def test_targets_and_loss_never_read_a_value_back_from_the_device():
    targets = patch_targets(torch.zeros(2, 65, 96, dtype=torch.int16, device="meta"), 4, 32, 224)
    assert patch_loss(torch.zeros(2, 4, 3, 3, device="meta"), targets).shape == ()
