"""The GPU's training path, driven on a CPU through a backend that needs no compiler."""

import copy
import platform
import resource
from collections import Counter

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from catalog_models import build_model, random_batch, with_random_scorers
from segrepro.catalog.definitions import Recipe
from segrepro.hardware import Hardware
from segrepro.protocols import Batch
from segrepro.training import compiled, trainer
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Sampler, hold_out
from segrepro.training.trainer import ENDLESS, Trainer
from small_training import Small, make_dataset, open_split, seeded

CPU = Hardware.choose("cpu", "float32")
RECIPE = Recipe(optimizer="sgd", lr=0.01, steps=1000, weight_average=0.5)
ADAPTERS = ["holistic-fcn-plus", "fcn-8s", "dilatednet", "deeplab-largefov", "light-dcnn", "deconvnet"]
SOON = 2


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(compiled, "WATCHED_STEPS", SOON)
    monkeypatch.setattr(compiled, "STEPS_TO_REPAY_COMPILING", 10)
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(soon, monkeypatch):
    """Makes a CPU compile as a GPU does, and collects the forward and backward graphs."""
    found = []

    def keep(graph, _inputs):
        found.append(graph)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(trainer, "_COMPILING_DEVICE", "cpu")
    monkeypatch.setattr(compiled, "_OPTIONS", {"backend": aot_autograd(fw_compiler=keep)})
    return found


def square_batch(side, device="cpu"):
    batch = random_batch("fcn-plus", (side, side))
    return Batch(batch.images.to(device), batch.labels.clamp(max=2).to(device))


def trained(model, sides, steps=1000, recipe=RECIPE, hardware=CPU):
    learner = Trainer(model, recipe, hardware, steps)
    losses = [learner.step(square_batch(side, hardware.device), step) for step, side in enumerate(sides)]
    return torch.stack(losses), learner.state()


@pytest.mark.parametrize(
    ("counts", "steps", "chosen"),
    [
        ([100], 4_000, 1),
        ([100], 3_999, 0),
        ([14, 14, 14, 14, 14, 15, 15], 143_000, 7),
        ([14, 14, 14, 14, 14, 15, 15], 27_000, 0),
        ([90, 5, 5], 10_000, 1),
        ([10] * 10, 10**6, 8),
        ([2] * 50, 10**7, 0),
    ],
)
def test_only_shapes_that_repay_it_are_compiled(counts, steps, chosen):
    assert compiled.shapes_worth_compiling(Counter(dict(enumerate(counts))), steps) == set(range(chosen))


def test_compiling_changes_nothing_and_leaves_new_shapes_eager(graphs):
    sides = [8, 12, 8, 16, 12, 8]
    expected = trained(seeded(), sides, steps=15)
    assert not graphs
    torch.testing.assert_close(trained(seeded(), sides), expected)
    assert len(graphs) == 4


def test_a_sum_of_losses_compiles_and_still_names_its_terms(graphs):
    recipe = Recipe(lr=0.01, steps=1000, loss="dice + focal + ohem")
    learner = Trainer(seeded(), recipe, CPU, 1000)
    for step in range(SOON + 2):
        loss = learner.step(square_batch(16), step)
        assert len(learner.named_losses) == 3
        torch.testing.assert_close(sum(learner.named_losses.values()), loss)
    assert len(graphs) == 2


def test_photographs_of_many_sizes_are_padded_to_a_few():
    photos = [(375, 500)] * 5 + [(333, 500), (334, 500), (500, 375), (500, 333), (281, 500)]
    scales = (0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3)
    seen = Counter((round(h * scale), round(w * scale)) for h, w in photos for scale in scales)
    assert not compiled.shapes_worth_compiling(seen, 300_000)
    shapes = compiled.shapes_to_pad_to(seen, 300_000)
    held = [
        (h, w)
        for h, w in seen.elements()
        if any(h <= y and w <= x and y * x <= 1.5 * h * w for y, x in shapes)
    ]
    assert len(shapes) <= 8
    assert len(held) >= 0.8 * seen.total()
    assert not compiled.shapes_to_pad_to(seen, 10_000)


