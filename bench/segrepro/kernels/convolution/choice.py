"""Chooses the method of a convolution and of each of its gradients, by the shapes and the processor.

The choice never depends on a timing or on the number of threads, so a run can be repeated to the bit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segrepro.kernels.convolution import depthwise, matrix, winograd
from segrepro.kernels.convolution.calls import Call, need_gradients
from segrepro.kernels.convolution.finish import NO_FINISH, Finish

_NARROW_CHANNELS = 64
_LEAST_LEARNING_PRODUCTS, _LEAST_PRODUCTS, _LEAST_NARROW_PRODUCTS = 2**24, 2**26, 2**27
"""Below these multiply-adds, a call gains too little to repay our overheads, and compiling the kernels."""
_LEAST_GAIN = 1.3
_MANY_WEIGHTS, _FEW_CELLS = 2**20, 512
_HUGE_WEIGHTS, _FEW_POINTWISE_CELLS = 2**22, 32
_UNCACHED_WEIGHTS = 2**26
_LEAST_POINTWISE_CHANNELS, _LEAST_WINDOW_CHANNELS = 64, 128
_MOST_WINDOW_VALUES = 2**25
IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""Where oneDNN's weight gradient is slow. With AVX-512 it has other kernels, which have not been measured."""


class Method(NamedTuple):
    forward: Callable[[Call, Finish], Tensor]
    input_gradient: Callable[[Call, Tensor], Tensor]
    weight_gradient: Callable[[Call, Tensor], Tensor]

    def __call__(self, call: Call) -> Tensor:
        if need_gradients(*call[:3]):
            return _Differentiable.apply(*call[:3], call[3:], self)
        return self.forward(call, NO_FINISH)


STOCK = Method(
    lambda call, finish: finish.apply(call.stock()), Call.stock_input_gradient, Call.stock_weight_gradient
)
WINOGRAD = Method(winograd.convolve, winograd.input_gradient, winograd.weight_gradient)
# An autograd Function must not return a view, or ReLU could not work on it in place.
MATRIX = Method(
    lambda call, finish: finish.apply(matrix.convolve(call).detach()),
    matrix.input_gradient,
    matrix.weight_gradient,
)
MATRIX_WEIGHT_GRADIENT = STOCK._replace(weight_gradient=matrix.weight_gradient)
DEPTHWISE = STOCK._replace(weight_gradient=depthwise.weight_gradient)


def choose(call: Call) -> Method:
    """For float32 on an x86 processor."""
    if IS_AVX2 and need_gradients(call.weight) and depthwise.gains(call):
        return DEPTHWISE
    if call.groups != 1:
        return STOCK
    products, learns = call.weight.numel() * call.cells, need_gradients(call.weight)
    least = _LEAST_LEARNING_PRODUCTS if learns else _LEAST_PRODUCTS
    if products >= (least if max(call.weight.shape[:2]) > _NARROW_CHANNELS else _LEAST_NARROW_PRODUCTS) and (
        winograd.expected_gain(call) >= (1 if _has_few_cells(call) else _LEAST_GAIN)
    ):
        return WINOGRAD
    if call.transposed:
        return STOCK
    if _is_fully_connected(call):
        return MATRIX
    is_large = products >= (least if has_narrow_map(call) else _LEAST_PRODUCTS)
    return MATRIX_WEIGHT_GRADIENT if IS_AVX2 and learns and is_large and _has_cheap_windows(call) else STOCK


def needs_detour(call: Call) -> bool:
    is_simple = not call.transposed and call.groups == call.stride == 1
    return is_simple and (_has_few_cells(call) or has_narrow_map(call))


def detour(call: Call) -> Tensor:
    """The result by torch's other operators, in any precision, where oneDNN has a slow path."""
    if _has_few_cells(call):
        return matrix.convolve(call)
    return call._replace(features=matrix.padded_features(call), padding=(0, 0)).stock()


def has_narrow_map(call: Call) -> bool:
    """Left to pad a map narrower than the kernel, oneDNN's backward pass can be 500 times slower."""
    return call.kernel > 3 and call.reach > min(call.features.shape[2:])


def _has_few_cells(call: Call) -> bool:
    """oneDNN reorders the weights on every call, which can cost more than the arithmetic."""
    return call.weight.numel() >= _MANY_WEIGHTS and call.cells <= _FEW_CELLS


def _is_fully_connected(call: Call) -> bool:
    """Like VGG's fc6 and fc7. Padding favours oneDNN, which skips the taps that fall on it."""
    most = _FEW_POINTWISE_CELLS if call.kernel == 1 else _FEW_CELLS
    least = _UNCACHED_WEIGHTS if any(call.padding) else _HUGE_WEIGHTS
    return call.weight.numel() >= least and call.cells <= most


def _has_cheap_windows(call: Call) -> bool:
    """Whether copying the windows takes little time beside their product, and little memory."""
    outputs, channels = call.weight.shape[:2]
    if call.kernel == 1:
        return min(outputs, channels) >= _LEAST_POINTWISE_CHANNELS
    values = call.cells * channels * call.kernel**2
    narrowest = outputs if has_narrow_map(call) else min(outputs, channels)
    return narrowest >= _LEAST_WINDOW_CHANNELS and values <= _MOST_WINDOW_VALUES


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, method: Method
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.geometry, ctx.method = geometry, method
        return method.forward(Call(features, weight, bias, *geometry), NO_FINISH)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        call = Call(features, weight, None, *ctx.geometry)
        method = STOCK if torch.is_grad_enabled() else ctx.method  # Only torch's have second derivatives.
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        return (
            method.input_gradient(call, upstream) if wanted[0] else None,
            method.weight_gradient(call, upstream) if wanted[1] else None,
            upstream.sum((0, 2, 3)) if wanted[2] else None,
            None,
            None,
        )
