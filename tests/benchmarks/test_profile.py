"""The profiler against timing loops that share none of its code."""

import statistics
import time

import pytest
import torch

import segrepro
from catalog_models import build_model
from segrepro.hardware import PRECISIONS, Hardware
from segrepro.profiling.peak import matmul_peak

BATCH, SIDE, SECONDS, ROUNDS = 4, 224, 1.0, 5


def calls_a_second(work, hardware):
    for _ in range(2):
        work()
    hardware.synchronise()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        work()
        hardware.synchronise()
        calls += 1
    return calls / (time.perf_counter() - start)


@pytest.mark.parametrize(("name", "form"), [("fcn-8s", "demo"), ("holistic-fcn-plus", "quick")])
def test_throughput_agrees_with_a_plain_loop(benchmark, name, form):
    hardware = Hardware.choose()
    model = hardware.place(build_model(name, form)).eval()
    images = torch.randint(256, (BATCH, SIDE, SIDE, 3), dtype=torch.uint8, device=hardware.device)
    ratios = []

    def predict():
        with torch.inference_mode(), hardware.autocast():
            model.predict(images.permute(0, 3, 1, 2))

    def both():
        (row,) = segrepro.profile(model, batch_size=BATCH, size=SIDE, seconds=SECONDS, measure="forward")
        ratios.append(row.forward_images_per_second / (BATCH * calls_a_second(predict, hardware)))

    benchmark.pedantic(both, rounds=ROUNDS)
    benchmark.extra_info.update(hardware=hardware.name, profiled_over_plain_loop=ratios)
    assert statistics.median(ratios) == pytest.approx(1, abs=0.1)


def test_a_plain_product_does_not_beat_the_measured_peak(benchmark):
    hardware = Hardware.choose()
    side = 4096 if hardware.device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=hardware.device, dtype=PRECISIONS[hardware.precision])
    peak = benchmark.pedantic(matmul_peak, (hardware,), rounds=1)
    share = 2 * side**3 * calls_a_second(lambda: matrix @ matrix, hardware) / peak
    benchmark.extra_info.update(hardware=hardware.name, peak_gflops=peak / 1e9, plain_share=share)
    assert 0.25 < share < 1.1
