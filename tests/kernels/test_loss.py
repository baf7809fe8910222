import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from plain_kernels import plain_loss, scores_and_sizes, threads
from segrepro.errors import InputError
from segrepro.kernels import _loss_cpu
from segrepro.kernels.loss import _summed_loss, upsample_cross_entropy
from segrepro.protocols import VOID

either_size = pytest.mark.parametrize("size", [(4, 8), (16, 32)], ids=["same size", "upsampled"])


def fused(scores, *arguments, **keywords):
    scores = scores.detach().requires_grad_()
    loss = upsample_cross_entropy(scores, *arguments, **keywords)
    return loss.detach(), torch.autograd.grad(loss, scores)[0]


def assert_same(ours, plain, tolerance=3e-5):
    assert ours[0].dtype == torch.float32 and ours[0].shape == ()
    assert_close(ours[0].double(), plain[0], rtol=tolerance, atol=1e-6)
    assert_close(ours[1].double(), plain[1], rtol=0, atol=tolerance * plain[1].abs().max().item() + 1e-7)


def example(size, classes=21):
    torch.manual_seed(0)
    return 3 * torch.randn(2, classes, 4, 8), torch.randint(VOID, classes, (2, *size), dtype=torch.int16)


@settings(max_examples=150)
@given(scores_and_sizes(), st.booleans())
def test_agrees_with_torch(case, weighted):
    scores, size = case
    labels = torch.randint(VOID, scores.shape[1], (len(scores), *size), dtype=torch.int16)
    labels[0, 0, 0] = 0
    weights = torch.rand(scores.shape[1]) + 0.1 if weighted else None
    assert_same(fused(scores, labels, weights), plain_loss(scores, labels, weights))


def test_a_case_worked_by_hand():
    # Probabilities are 1/4 and 3/4 everywhere. Two pixels of class 0 weigh 1, and one of class 1 weighs 2.
    scores = torch.tensor([0, math.log(3)]).view(1, 2, 1, 1)
    loss, gradient = fused(scores, torch.tensor([[[0, 0], [1, VOID]]]), torch.tensor([1.0, 2.0]))
    assert loss.item() == pytest.approx((math.log(4) + math.log(4 / 3)) / 2)
    assert gradient.flatten().tolist() == pytest.approx([-0.25, 0.25])


@pytest.mark.parametrize("divisor", [8, 8.0, torch.tensor(8), torch.tensor([8.0], dtype=torch.float64)])
def test_a_divisor_replaces_the_total_weight(divisor):
    scores, labels = example((9, 13))
    plain = [part / 8 for part in plain_loss(scores, labels, reduction="sum")]
    assert_same(fused(scores, labels, divisor=divisor), plain)


@either_size
@pytest.mark.parametrize("divisor", [None, 0, torch.tensor(0.0)])
def test_an_all_void_batch_has_no_loss(size, divisor):
    scores, labels = example(size)
    loss, gradient = fused(scores.bfloat16(), labels.fill_(VOID), divisor=divisor)
    assert loss.dtype == torch.float32 and loss == 0 and not gradient.any()


@either_size
def test_bfloat16_scores_under_autocast(size):
    scores, labels = example(size)
    with torch.autocast("cpu", torch.bfloat16):
        loss, gradient = fused(scores.bfloat16(), labels)
    plain = plain_loss(scores.bfloat16(), labels)
    assert gradient.dtype == torch.bfloat16
    assert loss.item() == pytest.approx(plain[0].item(), rel=1e-6)
    assert_same((loss, gradient), plain, tolerance=2**-8)


@either_size
@pytest.mark.parametrize("scale", [1, 10, 100, 1e4])
def test_large_and_filtered_logits(size, scale):
    scores, labels = example(size)
    scores *= scale / 3
    scores[:, ::3] = -2e4
    assert_same(fused(scores, labels), plain_loss(scores, labels), tolerance=max(3e-5, 1e-7 * scale))


@either_size
def test_minus_infinity_rules_a_class_out(size):
    scores, labels = example(size)
    plain = plain_loss(scores, labels)
    scores = torch.cat([scores, torch.full_like(scores[:, :1], -torch.inf)], 1)
    loss, gradient = fused(scores, labels)
    assert_same((loss, gradient[:, :-1]), plain)
    assert not gradient[:, -1].any()
    labels[0, 0, 0] = 21
    assert upsample_cross_entropy(scores, labels) == torch.inf


@either_size
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("broken_class", [0, 7, 20])
def test_a_diverged_score_makes_the_loss_nan(size, value, broken_class):
    scores, labels = example(size)
    scores[1, broken_class, 2, 3] = value
    loss, gradient = fused(scores, labels.fill_(0))
    assert loss.isnan() and gradient[1, :, 2, 3].isnan().all() and gradient[0].isfinite().all()


@pytest.mark.parametrize("size", [(19, 8), (50, 21), (7, 5)])
def test_the_thread_count_changes_no_bit(size, monkeypatch):
    monkeypatch.setattr(_loss_cpu, "TASK_SCORES", 1)
    _, labels = example(size)
    scores = torch.randn(2, 21, 19, 8)
    with threads(1):
        alone = fused(scores, labels)
    assert_same(alone, plain_loss(scores, labels))
    for count in (2, 3):
        with threads(count):
            assert_close(fused(scores, labels), alone, rtol=0, atol=0)


@either_size
def test_the_loss_is_the_same_without_a_gradient(size):
    scores, labels = example(size)
    with torch.inference_mode():
        loss = upsample_cross_entropy(scores.clone(), labels)
    assert loss == fused(scores, labels)[0]


def test_a_second_backward_pass_accumulates():
    scores, labels = example((9, 13))
    loss = 3 * upsample_cross_entropy(scores.requires_grad_(), labels)
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert_close(scores.grad, 6 * fused(scores, labels)[1])
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(loss, scores, create_graph=True)


def test_it_compiles_into_one_graph():
    scores, labels = example((9, 13))
    loss = torch.compile(upsample_cross_entropy, backend="aot_eager", fullgraph=True)(
        scores.requires_grad_(), labels
    )
    assert_same((loss.detach(), torch.autograd.grad(loss, scores)[0]), plain_loss(scores, labels))
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(_summed_loss, (scores, labels, torch.ones(21), True), test_utils=checks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": torch.full((1, 4, 4), 3)}, "hold 3"),
        ({"labels": torch.full((1, 4, 4), -100)}, "hold -100"),
        ({"labels": torch.full((1, 4, 4), 65535)}, "hold 65535"),
        ({"labels": torch.full((1, 4, 4), 255, dtype=torch.uint8)}, "hold 255"),
        ({"labels": torch.zeros(1, 4, 4)}, "integers"),
        ({"labels": torch.zeros(2, 4, 4, dtype=torch.int16)}, r"\(2, 4, 4\)"),
        ({"class_weights": torch.ones(2)}, "each of 3 classes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    good = {"scores": torch.zeros(1, 3, 2, 2), "labels": torch.zeros(1, 4, 4, dtype=torch.int16)}
    with pytest.raises(InputError, match=message):
        upsample_cross_entropy(**{**good, **arguments})
