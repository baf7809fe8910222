import copy
import json
import threading
from functools import partial

import pytest
import torch
from torch import nn

import segrepro
from segrepro.errors import InputError
from segrepro.kernels.convolution import _winograd_cpu, plans
from segrepro.profiling import measure, timing
from segrepro.profiling.conditions import Conditions
from segrepro.protocols import Prediction

profile = partial(segrepro.profile, size=32, seconds=0.001, device="cpu", precision="float32")


@pytest.fixture(autouse=True)
def known_peak(monkeypatch):
    monkeypatch.setattr(measure, "matmul_peak", lambda hardware: 1e6)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 5, 1))


class Scripted(nn.Module):
    """A one-layer network that calls `act` with each batch."""

    def __init__(self, act):
        super().__init__()
        self.layer, self.act = nn.Conv2d(3, 2, 1), act

    def forward(self, images):
        self.act(images)
        return self.layer(images)


@pytest.fixture
def clock(monkeypatch):
    """Add to its one entry to let time pass. Each reading takes a microsecond."""
    now = [0.0]

    def read(_):
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr(timing.Stopwatch, "now", read)
    return now


def test_each_figure_follows_from_the_clock(clock):
    def take_time(images):
        clock[0] += len(images) * (0.3 if torch.is_grad_enabled() else 0.1)

    (row,) = profile(Scripted(take_time), batch_size=4, size=(16, 24), seconds=2)
    close = partial(pytest.approx, rel=1e-3)
    assert (row.status, row.size, row.classes, row.parameters) == ("ok", "16x24", 2, 8)
    assert row.gflops * 1e9 == close(2 * 16 * 24 * 3 * 2)
    assert (row.latency_ms, row.latency_p95_ms) == close((400, 400))
    assert row.samples["forward"] == close([0.4] * 5)
    assert (row.forward_images_per_second, row.file_to_mask_images_per_second) == close((10, 10))
    assert row.train_images_per_second == close(1 / 0.3)
    assert row.train_data_wait_share < 1e-3
    assert row.matmul_peak_share == close(4 * row.gflops * 1e9 / 0.4 / 1e6)
    assert row.rounds.keys() == {"forward", "file_to_mask", "train"}
    assert row.reference.keys() == row.rounds.keys()


def test_slow_data_shows_as_waiting(clock, monkeypatch):
    from segrepro.training.batches import Batches

    def slowly(*arguments, assemble=Batches._assemble):
        clock[0] += 3
        return assemble(*arguments)

    monkeypatch.setattr(Batches, "_assemble", slowly)
    (row,) = profile(Scripted(lambda _: clock.__setitem__(0, clock[0] + 1)), measure="train", seconds=10)
    assert row.train_data_wait_share == pytest.approx(0.75, rel=1e-3)
    assert row.file_to_mask_images_per_second is None


def test_compiling_is_reported_apart_and_undone(clock, monkeypatch):
    def slow_compiler(function):
        delay = [60]

        def run(*arguments):
            clock[0] += delay.pop() if delay else 0
            return function(*arguments)

        return run

    monkeypatch.setattr(torch, "compile", slow_compiler)
    model = Scripted(lambda _: clock.__setitem__(0, clock[0] + 1))
    fast, eager = profile(model, mode=["compiled", "eager"], seconds=3)
    assert (fast.forward_compile_seconds, fast.train_compile_seconds) == pytest.approx((60, 60), rel=1e-3)
    assert max(max(fast.samples[name]) for name in fast.rounds) == pytest.approx(1, rel=1e-3)
    assert (eager.forward_compile_seconds, eager.gflops) == (None, fast.gflops)


def test_a_callers_module_is_left_as_it_was():
    model = network()
    model[1].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before, threads = copy.deepcopy(model.state_dict()), threading.active_count()
    state = torch.get_rng_state()
    (row,) = profile(model, batch_size=2, workers=2)
    assert (row.status, row.model, row.classes) == ("ok", "Sequential", 5)
    assert row.train_peak_mib > row.forward_peak_mib > 2 * 5 * 32 * 32 * 4 / 2**20
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert [layer.training for layer in model] == [True, False, True, True]
    assert model[0].weight.is_contiguous() and model[0].weight.grad.all() and model[3].weight.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert threading.active_count() == threads


