"""The simulated GPU computes what a CPU does, and refuses what CUDA refuses."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.simulator


class Attention(nn.Module):
    def forward(self, features):
        tokens = features.flatten(2)[:, None, :, :8].contiguous()
        return F.scaled_dot_product_attention(tokens, tokens.flip(2), tokens.square())


def test_a_network_has_the_cpus_values_and_gradients():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.ConvTranspose2d(4, 6, 2, 2, groups=2),
    )
    plain = nn.Sequential(*layers, Attention(), nn.Linear(8, 5), nn.LogSoftmax(-1), nn.LogSigmoid())
    placed, images = copy.deepcopy(plain).cuda(), torch.randn(2, 3, 9, 8)
    found, expected = placed(images.cuda()), plain(images)
    for output in (found, expected):
        (2 * output + 1).square().mean().backward()
    assert_close(found.cpu(), expected)
    assert_close(placed.state_dict(), plain.state_dict(), check_device=False)
    assert_close([p.grad.cpu() for p in placed.parameters()], [p.grad for p in plain.parameters()])


def test_seeding_repeats_random_values():
    def draws():
        torch.cuda.manual_seed(3)
        return [torch.rand(9, device="cuda").tolist() for _ in range(2)]

    first, second = draws()
    assert first != second
    assert draws() == [first, second]


@pytest.mark.parametrize(
    ("mistake", "refusal"),
    [
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x @ torch.ones(4, 4), "same device"),
        (lambda x: x @ x.half(), "dtype"),
        (lambda x: x.numpy(), "convert"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (
            lambda x: F.interpolate(x.byte()[None, None], 2, mode="bilinear", antialias=True),
            "not implemented",
        ),
        (lambda x: x.new_empty(2**36), "out of memory"),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake, refusal):
    with pytest.raises((RuntimeError, TypeError), match=refusal):
        mistake(torch.ones(4, 4, device="cuda"))


def test_it_counts_launches_and_waits(simulator):
    values = torch.arange(4, device="cuda")
    launches, waits = simulator.launches, simulator.waits
    doubled = values * 2
    assert (simulator.launches - launches, simulator.waits - waits) == (1, 0)
    assert doubled[doubled > 2].sum().item() == 10
    assert simulator.waits - waits == 2


def test_a_graph_computes_when_it_is_replayed():
    values, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.mul_(2)
    assert values.tolist() == [1, 1, 1]
    graph.replay()
    graph.replay()
    assert values.tolist() == [4, 4, 4]
