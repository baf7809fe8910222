import copy
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from segrepro.hardware import Hardware
from segrepro.kernels import _lanes
from segrepro.kernels.convolution import _winograd_cpu, choice, fusion, plans
from segrepro.kernels.fast_path import ForwardPasses, forward_pass

CPU = Hardware(torch.device("cpu"), "float32", fast_path=True)


@pytest.fixture(autouse=True)
def no_earlier_plans(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})


@pytest.fixture
def kernel_calls(monkeypatch):
    """Lists the calls of Winograd's kernel, which small layers take too."""
    calls, kernel = [], _winograd_cpu.convolve
    monkeypatch.setattr(_winograd_cpu, "convolve", lambda *arguments: calls.append(1) or kernel(*arguments))
    for name in ("_LEAST_GAIN", "_LEAST_LEARNING_PRODUCTS", "_LEAST_PRODUCTS", "_LEAST_NARROW_PRODUCTS"):
        monkeypatch.setattr(choice, name, 0.001)
    monkeypatch.setattr(plans, "IS_X86", True)
    for name in ("_LEAST_VALUES", "_LEAST_WINOGRAD_VALUES"):
        monkeypatch.setattr(fusion, name, 0)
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
def test_each_detour_matches_torch(inputs, outputs, kernel, padding, dilation, monkeypatch):
    monkeypatch.setattr(plans, "IS_X86", False)
    torch.manual_seed(0)
    assert_matches_torch(nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation), maps(inputs))


def test_a_call_with_keywords_and_lists_is_read_too(kernel_calls):
    features, weight = maps(), torch.randn(16, 16, 3, 3)
    with forward_pass(CPU):
        found = F.conv2d(features, weight=weight, padding=[1, 2]), F.conv2d(features, weight, None, 1, [1, 2])
    torch.testing.assert_close(found, (F.conv2d(features, weight, padding=(1, 2)),) * 2, atol=1e-4, rtol=1e-4)
    assert len(kernel_calls) == 2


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


def test_a_kernel_runs_where_it_cannot_be_cached():
    without_a_file = eval("lambda x: x + 1")
    assert _lanes.kernel(without_a_file)(1) == 2
    assert _winograd_cpu.convolve.stats.cache_path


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


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_gradients(kernel_calls, reentrant):
    block = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    features = maps().requires_grad_()
    with forward_pass(CPU):
        loss = checkpoint(block, features, use_reentrant=reentrant).square().sum()
    loss.backward()
    (expected,) = torch.autograd.grad(block(features).square().sum(), features)
    torch.testing.assert_close(features.grad, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("inputs", "outputs", "kernel"), [(256, 512, 3), (4, 4, 9)])
def test_a_checkpointed_layer_takes_no_detour(inputs, outputs, kernel, monkeypatch):
    monkeypatch.setattr(plans, "IS_X86", False)
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    block = Block(lambda block, x: checkpoint(layer, x, use_reentrant=False))
    block.conv, block.norm = layer, None
    assert_matches_torch(block, maps(inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_forward_derivative_is_kept(kernel_calls):
    layer, features, tangent = nn.Conv2d(16, 16, 3, bias=False).requires_grad_(False), maps(), maps()
    with forward_pass(CPU), forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(features, tangent))).tangent
    torch.testing.assert_close(found, layer(tangent))


def test_shapes_that_gain_nothing_are_no_longer_looked_at():
    passes, layer, looked = ForwardPasses(CPU), nn.Conv2d(128, 128, 3), []
    for side in (4, 32, 4, 32):
        with passes(side):
            layer(features := maps(128, side, side))
            looked.append(torch.overrides.has_torch_function([features]))
    assert looked == [True, True, False, plans.IS_X86]


class Block(nn.Module):
    """A convolution and a normalisation, which `body` joins in its own way."""

    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), body

    def forward(self, x):
        return self.body(self, x)


def frozen(network):
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(values, 0.5, 1)
    return CPU.place(network.eval().requires_grad_(False))


def infer(network, features, mode=torch.inference_mode):
    with mode(), forward_pass(CPU):
        return network(features.clone())


