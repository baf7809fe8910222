"""Attention and int8 linear layers, against torch's own operators in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.hardware import Hardware
from segrepro.kernels.attention import attention
from segrepro.kernels.fast_path import forward_pass
from segrepro.kernels.int8 import int8_linear

INT8 = Hardware.choose("cpu", "int8")


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "scale"), [(129, 129, 64, None), (128, 143, 32, 0.7), (161, 128, 80, 3.0)]
)
def test_attention(queries, keys, depth, scale):
    query = torch.randn(2, 2, queries, depth)
    key, value = torch.randn(2, keys, 2, 2, depth).permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), scale=scale)
    torch.testing.assert_close(attention(query, key, value, scale=scale), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
def test_attention_has_the_layout_of_its_query_so_that_views_work(order):
    tokens = torch.empty_permuted((2, 3, 128, 32), order).normal_()
    found = attention(tokens, tokens, tokens)
    assert found.stride() == tokens.stride()
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*[tokens] * 3), atol=1e-4, rtol=0)


def test_attention_leaves_other_calls_to_torch():
    tokens = torch.randn(1, 2, 128, 32)
    assert attention(tokens, tokens, tokens) is not None
    for options in ({"is_causal": True}, {"dropout_p": 0.1}, {"attn_mask": torch.ones(128, 128)}):
        assert attention(tokens, tokens, tokens, **options) is None
    assert attention(tokens, tokens[:, :1], tokens[:, :1], enable_gqa=True) is None
    assert attention(tokens.clone().requires_grad_(), tokens, tokens) is None
    with torch.autocast("cpu"):
        assert attention(tokens, tokens, tokens) is None


@pytest.mark.parametrize(("channels", "bias"), [(64, True), (37, False)])
def test_int8_is_the_product_of_the_rounded_operands(channels, bias):
    layer, tokens = nn.Linear(channels, 21, bias).requires_grad_(False), torch.randn(2, 150, channels)
    layer.weight[0], tokens[0, 0], tokens[0, 1, 1:] = 1, 3, 9  # flat, and as large as bytes can make a sum
    low, high = tokens.double().aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 255).clamp(min=1e-30)
    scale = layer.weight.abs().amax(1, keepdim=True) / 63
    weight = ((layer.weight / scale).round() * scale).double()
    expected = F.linear(((tokens - low) / step).round() * step + low, weight) + (layer.bias if bias else 0)
    found = int8_linear(tokens, layer.weight, layer.bias)
    assert ((found - expected).abs() < 1e-4).all(-1).float().mean() > 0.98  # a tie may round either way
    assert 0 < (found - layer(tokens)).norm() < 0.02 * found.norm()
    tokens[1, 2, 3] = torch.nan
    assert int8_linear(tokens, layer.weight, layer.bias).isnan().any(-1).nonzero().tolist() == [[1, 2]]


def test_int8_follows_new_weights_and_spares_layers_that_train():
    frozen, trained, tokens = nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 32), torch.randn(4, 32)
    for change in (
        lambda: None,
        lambda: frozen.load_state_dict(trained.state_dict()),
        frozen.weight.data.neg_,
    ):
        change()
        with torch.no_grad(), forward_pass(INT8):
            rounded, exact = frozen(tokens), trained(tokens)
        assert 0 < (rounded - frozen(tokens)).norm() < 0.03 * rounded.norm()
        assert torch.equal(exact, trained(tokens))


def test_int8_is_refused_where_it_would_change_nothing():
    with pytest.raises(InputError, match="this model has none"):
        INT8.place(nn.Sequential(nn.Conv2d(3, 3, 1).requires_grad_(False), nn.Linear(3, 3)))
