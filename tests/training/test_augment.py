"""Augmentation, and the hooks for a loss or an augmentation of one's own."""

import random
import signal
from functools import partial

import numpy as np
import pytest
import torch

from segrepro.catalog.definitions import Recipe, validated
from segrepro.catalog.hooks import with_hook_files
from segrepro.errors import InputError
from segrepro.hardware import Hardware
from segrepro.protocols import VOID, Batch
from segrepro.training import loop
from segrepro.training.batches import PADDING, augmentation
from segrepro.training.losses import Losses
from segrepro.training.trainer import total_loss
from small_training import Small, make_dataset, open_split, seeded

HOOKS = """
import random
import numpy as np
import torch
from torchvision.transforms import v2

upside_down = v2.RandomVerticalFlip(1)

def noise(image, mask):
    image[:, random.randrange(8), np.random.randint(8)] = torch.randint(256, ())
    return image, mask

def through_numpy(image, mask):
    return image.numpy()[:, ::-1], mask.numpy()[::-1]

class Noisy(torch.nn.Module):
    def forward(self, logits, labels):
        return (logits * torch.rand_like(logits)).square().mean()

def cropped(image, mask): return image[:, 1:], mask[1:]
def floats(image, mask): return image / 255, mask
def image_alone(image, mask): return image
def void_as_255(image, mask): return image, mask.fill_(255)
def broken(first, second): return 1 / 0
def unreduced(logits, labels): return logits
def detached(logits, labels): return logits.argmax(1).float().mean()
learnt = torch.nn.Linear(1, 1)
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "mine.py").write_text(HOOKS)
    return lambda **fields: with_hook_files(
        validated(Recipe, {"lr": 0.02, "steps": 6} | fields, "r"), [tmp_path]
    )


def halves(channels=3):
    labels = torch.zeros(40, 40, dtype=torch.int32)
    labels[20:] = 2
    return (20 + 100 * labels[..., None]).byte().expand(-1, -1, channels), labels


def test_labels_turn_with_the_image_and_corners_become_void(recipe):
    photo, labels = augmentation(recipe(rotation=45), 3)(*halves(), 3)
    assert set(labels.unique().tolist()) == {VOID, 0, 2}
    for label, value in {VOID: PADDING, 0: 20, 2: 220}.items():
        assert ((photo[labels == label].int() - value).abs() <= 1).float().mean() > 0.8


@pytest.mark.parametrize("fields", [{"colour_jitter": 0.5, "hue_jitter": 0.1}, {"blur": 30}])
def test_colours_change_by_the_seed_and_labels_do_not(recipe, fields):
    augment, (photo, labels) = augmentation(recipe(**fields), 3), halves()
    results = [augment(photo, labels, seed) for seed in range(6)]
    assert len({each.numpy().tobytes() for each, _ in results}) > 2
    assert all(torch.equal(each, labels) for _, each in results)
    assert torch.equal(augment(photo, labels, 5)[0], results[5][0])


def test_depth_has_no_colour_to_jitter(recipe):
    photo, labels = halves(4)
    assert torch.equal(augmentation(recipe(colour_jitter=0.9), 3)(photo, labels, 0)[0][..., 3], photo[..., 3])


@pytest.mark.parametrize("hook", ["mine:upside_down", "mine:through_numpy"])
def test_a_hook_changes_both_and_leaves_the_generators_alone(recipe, hook):
    def draws():
        return random.random(), np.random.rand(), torch.rand(())

    def reseed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    augment, (photo, labels) = augmentation(recipe(augment=hook), 3), halves()
    reseed()
    expected = draws()
    reseed()
    changed = augment(photo, labels, 0)
    assert draws() == expected
    assert torch.equal(changed[0], photo.flip(0))
    assert torch.equal(changed[1], labels.flip(0))


@pytest.mark.parametrize(
    ("field", "hook", "message"),
    [
        ("augment", "mine:cropped", r"shape \(3, 39, 40\)"),
        ("augment", "mine:floats", "float32"),
        ("augment", "mine:image_alone", "no pair"),
        ("augment", "mine:void_as_255", "255, for 3 classes"),
        ("augment", "mine:broken", r"mine.py, line \d+ \(ZeroDivisionError"),
        ("augment", "absent:hook", "Put absent.py beside"),
        ("loss", "mine:absent", "no attribute 'absent'"),
        ("loss", "mine:unreduced", "tensor of shape"),
        ("loss", "mine:detached", "no gradient"),
        ("loss", "mine:learnt", "would not be trained"),
    ],
)
def test_a_faulty_hook_is_named(recipe, field, hook, message):
    chosen, (photo, labels) = recipe(**{field: hook}), halves()
    with pytest.raises(InputError, match=message):
        augmentation(chosen, 3)(photo, labels, 0)
        Losses(Small(), chosen)(Batch(photo.permute(2, 0, 1)[None], labels[None]))


@pytest.mark.parametrize(
    "change", [{"blur": 1}, {"rotation": 5}, {"colour_jitter": 0.1}, {"augment": "mine:noise"}]
)
def test_cached_features_refuse_what_they_cannot_follow(recipe, change):
    with pytest.raises(InputError, match=f"Set {next(iter(change))}="):
        recipe(cache_features=True, **change)


def test_resuming_changes_nothing(recipe, tmp_path):
    chosen = recipe(
        **{"batch_size": 2, "validations": 2, "schedule": "poly", "loss": "ohem + lovasz + mine:Noisy"},
        **{"colour_jitter": 0.3, "blur": 1, "rotation": 20, "augment": "mine:noise"},
    )
    split, cpu = open_split(make_dataset(tmp_path / "data")), Hardware.choose("cpu", "float32")

    def train(model, name, workers=0):
        return loop.train(
            model, split, chosen, cpu, seed=0, cache=tmp_path, checkpoint=tmp_path / name, workers=workers
        )

    class Interrupted(Small):
        steps = 0

        def losses(self, batch):
            self.steps += 1
            if self.steps == 4:
                signal.raise_signal(signal.SIGINT)
            return super().losses(batch)

    expected = train(whole := seeded(), "whole.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train(seeded(Interrupted), "cut.safetensors")
    result = train(resumed := seeded(), "cut.safetensors", workers=2)

    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [point.losses for point in result.curve] == [point.losses for point in expected.curve]
    for point in result.curve:
        assert set(point.losses) == {"ohem", "lovasz", "mine:Noisy"}
        assert sum(point.losses.values()) == pytest.approx(point.loss)


@pytest.mark.cuda
def test_a_gpu_trains_with_every_loss_and_augmentation(recipe, tmp_path):
    chosen = recipe(
        **{
            "batch_size": 2,
            "steps": 2,
            "holdout": 0,
            "loss": "ce + dice + focal + ohem + lovasz + mine:Noisy",
        },
        **{
            "colour_jitter": 0.3,
            "hue_jitter": 0.1,
            "blur": 1,
            "rotation": 20,
            "augment": "mine:through_numpy",
        },
    )
    split, gpu = open_split(make_dataset(tmp_path / "data")), Hardware.choose("cuda", "float32")
    result = loop.train(
        seeded(), split, chosen, gpu, seed=0, cache=tmp_path, checkpoint=tmp_path / "c.safetensors"
    )
    for point in result.curve:
        assert len(point.losses) == 6
        assert sum(point.losses.values()) == pytest.approx(point.loss)


@pytest.mark.simulator
def test_naming_the_losses_launches_nothing(recipe, simulator):
    model, (photo, labels) = seeded().cuda(), halves()
    batch, counts = Batch(photo.permute(2, 0, 1)[None].cuda(), labels[None].short().cuda()), []
    for objective in (Losses(model, recipe()), partial(total_loss, model), Losses(model, recipe())):
        before = simulator.launches
        objective(batch)
        counts.append(simulator.launches - before)
    assert counts[2] == counts[1] > 0
