"""Gives values to torch's CUDA operators, whose kernels cuda.c drops.

Each call first runs torch's real CUDA host code, which checks devices and dtypes, allocates the outputs and
launches. The CPU's kernel then fills those outputs.
"""

import math
import warnings
from functools import partial

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from simulated_state import cuda, on_host, state, submit, unobserved

aten = torch.ops.aten

# These launch nothing.
_LEFT_ALONE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "_reshape_alias", "_efficientzerotensor"),
    *("_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory", "_fused_sdp_choice"),
}
# These have one kernel for every device, which goes to CUDA without passing the dispatcher again.
_DEVICE_BLIND = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
# The host must read values from the device to know these results, or their shapes.
_WAITING = {"nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "equal", "nms"}

_registrations = []


def take_over(namespace):
    library = torch.library.Library(namespace, "IMPL")
    _registrations.append(library)
    with warnings.catch_warnings(action="ignore"):
        for qualified in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_DEVICE_BLIND]:
            space, _, name_and_overload = qualified.partition("::")
            name, _, overload = name_and_overload.partition(".")
            if space != namespace or name in _LEFT_ALONE:
                continue
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            if not operator.is_view:
                kind = _Waiting if name in _WAITING else _Library if name in _OUTPUTS else _Launching
                kernel = kind(name, operator, torch.library.get_kernel(operator, "CUDA"))
                library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


class _Launching:
    def __init__(self, name, operator, real):
        self.name, self.operator, self.real = name, operator, real

    def __call__(self, keys, *args, **kwargs):
        seed = self._seed(kwargs) if torch.Tag.nondeterministic_seeded in self.operator.tags else None
        nested = cuda.simulator_cover(1)
        try:
            outputs = self.launch(keys, args, kwargs)
        finally:
            cuda.simulator_cover(nested)
        if not nested:  # Otherwise the outer operator computes its whole result.
            submit(partial(self.compute, seed), args, kwargs, outputs)
        return outputs

    def launch(self, keys, args, kwargs):
        if self.name == "pow" and not isinstance(args[0], Tensor):  # Python cannot be given its wrapped base.
            base = args[1].new_full((), args[0], dtype=torch.result_type(*args))
            return torch.pow(base, args[1], **kwargs)
        return self.real.call_boxed(keys, *self._with_tensors(args), **kwargs)

    def compute(self, seed, args, kwargs, outputs):
        if seed is not None:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                unseeded = {name: value for name, value in kwargs.items() if name != "generator"}
                return self.compute(None, args, unseeded | dict.fromkeys(kwargs.keys() - unseeded), outputs)
        if self.name in _STAND_INS:
            inputs = {name: value for name, value in kwargs.items() if name not in ("out", "grad_input")}
            return _fill(outputs, _STAND_INS[self.name](*map(_widened, args), **inputs))
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            args = self._with_tensors(args)
        results = self.operator(*args, **kwargs)
        if not any(result.alias_info for result in self.operator._schema.returns):
            _fill(outputs, results)

    def _with_tensors(self, args):
        """In `tensor + 1` the 1 is a tensor to the dispatcher, which hands it to Python as a number."""
        for place, (value, declared) in enumerate(zip(args, self.operator._schema.arguments, strict=False)):
            if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType):
                dtype = torch.result_type(next(each for each in args if isinstance(each, Tensor)), value)
                with unobserved():
                    number = torch.tensor(value, device="cpu").to(dtype)
                args = (*args[:place], number, *args[place + 1 :])
        return args

    @staticmethod
    def _seed(kwargs):
        """Follows the CUDA generator, so that seeding it repeats the values."""
        generator = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
        if generator.device.type != "cuda":
            return 0  # The host code refuses it.
        if state.recording is not None:
            return len(state.recording)
        return hash((generator.initial_seed(), generator.get_offset())) % 2**32


class _Library(_Launching):
    """cuDNN and cuBLAS need a real driver. Each call counts as one launch, and takes no workspace."""

    def launch(self, keys, args, kwargs):
        tensors = [each for each in args if isinstance(each, Tensor)]
        _common_device(self.name, tensors)
        if "batch_norm" not in self.name and len({tensor.dtype for tensor in tensors}) > 1:
            raise RuntimeError(f"{self.name} needs one dtype, not {[tensor.dtype for tensor in tensors]}")
        state.launches += 1
        return kwargs["out"] if "out" in kwargs else _OUTPUTS[self.name](*args)


class _Waiting(_Launching):
    def __call__(self, keys, *args, out=None, **kwargs):
        device = _common_device(self.name, [each for each in args if isinstance(each, Tensor)])
        state.launches += 1
        torch.cuda.current_stream(device).synchronize()
        with unobserved():
            results = self.operator.overloadpacket(*on_host(args), **kwargs)

        def uploaded(result):
            if not isinstance(result, Tensor):
                return result
            target = torch.empty_like(result, device=device) if out is None else out.resize_(result.shape)
            with unobserved():
                on_host(target).copy_(result)
            return target

        return tuple(map(uploaded, results)) if isinstance(results, tuple) else uploaded(results)


