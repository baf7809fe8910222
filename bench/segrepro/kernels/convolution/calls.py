"""A call of torch's 2-D convolutions, read from its arguments."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Pair = tuple[int, int]


class Call(NamedTuple):
    """A convolution that is the same along both axes, but for its padding."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: int = 1
    padding: Pair = (0, 0)
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    """Only at stride 1, where it is a plain convolution with the taps reversed."""

    @property
    def kernel(self) -> int:
        return self.weight.shape[2]

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1)

    @property
    def margins(self) -> Pair:
        """The zeros around the input."""
        down, across = self.padding
        return (self.reach - down, self.reach - across) if self.transposed else self.padding

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        (images, _, height, width), (down, across) = self.features.shape, self.margins
        lost, stride = self.reach + 1, self.stride
        height, width = (height + 2 * down - lost) // stride + 1, (width + 2 * across - lost) // stride + 1
        return images, self.weight.shape[1 if self.transposed else 0], height, width

    @property
    def cells(self) -> int:
        images, _, height, width = self.output_shape
        return images * height * width

    def stock(self) -> Tensor:
        return torch.convolution(self.features, self.weight, self.bias, *self._geometry)

    def stock_input_gradient(self, upstream: Tensor) -> Tensor:
        return self._stock_gradients(upstream, (True, False, False))[0]

    def stock_weight_gradient(self, upstream: Tensor) -> Tensor:
        return self._stock_gradients(upstream, (False, True, False))[1]

    def _stock_gradients(self, upstream: Tensor, wanted: tuple[bool, ...]) -> Any:
        backward = torch.ops.aten.convolution_backward.default
        return backward(upstream, self.features, self.weight, None, *self._geometry, wanted)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return (self.stride,) * 2, self.padding, (self.dilation,) * 2, self.transposed, (0, 0), self.groups


def _read_plain(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    transposed: bool = False,
) -> Call | None:
    if not (is_plain(input) and is_plain(weight) and input.dim() == weight.dim() == 4):
        return None
    if not (_is_channels_last(input) or _is_channels_last(weight)):
        return None  # Our results are channels-last, and torch's would not be.
    kernel, stride, dilation = weight.shape[2:], _pair(stride), _pair(dilation)
    if padding == "same" and kernel[0] % 2 and stride == (1, 1) and not transposed:
        padding = dilation[0] * (kernel[0] // 2)
    call = Call(input, weight, bias, stride[0], _pair(padding), dilation[0], groups, transposed)
    fits = (
        all(down == across > 0 for down, across in (kernel, stride, dilation))
        and min(*call.padding, min(call.output_shape) - 1, input.numel() - 1) >= 0
        and input.shape[1] == weight.shape[0 if transposed else 1] * groups
        and (bias is None or (is_plain(bias) and bias.shape == call.output_shape[1:2]))
    )
    return call if fits else None


def _read_transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Call | None:
    if (_pair(stride), _pair(output_padding), groups) != ((1, 1), (0, 0), 1):
        return None
    return _read_plain(input, weight, bias, stride, padding, dilation, groups, transposed=True)


READERS: dict[Any, Any] = {torch.conv2d: _read_plain, torch.conv_transpose2d: _read_transposed}
"""Each takes its function's arguments. None stands for any other call, which torch computes or refuses."""


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def are_float32(*tensors: Any) -> bool:
    """None passes."""
    return all(each is None or (is_plain(each) and each.dtype == torch.float32) for each in tensors)


def need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def as_cells(tensor: Tensor) -> np.ndarray:
    """(N, H, W, C), in the tensor's own memory if that is channels-last."""
    return np.ascontiguousarray(tensor.numpy(force=True).transpose(0, 2, 3, 1))


def empty_maps(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def _pair(value: Any) -> Pair:
    """(−1, −1) for whatever is not one or two integers."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    fits = len(values) in (1, 2) and type(values[0]) is type(values[-1]) is int
    return (values[0], values[-1]) if fits else (-1, -1)


def _is_channels_last(tensor: Tensor) -> bool:
    images, channels, rows, columns = tensor.stride()
    return 0 < channels < columns <= rows <= images
