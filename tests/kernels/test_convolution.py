import pytest
import torch

from segrepro.kernels.convolution.calls import Call
from segrepro.kernels.convolution.choice import (
    DEPTHWISE,
    MATRIX,
    MATRIX_WEIGHT_GRADIENT,
    STOCK,
    WINOGRAD,
    choose,
)

CASES = {
    "plain": (WINOGRAD, (2, 32, 8, 8), 16, {}),
    "odd sides": (WINOGRAD, (3, 16, 7, 13), 48, {}),
    "one cell": (WINOGRAD, (1, 16, 1, 1), 16, {}),
    "unpadded": (WINOGRAD, (1, 16, 9, 6), 16, {"padding": (0, 0)}),
    "padded beyond its reach": (WINOGRAD, (1, 16, 5, 6), 16, {"padding": (4, 0)}),
    "dilated": (WINOGRAD, (2, 16, 7, 9), 32, {"padding": (2, 2), "dilation": 2}),
    "dilated beyond the map": (WINOGRAD, (1, 16, 5, 19), 16, {"padding": (6, 6), "dilation": 6}),
    "transposed": (WINOGRAD, (2, 32, 6, 11), 16, {"transposed": True}),
    "both": (WINOGRAD, (1, 16, 12, 9), 32, {"padding": (5, 0), "dilation": 2, "transposed": True}),
    "several chunks of channels": (WINOGRAD, (1, 272, 6, 5), 144, {}),
    "several blocks and partial sums": (WINOGRAD, (2, 16, 61, 58), 16, {}),
    "1×1": (MATRIX, (2, 5, 4, 7), 3, {"kernel": 1, "padding": (0, 0)}),
    "1×1, strided": (MATRIX, (2, 5, 4, 7), 3, {"kernel": 1, "padding": (0, 0), "stride": 2}),
    "1×1, padded": (MATRIX, (2, 5, 4, 7), 3, {"kernel": 1}),
    "7×7, dilated": (MATRIX, (2, 5, 4, 7), 3, {"kernel": 7, "padding": (12, 11), "dilation": 4}),
    "3×3, strided": (MATRIX, (2, 5, 8, 7), 3, {"stride": 2}),
    "only the weight gradient": (MATRIX_WEIGHT_GRADIENT, (2, 5, 9, 6), 3, {"kernel": 2, "stride": 3}),
    "depthwise": (DEPTHWISE, (3, 32, 9, 6), 32, {"kernel": 5, "padding": (2, 2), "groups": 32}),
    "depthwise, dilated": (
        DEPTHWISE,
        (1, 16, 3, 15),
        16,
        {"kernel": 4, "padding": (7, 0), "dilation": 3, "groups": 16},
    ),
}


def make_call(shape, outputs, kernel=3, device="cpu", **geometry):
    torch.manual_seed(0)
    channels = (
        (shape[1], outputs)
        if geometry.get("transposed")
        else (outputs, shape[1] // geometry.get("groups", 1))
    )
    operands = [torch.randn(each, device=device) for each in (shape, (*channels, kernel, kernel), (outputs,))]
    return Call(*operands, **{"padding": (1, 1)} | geometry)


def case(name):
    method, shape, outputs, geometry = CASES[name]
    return method, make_call(shape, outputs, **geometry)


def with_gradients(method, call, dtype=torch.float32):
    leaves = [each.detach().to(dtype).requires_grad_() for each in call[:3]]
    result = method(Call(*leaves, *call[3:])).mul_(2)  # in place, as ReLU often is
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return [result, *torch.autograd.grad(result, leaves, upstream.to(dtype))]


def assert_agrees(method, call):
    exact = with_gradients(Call.stock, call, torch.float64)
    for found, expected in zip(with_gradients(method, call), exact, strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("name", CASES)
def test_the_result_and_gradients_match_a_direct_convolution_in_float64(name):
    assert_agrees(*case(name))


@pytest.mark.parametrize("method", [WINOGRAD, MATRIX])
def test_operands_may_have_any_strides(method):
    features, weight, bias = make_call((2, 32, 12, 9), 32)[:3]
    features = features.contiguous(memory_format=torch.channels_last)[:, 16:, ::2].transpose(2, 3)
    assert_agrees(method, Call(features, weight[::2, :16], bias[::2]))
    assert_agrees(method, Call(features[:1].expand(3, -1, -1, -1), weight[:16, 16:], bias[:1].expand(16)))


@pytest.mark.parametrize(
    "name", ["several chunks of channels", "several blocks and partial sums", "one cell"]
)
def test_any_number_of_threads_gives_the_same_bits(name, monkeypatch):
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(with_gradients(*case(name)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("operand", ["features", "weight"])
def test_a_value_that_is_not_finite_spreads_no_further_than_in_torch(operand, value):
    method, call = case("odd sides")
    getattr(call, operand)[1, 2, 1, 1] = value
    found, expected = with_gradients(method, call), with_gradients(Call.stock, call)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, equal_nan=True)
    assert_agrees(*case("one cell"))  # in the same scratch memory


def test_there_is_a_second_derivative():
    method, call = case("dilated")
    features, weight = call.features.requires_grad_(), call.weight.requires_grad_()

    def penalty_gradient(result):
        (slope,) = torch.autograd.grad(result.square().mean(), features, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    torch.testing.assert_close(penalty_gradient(method(call)), penalty_gradient(call.stock()))


def test_an_input_that_needs_no_gradient_gets_none_computed():
    method, call = case("plain")
    call.weight.requires_grad_()
    method._replace(input_gradient=None)(call).sum().backward()
    assert call.weight.grad.any()


@pytest.mark.parametrize(
    ("method", "shape", "outputs", "geometry"),
    [
        (WINOGRAD, (1, 64, 224, 224), 64, {}),
        (WINOGRAD, (8, 2048, 7, 9), 64, {"padding": (2, 2), "dilation": 2}),
        (MATRIX, (1, 512, 14, 14), 4096, {"kernel": 7, "padding": (0, 0)}),
        (STOCK, (1, 2048, 16, 16), 64, {"padding": (24, 24), "dilation": 24}),  # one cell in each tile
        (MATRIX, (4, 512, 8, 8), 4096, {"kernel": 7, "padding": (3, 3)}),
        (STOCK, (1, 3, 224, 224), 64, {}),
        (STOCK, (8, 32, 16, 16), 32, {}),
    ],
)
def test_the_method_follows_the_shape(method, shape, outputs, geometry):
    assert choose(make_call(shape, outputs, device="meta", **geometry)) is method