class Pointwise(Small):
    """No pixel sees another, so padding can change nothing."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)


@pytest.mark.parametrize(
    ("kind", "allowed", "shapes"), [(Pointwise, True, [(32, 32)]), (Pointwise, False, []), (Small, True, [])]
)
def test_padding_adds_only_void_and_never_enters_batch_statistics(graphs, kind, allowed, shapes):
    sides, recipe = [28, 30, 29, 31, 9], RECIPE.model_copy(update={"pad_to_compile": allowed})
    learner = Trainer(seeded(kind), recipe, CPU, 16)
    losses = [learner.step(square_batch(side), step) for step, side in enumerate(sides)]
    assert (learner.padded_to, len(graphs)) == (shapes, 2 * len(shapes))
    resumed = Trainer(seeded(kind), recipe, CPU, 16)
    resumed.restore(learner.state())
    assert resumed.padded_to == shapes
    plain = Trainer(seeded(kind), recipe.model_copy(update={"max_steps": 5}), CPU, 16)
    torch.testing.assert_close(
        losses, [plain.step(square_batch(side), step) for step, side in enumerate(sides)]
    )


class Proposing(Small):
    def propose(self, images):
        return []


@pytest.mark.parametrize(
    ("kind", "steps", "limit"), [(Proposing, 1000, None), (Small, ENDLESS, None), (Small, 1000, 5)]
)
def test_a_proposer_a_timed_run_and_one_cut_short_stay_eager(graphs, kind, steps, limit):
    trained(seeded(kind), [8] * 3, steps, RECIPE.model_copy(update={"max_steps": limit}))
    assert not graphs


@pytest.mark.parametrize("broken", ["fw_compiler", "bw_compiler"])
def test_a_failed_compilation_costs_only_a_notice(graphs, monkeypatch, capsys, broken):
    def fail(_graph, _inputs):
        raise RuntimeError("no C compiler")

    compilers = {"fw_compiler": lambda graph, _inputs: make_boxed_func(graph.forward), broken: fail}
    monkeypatch.setattr(compiled, "_OPTIONS", {"backend": aot_autograd(**compilers)})
    recipe = RECIPE.model_copy(update={"weight_average": 0.0})
    expected, found = (trained(seeded(), [8] * 4, steps, recipe) for steps in (9, 1000))
    for _, state in (expected, found):
        del state["model/trunk.1.num_batches_tracked"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert capsys.readouterr().err.count("Training goes on without it") == 1


def test_cudnn_autotunes_only_while_shapes_repeat():
    def flags(sides, steps):
        compiler, seen = compiled.Compiler(None, steps), []
        for step, side in enumerate(sides):
            batch = random_batch("fcn-plus", (side, side))
            compiler.watch(batch, step)
            compiler.run(batch, lambda *_: seen.append(torch.backends.cudnn.benchmark))
        return seen

    assert flags([4, 5] * 6, 1000) == [True] * 12
    assert flags(range(4, 14), 1000) == [True] * 8 + [False] * 2
    assert flags([4] * 3, 100) == [False] * 3
    assert not torch.backends.cudnn.benchmark


@pytest.mark.slow
@pytest.mark.parametrize("name", ["holistic-fcn-plus", "fcn-8s", "light-dcnn"])
def test_a_network_is_one_graph_with_the_eager_gradients(graphs, name):
    """In bfloat16, where the scorers must stay in float32 in both directions."""
    model, mixed = with_random_scorers(build_model(name)), Hardware.choose("cpu", "bfloat16")
    recipe = RECIPE.model_copy(update={"lr": 1e-12})
    expected = trained(copy.deepcopy(model), [75] * SOON, 9, recipe, mixed)
    torch.testing.assert_close(trained(model, [75] * SOON, 1000, recipe, mixed), expected)
    assert len(graphs) == 2


class Waits(TorchDispatchMode):
    """Collects the operators whose result, or its shape, the host must read from the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_, torch.ops.aten.index_put):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.found.append(func)
        return func(*args, **(kwargs or {}))


def test_the_watch_for_waiting_sees_it():
    values = torch.arange(3)
    with Waits() as waits:
        values[values.sum().item() - 2], values[values > 0], values.nonzero()
    assert len(waits.found) == 3


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_nothing_from_pixels_to_update_waits_for_the_device(tmp_path, name, optimizer):
    recipe = Recipe(
        optimizer=optimizer,
        lr=0.01,
        steps=9,
        batch_size=2,
        scales=(4.7,),
        class_weight_power=0.5,
        weight_average=0.5,
    )
    decoded = Decoded(open_split(make_dataset(tmp_path / "data", images=2)), tmp_path, objects=False)
    batches = Batches(decoded, Sampler(decoded, hold_out(2, recipe)[0], recipe, 0), CPU.device, boxes=False)
    batches.keep_resident()
    learner = Trainer(build_model(name, classes=3), recipe, CPU, 9)
    with Waits() as waits:
        learner.step(next(batches.stream(range(1))), 0)
    assert not waits.found


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_the_update_of_channels_last_weights_is_stock_torchs(optimizer):
    recipe = Recipe(optimizer=optimizer.__name__.lower(), lr=0.01, steps=3)
    ours, stock = seeded().eval(), seeded()
    for model in (ours, stock):
        model.head[0].p, model.trunk[0].bias = 0, None
    options = {"momentum": 0.9} if optimizer is torch.optim.SGD else {"weight_decay": 0}
    plain, batch = optimizer(stock.parameters(), 0.01, **options), random_batch("fcn-plus", (8, 8))
    for _ in range(3):
        plain.zero_grad()
        trainer.total_loss(stock, Batch(batch.images, batch.labels.clamp(max=2))).backward()
        plain.step()
    trained(ours, [8] * 3, 3, recipe)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_a_trainer_reuses_freed_memory_for_as_long_as_it_lives():
    def faults():
        for _ in range(4):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            bytearray(80 << 20)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    earlier, learner = (Trainer(seeded(), RECIPE, CPU, 1) for _ in range(2))
    del earlier
    kept = faults()
    del learner
    assert kept < faults()


@pytest.mark.cuda
def test_cuda_graphs_train_as_eager_steps_do(soon, capsys):
    model, gpu = with_random_scorers(build_model("holistic-fcn-plus")), Hardware.choose("cuda", "float32")
    recipe, sides = Recipe(optimizer="sgd", lr=1e-4, steps=1000), [64, 75] * 6
    expected, _ = trained(copy.deepcopy(model), sides, 9, recipe, gpu)
    torch.testing.assert_close(trained(model, sides, 1000, recipe, gpu)[0], expected, rtol=0.02, atol=0)
    notices = capsys.readouterr().err
    assert "Compiling the training step" in notices
    assert "failed" not in notices


@pytest.mark.cuda
def test_a_step_on_a_gpu_never_waits_for_it():
    gpu, batch = Hardware.choose("cuda"), random_batch("fcn-plus")
    learner = Trainer(build_model("holistic-fcn-plus"), RECIPE, gpu, 9)
    batch = Batch(batch.images.cuda(), batch.labels.cuda())
    learner.step(batch, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = learner.step(batch, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
