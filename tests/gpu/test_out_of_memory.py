"""Running out of a GPU's memory ends in the right result, or in the name of the setting to change."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from segrepro.catalog.definitions import EvaluationOptions, Recipe
from segrepro.evaluation import scorers
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.out_of_memory import OutOfMemoryError
from segrepro.training import batches, loop
from small_training import Small, seeded

pytestmark = pytest.mark.cuda

RECIPE = Recipe(optimizer="sgd", lr=0.05, batch_size=5, steps=3, validations=1, class_weight_power=0.5)


def exhaust():
    """A real failure of torch's allocator."""
    torch.empty(2**50, dtype=torch.uint8, device="cuda")


class Greedy(Small):
    """Runs out of memory after its trunk, when `too_many` says so of the number of images."""

    too_many = staticmethod(lambda images: False)

    def __init__(self):
        super().__init__()
        self.trunk.register_forward_hook(lambda _, __, maps: exhaust() if self.too_many(len(maps)) else None)


class Separable(Greedy):
    def __init__(self):
        super().__init__()
        self.trunk[1] = self.head[0] = nn.Identity()


class OwnMean(Separable):
    def losses(self, batch):
        return super().losses(batch) | {"size": self.predict(batch.images).scores["main"].square().mean()}


def greedy(kind, too_many):
    model = seeded(kind)
    model.too_many = too_many
    return model


@pytest.fixture
def train(gpu, split, tmp_path):
    def run(model, recipe=RECIPE):
        loop.train(model, split, recipe, gpu, seed=0, cache=tmp_path, checkpoint=tmp_path / "checkpoint")
        return {name: t for name, t in model.state_dict().items() if t.is_floating_point()}

    return run


@pytest.mark.parametrize("when", ["training", "validating"])
def test_the_resident_split_is_given_up_first_and_nothing_changes(train, monkeypatch, capsys, when):
    expected, made = train(seeded(Greedy)), []
    monkeypatch.setattr(loop, "Batches", lambda *a, **k: made.append(batches.Batches(*a, **k)) or made[0])
    model = greedy(Greedy, lambda _: made[0]._resident and model.training == (when == "training"))
    assert_close(train(model), expected)
    assert capsys.readouterr().err.count("read from the disk") == 1


def test_a_batch_is_split_where_that_gives_the_same_weights(train, capsys):
    model = greedy(Separable, lambda images: images > 2)
    assert_close(train(model), train(seeded(Separable)))
    assert "pieces of 2" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [Greedy, OwnMean], ids=["batch statistics", "a loss that does not add up"])
def test_any_other_batch_is_not_split(train, kind):
    with pytest.raises(
        OutOfMemoryError, match=r"batch_size=5 on the .* GiB.*--set batch_size=2.*precision=auto"
    ):
        train(greedy(kind, lambda images: images > 2))


def test_one_image_that_is_too_large_needs_a_crop(train):
    with pytest.raises(OutOfMemoryError, match=r"crop=\[8,8]"):
        train(
            greedy(Separable, lambda _: True), RECIPE.model_copy(update={"batch_size": 1, "crop": (12, 12)})
        )


def test_validation_names_a_setting_that_it_obeys(train):
    model = greedy(Greedy, lambda _: not model.training)
    with pytest.raises(OutOfMemoryError, match="holdout=0"):
        train(model)


@pytest.mark.parametrize("where", ["model", "second scorer"])
def test_evaluation_halves_its_batch_and_counts_each_image_once(gpu, split, monkeypatch, where):
    def counts(model):
        options, names = EvaluationOptions(warp=(12, 12)), ["truth-filter", "sweep"]
        evaluation = evaluate_split(model, split, options, gpu, scorers=names)
        return evaluation.counts | evaluation.arrays

    def labels(self, name, scored, present):
        if name == "truth-filter" and too_many(len(scored.samples)):
            exhaust()
        return plain_labels(self, name, scored, present)

    def too_many(images):
        sizes.append(images)
        return images > 1

    expected, plain_labels, sizes = counts(seeded(Greedy)), scorers.Scorers._labels, []
    if where == "second scorer":
        monkeypatch.setattr(scorers.Scorers, "_labels", labels)
    np.testing.assert_equal(
        counts(greedy(Greedy, too_many) if where == "model" else seeded(Greedy)), expected
    )
    assert sizes == [2] + [1] * len(split)


def test_an_image_that_is_too_large_to_label_needs_a_window(gpu, split):
    with pytest.raises(OutOfMemoryError, match=r"one image of 16×12 pixels.*--set window="):
        evaluate_split(greedy(Greedy, lambda _: True), split, EvaluationOptions(), gpu)


def test_a_failed_job_keeps_no_memory_though_its_error_is_kept(gpu):
    def job():
        held = torch.empty(2**26, device="cuda")
        try:
            exhaust()
        except RuntimeError as error:
            raise ValueError(len(held)) from error

    gpu.release_memory()
    before = torch.cuda.memory_reserved()
    with pytest.raises(ValueError) as kept, gpu.occupied():
        job()
    assert kept.value.__cause__ and "in exhaust" in kept.value.__notes__[0]
    assert torch.cuda.memory_reserved() == before
