import pytest
import torch
from torch import nn

from segrepro.networks.layers import Convolution, Scorer, steer_convolutions


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "padding", "dilation"),
    [(256, 512, 3, 2, 2), (128, 256, 7, 0, 1), (1024, 1024, 1, 0, 1), (4, 4, 7, 12, 4), (4, 4, 3, 1, 1)],
)
def test_each_path_of_a_convolution_matches_torch(inputs, outputs, kernel, padding, dilation):
    torch.manual_seed(0)
    layer = Convolution(inputs, outputs, kernel, padding=padding, dilation=dilation)
    features = torch.randn(2, inputs, 7, 9, requires_grad=True)
    ours, plain = layer(features), nn.Conv2d.forward(layer, features)
    upstream, leaves = torch.randn_like(plain), (features, layer.weight, layer.bias)
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, leaves, upstream)),
        (plain, *torch.autograd.grad(plain, leaves, upstream)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_only_plain_square_convolutions_are_steered():
    others = [
        {"stride": 2},
        {"groups": 2},
        {"padding": "same"},
        {"padding": (0, 1)},
        {"padding_mode": "reflect"},
    ]
    network = nn.Sequential(*(nn.Conv2d(4, 4, 3, **options) for options in [{}, *others]))
    steer_convolutions(network)
    assert [type(layer) for layer in network] == [Convolution] + [nn.Conv2d] * len(others)


def test_scores_keep_their_digits_under_autocast():
    scorer = Scorer(1, 2)
    scorer.weight.data = torch.tensor([20.0, 20.01]).view(2, 1, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        scores = scorer(torch.ones(1, 1, 1, 1, dtype=torch.bfloat16))
    assert scores.flatten().tolist() == pytest.approx([20.0, 20.01])