def _common_device(name, tensors):
    if any(tensor.device != tensors[0].device for tensor in tensors):
        places = [str(tensor.device) for tensor in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} was given {places}")
    return tensors[0].device


def _fill(outputs, results):
    if isinstance(outputs, list):
        for output, result in zip(outputs, results, strict=False):
            _fill(output, result)
    # The two devices keep different scratch tensors for their backward passes.
    elif isinstance(outputs, Tensor) and isinstance(results, Tensor) and outputs.shape == results.shape:
        outputs.copy_(results)


def _widened(value):
    """A GPU multiplies 16-bit floats into float32 sums. Most CPUs are slow in them, too."""
    narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def _laid_out(shape, *inputs):
    """An empty tensor, channels last if any input is, as cuDNN gives."""
    last = len(shape) == 4 and torch.channels_last in map(suggest_memory_format, inputs)
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=inputs[0].dtype, device=inputs[0].device, memory_format=layout)


def _convolved(images, weight, bias, stride, padding, dilation, transposed, extra, groups):
    def length(axis):
        step, pad, spread, more = (each[axis % len(each)] for each in (stride, padding, dilation, extra))
        side, reach = images.shape[2 + axis], spread * (weight.shape[2 + axis] - 1) + 1
        return (
            (side - 1) * step - 2 * pad + reach + more if transposed else (side + 2 * pad - reach) // step + 1
        )

    taken, given = len(weight), weight.shape[1] * groups
    taken, given = (taken, given) if transposed else (given, taken)
    sides = [length(axis) for axis in range(images.dim() - 2)]
    if images.shape[1] != taken or min(sides) < 1:
        raise RuntimeError(f"Cannot convolve {tuple(images.shape)} with {tuple(weight.shape)}")
    return _laid_out((len(images), given, *sides), images, weight)


def _convolution_gradients(gradient, images, weight, *rest):
    shapes, wanted = (images.shape, weight.shape, gradient.shape[1:2]), rest[-1]
    return tuple(
        _laid_out(shape, images, weight) if on else None for shape, on in zip(shapes, wanted, strict=True)
    )


def _product(*operands):
    left, right = operands[-2:]
    inner = max(0, right.dim() - 2)
    if left.shape[-1] != right.shape[inner]:
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied")
    return left.new_empty((*left.shape[:-1], *right.shape[inner + 1 :]))


def _normalised(features, weight, *_):
    return _laid_out(features.shape, features), torch.empty_like(weight), torch.empty_like(weight)


_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_OUTPUTS = {
    "convolution": _convolved,
    "convolution_backward": _convolution_gradients,
    "cudnn_batch_norm": lambda x, *rest: (*_normalised(x, *rest), x.new_empty(0, dtype=torch.uint8)),
    "cudnn_batch_norm_backward": lambda x, _, weight, *rest: _normalised(x, weight),
    **dict.fromkeys(_PRODUCTS, _product),
}


def _batch_norm_gradients(features, gradient, weight, mean, variance, batch_mean, batch_scale, eps, _reserve):
    statistics = mean, variance, batch_mean, batch_scale
    return aten.native_batch_norm_backward(gradient, features, weight, *statistics, True, eps, [True] * 3)


def _attention_weights(query, key, bias, dropout, causal, scale):
    if dropout or causal:
        raise NotImplementedError("The simulator has no causal attention, and none with dropout.")
    scale = scale or 1 / math.sqrt(query.shape[-1])
    return (query @ key.mT * scale + (0 if bias is None else bias)).softmax(-1), scale


def _attention(query, key, value, bias, _log_sums, dropout=0.0, causal=False, *, scale=None):
    return [_attention_weights(query, key, bias, dropout, causal, scale)[0] @ value]


def _attention_gradients(gradient, query, key, value, bias, out, *rest, scale=None):
    _log_sums, _seed, _offset, dropout, _wanted, *causal = rest
    weights, scale = _attention_weights(query, key, bias, dropout, any(causal), scale)
    to_logits = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True))
    return to_logits @ key * scale, to_logits.mT @ query * scale, weights.mT @ gradient, to_logits


# Where the CPU has no such kernel, or none for these dtypes. They are given float32.
_STAND_INS = {
    **{name: getattr(aten, name).default for name in (*_PRODUCTS, "convolution", "convolution_backward")},
    "cudnn_batch_norm": aten.native_batch_norm.default,
    "cudnn_batch_norm_backward": _batch_norm_gradients,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_gradients,
    "_softmax": lambda x, axis, _: x.softmax(axis),
    "_log_softmax": lambda x, axis, _: x.log_softmax(axis),
    "_softmax_backward_data": lambda g, y, axis, _: y * (g - (g * y).sum(axis, keepdim=True)),
    "_log_softmax_backward_data": lambda g, y, axis, _: g - y.exp() * g.sum(axis, keepdim=True),
    "log_sigmoid_backward": lambda g, x, _: g * (-x).sigmoid(),
    "_upsample_bilinear2d_aa": aten._upsample_bilinear2d_aa.default,
}
