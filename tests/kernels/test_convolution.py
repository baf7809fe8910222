import pytest
import torch

from segrepro.kernels import convolution
from segrepro.kernels.convolution import Geometry, winograd_convolution

CASES = {
    "plain": ((2, 32, 8, 8), 16, Geometry((1, 1))),
    "odd sides": ((3, 16, 7, 13), 48, Geometry((1, 1))),
    "one cell": ((1, 16, 1, 1), 16, Geometry((1, 1))),
    "unpadded": ((1, 16, 9, 6), 16, Geometry((0, 0))),
    "padded beyond its reach": ((1, 16, 5, 6), 16, Geometry((4, 0))),
    "dilated": ((2, 16, 7, 9), 32, Geometry((2, 2), 2)),
    "dilated beyond the map": ((1, 16, 5, 19), 16, Geometry((6, 6), 6)),
    "transposed": ((2, 32, 6, 11), 16, Geometry((1, 1), transposed=True)),
    "transposed and dilated": ((1, 16, 12, 9), 32, Geometry((5, 0), 2, transposed=True)),
    "several chunks of channels": ((1, 272, 6, 5), 144, Geometry((1, 1))),
    "several blocks and partial sums": ((2, 16, 61, 58), 16, Geometry((1, 1))),
}


def operands(shape, outputs, geometry):
    torch.manual_seed(0)
    channels = (shape[1], outputs) if geometry.transposed else (outputs, shape[1])
    return [torch.randn(each) for each in (shape, (*channels, 3, 3), (outputs,))]


def with_gradients(form, leaves):
    leaves = [each.detach().requires_grad_() for each in leaves]
    result = form(*leaves)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return [result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]


def ours(leaves, geometry):
    return with_gradients(lambda *each: winograd_convolution(*each, geometry), leaves)


def assert_agrees(leaves, geometry):
    exact = with_gradients(geometry.stock, [each.double() for each in leaves])
    for found, expected in zip(ours(leaves, geometry), exact, strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("case", CASES)
def test_the_result_and_gradients_match_a_direct_convolution_in_float64(case):
    assert_agrees(operands(*CASES[case]), CASES[case][2])


def test_operands_may_have_any_strides():
    features, weight, bias = operands((2, 32, 12, 9), 32, geometry := Geometry((1, 1)))
    features = features.contiguous(memory_format=torch.channels_last)[:, 16:, ::2].transpose(2, 3)
    assert_agrees([features, weight[::2, :16], bias[::2]], geometry)
    assert_agrees([features[:1].expand(3, -1, -1, -1), weight[:16, 16:], bias[:1].expand(16)], geometry)


@pytest.mark.parametrize(
    "case", ["several chunks of channels", "several blocks and partial sums", "one cell"]
)
def test_any_number_of_threads_gives_the_same_bits(case, monkeypatch):
    leaves, geometry = operands(*CASES[case]), CASES[case][2]
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(ours(leaves, geometry))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_a_value_that_is_not_finite_spreads_no_further_than_in_torch(operand, value):
    leaves, geometry = operands(*CASES["odd sides"]), CASES["odd sides"][2]
    leaves[operand][1, 2, 1, 1] = value
    expected = with_gradients(geometry.stock, leaves)
    torch.testing.assert_close(ours(leaves, geometry), expected, rtol=1e-4, atol=1e-3, equal_nan=True)
    finite = operands(*CASES["one cell"])  # in the same scratch memory
    assert_agrees(finite, CASES["one cell"][2])


def test_there_is_a_second_derivative():
    features, weight, bias = (each.requires_grad_() for each in operands(*CASES["dilated"]))
    geometry = CASES["dilated"][2]

    def penalty_gradient(result):
        (slope,) = torch.autograd.grad(result.square().mean(), features, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    torch.testing.assert_close(
        penalty_gradient(winograd_convolution(features, weight, bias, geometry)),
        penalty_gradient(geometry.stock(features, weight, bias)),
    )


def test_an_input_that_needs_no_gradient_gets_none_computed(monkeypatch):
    features, weight, _ = operands(*CASES["plain"])
    result = winograd_convolution(features, weight.requires_grad_(), None, CASES["plain"][2])
    monkeypatch.delattr(convolution, "convolve")
    result.sum().backward()
    assert weight.grad.any()
