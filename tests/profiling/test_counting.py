import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from segrepro.hardware import Hardware
from segrepro.out_of_memory import is_out_of_memory
from segrepro.profiling import memory, peak
from segrepro.profiling.flops import count_flops
from segrepro.profiling.size import MIB, size_of

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_flops_match_a_hand_count(device):
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
        nn.ConvTranspose2d(8, 4, 4, stride=2, padding=1),
        nn.Flatten(),
        nn.Linear(4 * 16 * 16, 5),
    ).to(device)
    images = torch.rand(2, 3, 16, 16, device=device)
    multiply_adds = 16 * 16 * 8 * 3 * 9 + 8 * 8 * 8 * 2 * 9 + 8 * 8 * 8 * 4 * 16 + 1024 * 5
    flops = count_flops(lambda: network(images))
    assert flops.total == 2 * 2 * multiply_adds
    assert flops.uncounted == ("max_pool2d_with_indices", "relu")


def test_fused_attention_counts_as_its_two_products():
    query, key = torch.rand(2, 3, 10, 8), torch.rand(2, 3, 6, 8)
    flops = count_flops(lambda: F.scaled_dot_product_attention(query, key, key))
    assert (flops.total, flops.uncounted) == (2 * (2 * 2 * 3 * 10 * 6 * 8), ())


def test_size_counts_a_shared_layer_once_and_as_float32():
    layer = nn.Linear(512, 512, bias=False).half()
    size = size_of(nn.Sequential(layer, layer))
    assert (size.parameters, size.size_mib) == (512 * 512, 1.0)


@pytest.mark.parametrize("device", DEVICES)
def test_peak_memory_is_what_is_alive_at_once_whatever_ran_before(device, capfd):
    def work(mib):
        first = torch.empty(mib * MIB, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty_like(first)

    held = torch.empty(8 * MIB, dtype=torch.uint8, device=device)
    assert memory.peak_bytes_added(lambda: work(16), held.device) == 32 * MIB
    assert memory.peak_bytes_added(lambda: work(1), held.device) == 2 * MIB
    assert memory.bytes_held([held, held[:10]]) == 8 * MIB
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux grants memory that it lacks")
def test_more_memory_than_is_available_is_refused_and_the_limit_is_lifted(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 200 * MIB)
    with pytest.raises(RuntimeError) as refusal, memory.within_available_memory(CPU):
        torch.empty(1024 * MIB, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value)
    assert not is_out_of_memory(RuntimeError("shapes do not match"))
    assert len(torch.empty(1024 * MIB, dtype=torch.uint8)) == 1024 * MIB


def test_the_peak_is_the_best_rate_of_any_size_and_form(monkeypatch):
    seconds = iter([0.001] * 12 + [0.05] * 6 + [0.004] * 5 + [0.002])
    monkeypatch.setattr(peak, "time_once", lambda work, watch: next(seconds))
    assert peak._measured.__wrapped__(Hardware(CPU, "float32"), 1) == 2 * 512**3 / 0.002
