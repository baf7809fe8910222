from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from segrepro.hardware import Hardware
from segrepro.kernels import _convolution_forms, _winograd
from segrepro.kernels.fast_path import forward_pass

CPU = Hardware(torch.device("cpu"), "float32", fast_path=True)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Lists the calls of Winograd's kernel, which small layers take too."""
    calls, kernel = [], _winograd.convolve
    monkeypatch.setattr(_winograd, "convolve", lambda *arguments: calls.append(1) or kernel(*arguments))
    for name in ("_LEAST_GAIN", "_LEAST_PRODUCTS", "_LEAST_NARROW_PRODUCTS"):
        monkeypatch.setattr(_convolution_forms, name, 0.001)
    monkeypatch.setattr(_convolution_forms, "_SUITABLE_PROCESSOR", True)
    torch.manual_seed(0)
    return calls


def maps(channels=16, height=7, width=9):
    return torch.randn(2, channels, height, width).contiguous(memory_format=torch.channels_last)


def assert_matches_torch(layer, features):
    features.requires_grad_()
    with forward_pass(CPU):
        ours = layer(features)
    plain = layer(features)
    upstream, leaves = torch.randn_like(plain), (features, *layer.parameters())
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, leaves, upstream)),
        (plain, *torch.autograd.grad(plain, leaves, upstream)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "options", "fast"),
    [
        (nn.Conv2d, {}, True),
        (nn.Conv2d, {"padding": "same", "dilation": 2, "bias": False}, True),
        (nn.Conv2d, {"padding": (0, 1)}, True),
        (nn.Conv2d, {"padding": 1, "padding_mode": "reflect"}, True),
        (nn.ConvTranspose2d, {"padding": 1}, True),
        (nn.ConvTranspose2d, {"dilation": 2, "output_padding": 1}, False),
        (nn.ConvTranspose2d, {"stride": 2}, False),
        (nn.Conv2d, {"stride": 2}, False),
        (nn.Conv2d, {"groups": 2}, False),
        (nn.Conv2d, {"dilation": (1, 2)}, False),
        (nn.Conv2d, {"kernel_size": (3, 1)}, False),
        (nn.Conv2d, {"out_channels": 21}, False),
    ],
)
def test_each_kind_of_layer_matches_torch(kernel_calls, kind, options, fast):
    assert_matches_torch(kind(**{"in_channels": 16, "out_channels": 32, "kernel_size": 3} | options), maps())
    assert bool(kernel_calls) == fast


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "padding", "dilation"),
    [(250, 512, 3, 2, 2), (128, 256, 7, 0, 1), (1024, 1024, 1, 0, 1), (4, 4, 7, 12, 4)],
)
def test_each_detour_matches_torch(inputs, outputs, kernel, padding, dilation):
    torch.manual_seed(0)
    assert_matches_torch(nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation), maps(inputs))


def test_other_precisions_devices_and_layouts_stay_with_torch(kernel_calls):
    layer = nn.Conv2d(16, 16, 3)
    with forward_pass(replace(CPU, precision="bfloat16")):
        assert layer(maps()).dtype == torch.bfloat16
    with forward_pass(CPU):
        assert layer(maps().contiguous()).is_contiguous()
        assert layer(maps()[0]).shape == (16, 5, 7)
        assert layer(maps()[:0]).shape == (0, 16, 5, 7)
        assert layer.double()(maps().double()).dtype == torch.float64
        assert layer.to("meta", torch.float32)(maps().to("meta")).is_meta
    assert not kernel_calls


@pytest.mark.parametrize(("features", "message"), [(maps(32), "channels"), (maps(16, 2, 2), "Kernel size")])
def test_torch_still_refuses_a_bad_call(kernel_calls, features, message):
    with forward_pass(CPU), pytest.raises(RuntimeError, match=message):
        nn.Conv2d(16, 16, 3)(features)


def test_the_environment_turns_it_off(kernel_calls, monkeypatch):
    monkeypatch.setenv("SEGREPRO_FAST_PATH", "0")
    with forward_pass(Hardware.choose("cpu", "float32")):
        nn.Conv2d(16, 16, 3)(maps())
    assert not kernel_calls


def test_flops_are_those_of_the_direct_convolution(kernel_calls):
    with FlopCounterMode(display=False) as counter:
        with forward_pass(CPU):
            loss = nn.Conv2d(16, 32, 3)(maps()).sum()
        loss.backward()
    assert counter.get_total_flops() == 2 * (2 * 2 * 5 * 7 * 9 * 16 * 32)


def test_a_compiled_module_is_traced_whole(kernel_calls):
    layer, features = nn.Conv2d(16, 16, 3), maps()
    with forward_pass(CPU):
        result = torch.compile(layer, backend="eager", fullgraph=True)(features)
    torch.testing.assert_close(result, layer(features))