def assert_infers_as_torch(network, features, mode=torch.inference_mode):
    first, second = (infer(network, features, mode) for _ in range(2))
    torch.testing.assert_close(first, network(features.clone()), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(second, first, atol=0, rtol=0, check_stride=True)


def residual(block, x):
    y = block.norm(block.conv(x))
    y += x
    return y.relu_()


def keeps_every_step(block, x):
    y = block.conv(x)
    z = block.norm(y)
    return y, z, F.relu(z)


def changes_its_input(block, x):
    y = block.norm(block.conv(x))
    x.zero_()
    return y.relu()


BODIES = {
    "residual": residual,
    "residual first": lambda block, x: torch.relu(x + block.norm(block.conv(x))),
    "added onto the input": lambda block, x: x.add_(block.norm(block.conv(x))).relu(),
    "a broadcast sum": lambda block, x: (block.conv(x) + x[:, :, :1]).relu(),
    "a scaled sum": lambda block, x: torch.add(block.conv(x), x, alpha=2).relu(),
    "added to itself": lambda block, x: block.norm(y := block.conv(x)) + y,
    "normalised after ReLU": lambda block, x: block.norm(F.relu(block.conv(x), inplace=True)),
    "a shared layer": lambda block, x: block.conv(block.norm(block.conv(x)).relu()).tanh(),
    "batch statistics": lambda block, x: F.batch_norm(block.conv(x), None, None, training=True).relu(),
    "keeps every step": keeps_every_step,
    "changes its input": changes_its_input,
}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("body", BODIES)
def test_fused_steps_match_torch_and_repeat_to_the_bit(kernel_calls, body, stride, mode):
    block = frozen(Block(BODIES[body]))
    if stride == 2:  # Torch convolves, and the size stays.
        block.conv.stride, block.conv.padding = (2, 2), (4, 5)
    assert_infers_as_torch(block, maps(), mode)


@pytest.mark.parametrize("body", BODIES)
def test_a_model_may_stop_doing_what_it_did(kernel_calls, body):
    block, features = frozen(Block(residual)), maps()
    infer(block, features)
    block.body = BODIES[body]
    assert_infers_as_torch(block, features)


def test_the_second_pass_runs_a_residual_block_as_one_kernel(kernel_calls, monkeypatch):
    monkeypatch.setattr(torch.jit, "last_executed_optimized_graph", lambda: None)  # Other tests run scripts.
    block = frozen(Block(residual))
    infer(block, maps())
    with torch.profiler.profile() as profiler:
        infer(block, maps())
    assert len(kernel_calls) == 2
    assert not {event.name for event in profiler.events()} & {"aten::batch_norm", "aten::add_", "aten::relu_"}


def test_a_hook_sees_the_convolution_alone(kernel_calls):
    block, features, seen = frozen(Block(residual)), maps(), []
    infer(block, features)
    expected = block.conv(features)
    block.conv.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    infer(block, features)
    torch.testing.assert_close(seen[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_that_goes_round_python_gets_values(kernel_calls):
    scripted = torch.jit.script(nn.Tanh())
    block = frozen(Block(lambda block, x: scripted(block.conv(scripted(block.norm(block.conv(x)))))))
    assert_infers_as_torch(block, maps())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda layer: torch.jit.trace(layer, maps()),
        lambda layer: torch.compile(layer, backend="eager"),
    ],
    ids=["scripted", "traced", "compiled"],
)
def test_a_branch_that_goes_round_python_gets_values(kernel_calls, convert):
    branch = convert(nn.Tanh())
    block = frozen(Block(lambda block, x: (y := block.norm(block.conv(x))) + branch(y)))
    for _ in range(2):
        assert_infers_as_torch(block, maps())


class Reversed(torch.autograd.Function):
    """Calls a function, and reverses the gradient of the same shape."""

    @staticmethod
    def forward(ctx, function, features, leaf):
        return function(features)

    @staticmethod
    def backward(ctx, upstream):
        return None, None, -upstream


@pytest.mark.parametrize(
    "body",
    [
        lambda block, x, leaf: block.norm(Reversed.apply(block.conv, x, leaf)).relu(),
        lambda block, x, leaf: Reversed.apply(block.norm, block.conv(x), leaf).relu(),
    ],
    ids=["around the convolution", "around a later step"],
)
def test_a_custom_function_keeps_its_gradient(kernel_calls, body):
    features, leaf = maps(), maps().requires_grad_()
    block = frozen(Block(lambda block, x: body(block, x, leaf)))
    expected = torch.autograd.grad(block(features).square().sum(), leaf)
    for _ in range(2):
        found = torch.autograd.grad(infer(block, features, torch.enable_grad).square().sum(), leaf)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        infer(block, features, torch.no_grad)


def test_changed_weights_take_effect_at_once(kernel_calls):
    block, features = frozen(Block(residual)), maps()
    assert_infers_as_torch(block, features)
    block.conv.weight.data.mul_(2)
    block.norm.running_mean.numpy()[:] = -1
    assert_infers_as_torch(block, features)
    block.load_state_dict(frozen(Block(residual)).state_dict())
    assert_infers_as_torch(block, features)


def test_a_normalisation_that_learns_gets_its_gradient(kernel_calls):
    block = frozen(Block(lambda block, x: block.norm(block.conv(x)).relu()))
    infer(block, maps())
    block.norm.requires_grad_()
    with forward_pass(CPU):
        result = block(features := maps())
    found, expected = (
        torch.autograd.grad(each.sum(), block.norm.weight) for each in (result, block(features))
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [torchvision.models.resnet18, lambda: timm.create_model("regnety_002")],
    ids=["torchvision", "timm"],
)
def test_a_library_model_agrees_and_is_left_as_it_was(kernel_calls, build):
    network = frozen(build())
    before = copy.deepcopy(network)
    found, expected = [infer(network, features := maps(3, 33, 47)) for _ in range(2)][1], before(features)
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
    torch.testing.assert_close(network.state_dict(), before.state_dict(), atol=0, rtol=0)
    for layer, earlier in zip(network.modules(), before.modules(), strict=True):
        assert (type(layer), vars(layer).keys()) == (type(earlier), vars(earlier).keys())
