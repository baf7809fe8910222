import pytest
import torch
from torch import nn

from segrepro.catalog.definitions import Recipe
from segrepro.hardware import Hardware
from segrepro.protocols import VOID, Batch
from segrepro.training.trainer import Trainer, lr_factor
from small_training import seeded

CPU = Hardware.choose("cpu", "float32")
BATCH = Batch(
    torch.arange(2 * 3 * 16, dtype=torch.uint8).view(2, 3, 4, 4), (torch.arange(32).view(2, 4, 4) % 3).short()
)


class Bowl(nn.Module):
    """The loss is half the sum of squares, so each gradient equals its parameter."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(1, 1), nn.Linear(1, 1)
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def trunks(self):
        return [self.trunk]

    def losses(self, batch):
        return {"bowl": sum(parameter.square().sum() for parameter in self.parameters()) / 2}


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "warmup": 1 / 3}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.9330, 0.75, 0.5, 0.25, 0.0670]),
        ({"drops": (1 / 3, 2 / 3)}, [1, 1, 0.1, 0.1, 0.01, 0.01]),
    ],
)
def test_schedules(settings, factors):
    recipe = Recipe(lr=1, steps=6, **settings)
    assert [lr_factor(recipe, step, 6) for step in range(6)] == pytest.approx(factors, abs=1e-4)


def test_sgd_is_caffes_update_across_a_drop_in_rate():
    recipe = Recipe(
        optimizer="sgd", lr=0.01, steps=6, drops=(0.5,), weight_decay=0.5, bias_lr_factor=2, head_lr_factor=3
    )
    model = Bowl()
    trainer = Trainer(model, recipe, CPU, 6)
    for step in range(6):
        trainer.step(BATCH, step)

    def caffe(rate, decay):
        weight, velocity = 1.0, 0.0
        for step in range(6):
            velocity = 0.9 * velocity + rate * (0.1 if step >= 3 else 1) * (weight + decay * weight)
            weight -= velocity
        return weight

    expected = [caffe(0.01, 0.5), caffe(0.02, 0), caffe(0.03, 0.5), caffe(0.06, 0)]
    assert [parameter.item() for parameter in model.parameters()] == pytest.approx(expected, rel=1e-5)


def test_the_weight_average_is_delivered_and_training_goes_on_from_the_raw_weights():
    model = Bowl()
    trainer = Trainer(model, Recipe(optimizer="sgd", momentum=0, lr=0.5, steps=4, weight_average=0.5), CPU, 4)
    for step in range(3):
        trainer.step(BATCH, step)
    with trainer.delivering():
        assert model.head.weight.item() == pytest.approx(((0.5 + 0.25) / 2 + 0.125) / 2)
    assert model.head.weight.item() == pytest.approx(0.125)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_normalisation_keeps_its_statistics(frozen):
    model = seeded()
    Trainer(model, Recipe(lr=0.1, steps=1, freeze_norm=frozen), CPU, 1).step(BATCH, 0)
    assert (model.trunk[1].running_mean == 0).all() == frozen


def test_statistics_are_estimated_again_as_a_plain_mean():
    model = seeded()
    trainer = Trainer(model, Recipe(lr=0.1, steps=1), CPU, 1)
    trainer.step(BATCH, 0)
    batches = [BATCH, Batch(255 - BATCH.images, BATCH.labels)]
    trainer.estimate_norms(batches)
    features = model.trunk[0](model.normalise(torch.cat([batch.images for batch in batches])))
    torch.testing.assert_close(model.trunk[1].running_mean, features.mean((0, 2, 3)))


def test_a_batch_that_is_all_void_has_no_loss():
    model = seeded()
    void = Batch(BATCH.images, torch.full_like(BATCH.labels, VOID))
    loss = Trainer(model, Recipe(lr=0.1, steps=1), Hardware.choose("cpu", "bfloat16"), 1).step(void, 0)
    assert (loss.item(), loss.dtype) == (0, torch.float32)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
