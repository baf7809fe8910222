import signal
import time

import pytest
import torch

from segrepro.catalog.definitions import Recipe
from segrepro.errors import SegreproError
from segrepro.hardware import Hardware
from segrepro.training import loop
from small_training import Small, make_dataset, open_split, seeded

CPU = Hardware.choose("cpu", "float32")
COMMON = {"lr": 0.02, "batch_size": 3, "steps": 10, "scales": (0.8, 1.0, 1.3), "validations": 3}
RECIPES = {
    "adamw": Recipe(
        **COMMON, schedule="cosine", warmup=0.2, weight_average=0.3, crop=(10, 10), norm_batches=2
    ),
    "sgd": Recipe(**COMMON, optimizer="sgd", drops=(0.7,), select="best", rare_class_share=0.5),
}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_split(make_dataset(tmp_path_factory.mktemp("data")))


@pytest.fixture
def train(split, tmp_path):
    def run(model, recipe, name="run", hardware=CPU, **options):
        checkpoint = tmp_path / f"{name}.safetensors"
        return loop.train(
            model, split, recipe, hardware, seed=0, cache=tmp_path, checkpoint=checkpoint, **options
        )

    return run


def counting(on_step):
    class Counting(Small):
        steps = 0

        def losses(self, batch):
            self.steps += 1
            return on_step(self.steps, super().losses(batch))

    return seeded(Counting)


def interrupted_at(last):
    def on_step(step, losses):
        if step == last:
            signal.raise_signal(signal.SIGINT)
        return losses

    return counting(on_step)


def same_weights(first, second):
    return all(torch.equal(tensor, second.state_dict()[name]) for name, tensor in first.state_dict().items())


@pytest.mark.parametrize("optimizer", RECIPES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [4, 5])  # at a validation, and between two
def test_resuming_changes_nothing(train, optimizer, workers, stop):
    recipe, whole = RECIPES[optimizer], seeded()
    expected = train(whole, recipe, "whole")

    with pytest.raises(KeyboardInterrupt):
        train(interrupted_at(stop), recipe, workers=workers)
    resumed = counting(lambda step, losses: losses)
    result = train(resumed, recipe, workers=workers)

    assert resumed.steps == 10 - stop + recipe.norm_batches
    assert same_weights(whole, resumed)
    assert [(p.step, p.loss, p.score) for p in result.curve] == [
        (p.step, p.loss, p.score) for p in expected.curve
    ]


@pytest.mark.cuda
def test_resuming_on_a_gpu_changes_nothing_beyond_rounding(train):
    gpu, recipe, whole, resumed = Hardware.choose("cuda", "float32"), RECIPES["sgd"], seeded(), seeded()
    train(whole, recipe, "whole", gpu)
    with pytest.raises(KeyboardInterrupt):
        train(interrupted_at(5), recipe, hardware=gpu)
    train(resumed, recipe, hardware=gpu)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-3, rtol=1e-3)


def test_it_learns(train):
    result = train(seeded(), Recipe(lr=0.05, batch_size=4, steps=60, validations=3))
    assert [point.step for point in result.curve] == [20, 40, 60]
    assert result.curve[-1].loss < result.curve[0].loss / 2
    assert result.curve[-1].score > 90


def test_a_loss_that_turns_nan_fails_at_its_step(train):
    model = counting(lambda step, losses: {"pixel": losses["pixel"] * (torch.nan if step == 6 else 1)})
    with pytest.raises(SegreproError, match="nan at step 6"):
        train(model, RECIPES["adamw"])


def test_the_best_held_out_point_is_the_one_delivered(train, monkeypatch):
    scores, seen = iter([10.0, 30.0, 20.0]), []

    def score(model, *_):
        seen.append(model.head[1].weight.detach().clone())
        return next(scores)

    monkeypatch.setattr(loop, "held_out_score", score)
    model = seeded()
    assert train(model, RECIPES["sgd"]).selected_step == 7
    assert torch.equal(model.head[1].weight, seen[1])
    assert not torch.equal(seen[1], seen[2])


def test_the_clock_counts_steps_and_not_validation(train, monkeypatch):
    now = [0.0]

    def taking(seconds, result):
        now[0] += seconds
        return result

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(loop, "held_out_score", lambda *_: taking(1000, 50.0))
    result = train(counting(lambda step, losses: taking(2, losses)), RECIPES["sgd"])
    assert [point.train_seconds for point in result.curve] == [8, 14, 20]
    assert result.train_seconds == 20


def test_a_cap_cuts_the_schedule_without_squeezing_it(train, monkeypatch):
    recipe = Recipe(lr=0.02, batch_size=3, steps=10, schedule="linear", validations=2)
    whole = train(seeded(), recipe, "whole")
    capped = train(seeded(), recipe.model_copy(update={"max_steps": 5, "validations": 1}), "capped")
    assert (capped.steps, capped.curve[-1].loss) == (5, whole.curve[0].loss)