def test_running_out_of_memory_is_a_row_and_later_rows_go_on():
    def allocate(images):
        if len(images) == 8 or (len(images) == 4 and torch.is_grad_enabled()):
            torch.empty(2**60, dtype=torch.uint8)

    never, in_training, fine = profile(Scripted(allocate), batch_size=[8, 4, 2])
    assert (never.status, never.latency_ms, never.parameters) == ("out of memory at batch 8", None, 8)
    assert (in_training.status, in_training.notes) == (
        "out of memory at batch 4",
        ("Training ran out of memory.",),
    )
    assert in_training.latency_ms and in_training.train_images_per_second is None
    assert fine.status == "ok" and fine.train_images_per_second


def test_a_batch_too_small_for_batch_normalisation_is_a_note():
    (row,) = profile(nn.Sequential(nn.AdaptiveAvgPool2d(1), network()))
    assert (row.status, row.train_images_per_second) == ("ok", None)
    assert "raise the batch size" in row.notes[0]


def test_an_adapter_outside_torch_is_timed_and_not_counted():
    class Outside:
        def predict(self, images):
            return Prediction({"main": images.float()})

    (row,) = profile(Outside())
    assert (row.status, row.parameters, row.gflops, row.forward_peak_mib) == ("ok", None, None, None)
    assert row.file_to_mask_images_per_second


def test_oa_seg_is_split_by_stage():
    (row,) = profile("oa-seg", profile="demo", top=2)
    assert (row.status, row.weights, list(row.stage_ms)) == (
        "ok",
        "random",
        ["propose", "crop", "segment", "merge"],
    )
    stages = zip(*(row.samples[f"forward/{stage}"] for stage in row.stage_ms), strict=True)
    assert list(map(sum, stages)) == pytest.approx(row.samples["forward"], abs=1e-8)


@pytest.mark.parametrize("name", ["fcn-32s-rgbd", "fcn-32s-rgb-hha", "opn"])
def test_depth_models_and_proposers_get_the_data_that_they_need(name):
    (row,) = profile(name, profile="demo")
    assert row.status == "ok" and row.train_images_per_second
    assert (row.file_to_mask_images_per_second is None) == (name == "opn")


def test_a_dataset_gives_the_images_and_classes_at_the_rows_size():
    shapes = set()
    model = Scripted(lambda images: shapes.add(tuple(images.shape)))
    model.layer = nn.Conv2d(3, 5, 1)
    (row,) = profile(model, dataset="demo-objects", batch_size=3)
    assert (row.status, shapes) == ("ok", {(3, 3, 32, 32)})
    assert "demo-objects/val" in row.data


def test_a_trace_holds_the_models_operators(tmp_path):
    profile(network(), trace=tmp_path, measure="forward")
    trace = json.loads((tmp_path / "Sequential-b1-32x32-float32-eager-forward.json").read_text())
    assert "aten::conv2d" in {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize(
    ("size", "sizes"),
    [(64, [(64, 64)]), ((48, 64), [(48, 64)]), ([48, 64], [(48, 48), (64, 64)]), (" 48 × 64", [(48, 64)])],
)
def test_ways_to_give_sizes(size, sizes):
    assert list(Conditions(size=size).size) == sizes


def test_auto_is_not_measured_twice():
    assert len(list(Conditions(precision=["auto", "float32"], batch_size=[1, 1, 2]).cases("float32"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"size": "big"}, "HEIGHTxWIDTH"),
        ({"size": 10**6}, "pixels at most"),
        ({"seconds": float("nan")}, "seconds"),
        ({"batchsize": 2}, 'Did you mean "batch_size"'),
        ({"classes": 0}, "classes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        profile(network(), **options)


@pytest.mark.cuda
def test_every_measure_runs_on_a_gpu():
    rows = profile("fcn-plus", profile="demo", device="cuda", precision="auto", mode=["eager", "compiled"])
    for row in rows:
        assert (row.status, row.device) == ("ok", torch.cuda.get_device_name())
        assert row.train_peak_mib > row.forward_peak_mib > row.size_mib
        assert row.file_to_mask_images_per_second


@pytest.mark.skipif(not plans.IS_X86, reason="Winograd's kernel is chosen on x86 alone")
def test_a_row_names_its_path_and_counts_the_direct_convolution(monkeypatch):
    calls, kernel = [], _winograd_cpu.convolve
    monkeypatch.setattr(_winograd_cpu, "convolve", lambda *arguments: calls.append(1) or kernel(*arguments))
    wide = nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 64, 3, padding=1))
    (stock,) = profile(wide, mode="stock", measure="forward")
    assert not calls
    (eager,) = profile(wide, measure="forward")
    assert calls
    assert (stock.path, eager.path) == ("stock", "fast")
    assert stock.gflops == eager.gflops == pytest.approx(2 * 32 * 32 * (3 * 128 + 9 * 128 * 64) / 1e9)
