"""Every shipped `fast` and `paper` recipe at full size, one job after another in this process."""

import math
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from catalog_models import build_model, random_batch
from full_size import budgets, no_values, shipped_cases, step_cost
from segrepro.adapters.support.build import build
from segrepro.catalog.definitions import Recipe
from segrepro.hardware import Hardware
from segrepro.planning.gpu_memory import gpu_need
from segrepro.protocols import Batch
from segrepro.training import compiled, loop
from segrepro.training.trainer import Trainer
from small_training import seeded

pytestmark = pytest.mark.simulator

CASES = shipped_cases()
# bfloat16 takes the memory of float16, so another card than the T4 repeats only the heaviest.
HEAVIEST = [key for key, (gib, _) in budgets().items() if gib > 9 and key in CASES]
T4_GIB, CONTEXT_GIB = 15, 0.5
UNLISTED = T4_GIB, 2500
"""The budget of a recipe that the docs' table does not hold yet."""
RENEW = "If that is meant, run `make gpu-budgets`."


def planned(case, precision):
    return gpu_need(
        SimpleNamespace(kind="train", data=True, **vars(case)), math.prod(case.size) / 1e6, precision
    )


def native_norm_launches(case, hardware):
    """The budgets are a T4's, where a batch normalisation is one cuDNN call each way. cuDNN is not used
    for it in bfloat16, and torch's own form launches five more kernels."""
    if hardware.precision != "bfloat16":
        return 0
    with torch.device("meta"):
        model = build(case.model, case.classes, pretrained=False)
    return 5 * sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


def reserved():
    Hardware.choose("cuda").release_memory()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    "key", CASES if "T4" in os.environ.get("SIMULATED_NAME", "") else HEAVIEST, ids=" ".join
)
def test_a_step_keeps_to_its_budget_and_to_the_plans_estimate(key):
    case, hardware, before = CASES[key], Hardware.choose("cuda"), reserved()
    cost, (gib, launches) = step_cost(case, hardware), budgets().get(key, UNLISTED)
    assert cost.waits == 0
    assert torch.cuda.memory_reserved() == before
    assert cost.gib <= min(1.1 * gib + 0.1, T4_GIB - CONTEXT_GIB), RENEW
    assert cost.launches <= 1.1 * launches + 30 + native_norm_launches(case, hardware), RENEW

    if need := planned(case, hardware.precision):
        assert need.gib - CONTEXT_GIB == pytest.approx(cost.gib, rel=0.35, abs=1), RENEW


def test_the_plan_has_an_estimate_for_the_papers_recipes():
    blank = {run for (_, run), case in CASES.items() if not planned(case, "float16")}
    # The late filter's full-size scores have no footprint.
    assert {run for run in blank if run.startswith("holistic:")} <= {"holistic:context-late-filter"}, RENEW


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(compiled, "WATCHED_STEPS", 2)
    monkeypatch.setattr(compiled, "STEPS_TO_REPAY_COMPILING", 1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_compiled_job_leaves_nothing_reserved(simulator, soon, split, tmp_path, fails):
    def job():
        model, recipe = seeded(), Recipe(lr=0.01, batch_size=2, steps=8, crop=(12, 12), validations=1)
        options = {"cache": tmp_path, "checkpoint": tmp_path / "saved", "on_point": lambda _: 1 / (not fails)}
        loop.train(model, split, recipe, hardware, seed=0, **options)

    hardware, before, replays = Hardware.choose("cuda"), reserved(), simulator.replays
    with pytest.raises(ZeroDivisionError) if fails else nullcontext(), hardware.occupied():
        job()
    assert simulator.replays > replays
    assert torch.cuda.memory_reserved() == before


@pytest.mark.slow
def test_inductor_makes_a_step_one_graph_each_way(simulator, soon, monkeypatch, capsys):
    from torch._inductor import config

    monkeypatch.setattr(config.triton, "autotune_pointwise", False)  # Timing kernels means nothing here.
    monkeypatch.setattr(config, "shape_padding", False)
    model, made = build_model("holistic-fcn-plus", zoom=0.5), random_batch("fcn-plus")
    with no_values():
        trainer = Trainer(model, Recipe(lr=0.01, steps=99), Hardware.choose("cuda"), 99)
        batch = Batch(made.images.cuda(), made.labels.cuda())
        for step in range(5):
            before = simulator.launches, simulator.replays
            trainer.step(batch, step)
        trainer.close()
    assert "failed" not in capsys.readouterr().err
    assert (simulator.replays - before[1]) == 2
    assert simulator.launches - before[0] < 40
