"""Each card's arithmetic: float32 that is float32, and float16 that loses no gradient."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import segrepro
from catalog_models import random_batch
from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, SegreproError
from segrepro.hardware import Hardware
from segrepro.protocols import Batch
from segrepro.training import loop
from segrepro.training.trainer import Trainer
from small_training import Small, make_dataset, seeded

pytestmark = pytest.mark.cuda

SGD = Recipe(optimizer="sgd", momentum=0, lr=0.1, steps=9)


def batch():
    made = random_batch("fcn-plus", (16, 16))
    return Batch(made.images.cuda(), made.labels.clamp(min=0, max=2).cuda())


def weighted(factor):
    class Weighted(Small):
        def losses(self, batch):
            return {"pixel": factor * super().losses(batch)["pixel"]}

    model = seeded(Weighted)
    model.head[0].p = 0
    return model


def test_auto_is_the_cards_own_half_precision():
    has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
    assert Hardware.choose(torch.device("cuda")).precision == ("bfloat16" if has_bfloat16 else "float16")
    if not has_bfloat16:
        with pytest.raises(InputError, match="no bfloat16 instructions"):
            Hardware.choose("cuda", "bfloat16")


def test_float32_is_not_tf32_in_either_pass(gpu):
    def note(*_):
        seen.append((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))

    seen, model = [], seeded()
    model.head.register_forward_hook(note)
    model.head[1].weight.register_hook(note)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        Trainer(model, SGD, gpu, 9).step(batch(), 0)
        note()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert ["tf32" in flags for flags in seen[:2]] == [False, False]
    assert seen[2] == ("tf32", "tf32")


def test_float16_keeps_gradients_that_are_too_small_for_it():
    def change(precision):
        model = weighted(1e-6)
        before, recipe = model.trunk[0].weight.detach().clone(), SGD.model_copy(update={"lr": 1e5})
        Trainer(model, recipe, Hardware.choose("cuda", precision), 9).step(batch(), 0)
        return model.trunk[0].weight.detach().cpu() - before

    exact = change("float32")
    assert (change("float16") - exact).norm() < 0.05 * exact.norm()


def test_an_overflow_skips_the_step_and_a_checkpoint_keeps_the_lowered_scale():
    half, model = Hardware.choose("cuda", "float16"), weighted(1e6)
    trainer, before = Trainer(model, SGD, half, 9), model.head[1].weight.detach().clone()
    trainer.step(batch(), 0)
    assert torch.equal(model.head[1].weight, before)
    resumed = Trainer(weighted(1), SGD, half, 9)
    resumed.restore(trainer.state())
    assert resumed.state()["scaler/scale"] == 2**15
    Trainer(weighted(1), SGD, Hardware.choose("cuda", "float32"), 9).restore(trainer.state())


def test_a_run_that_skips_every_step_fails(split, tmp_path):
    recipe, half = SGD.model_copy(update={"steps": 30, "validations": 1}), Hardware.choose("cuda", "float16")
    with pytest.raises(SegreproError, match="precision=float32"):
        loop.train(weighted(1e20), split, recipe, half, seed=0, cache=tmp_path, checkpoint=tmp_path / "saved")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_module_is_scored_in_float32_and_left_as_it_was(tmp_path, dtype):
    folder = str(make_dataset(tmp_path))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)).to(dtype)
    found = segrepro.evaluate(network, folder, device=torch.device("cuda"), precision="float32")
    assert {tensor.dtype for tensor in (*network.parameters(), network[1].running_var)} == {dtype}
    plain = segrepro.evaluate(network.float(), folder, device="cpu", precision="float32")
    assert_close(found.miou, plain.miou)
