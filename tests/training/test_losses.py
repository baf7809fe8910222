"""Each loss against an independent implementation, and the recipe fields that choose among them."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from torch import nn
from torch.nn import functional as F

from catalog_models import build_model, random_batch, with_random_scorers
from segrepro.adapters.module import Module
from segrepro.adapters.torchvision import Torchvision
from segrepro.catalog.definitions import Recipe, validated
from segrepro.errors import InputError
from segrepro.protocols import VOID, Batch
from segrepro.training.losses import Losses, dice, focal, hard_labels, lovasz
from segrepro.training.trainer import lr_factor
from small_training import Small, seeded

EVERY = "cross_entropy + 0.5 * dice + focal + 2 * lovasz + ohem"


def recipe(**fields):
    return validated(Recipe, {"lr": 1, "steps": 1} | fields, "recipe")


def sample(sharpness=0):
    """Five classes, of which the last two are never true, and a void corner."""
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (2, 12, 14), generator=random)
    logits = torch.randn(2, 5, 12, 14, generator=random) + sharpness * F.one_hot(labels, 5).permute(
        0, 3, 1, 2
    )
    labels[:, :4, :5] = VOID
    return logits.requires_grad_(), labels


def small_batch(void=False):
    labels = sample()[1].short()
    images = torch.randint(256, (2, 3, 12, 14), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Batch(images, labels.fill_(VOID) if void else labels)


@pytest.mark.parametrize("sharpness", [0, 4])
@pytest.mark.parametrize(("ours", "name"), [(dice, "DiceLoss"), (lovasz, "LovaszLoss")])
def test_value_and_gradient_are_smps(ours, name, sharpness):
    theirs = getattr(pytest.importorskip("segmentation_models_pytorch").losses, name)
    logits, labels = sample(sharpness)
    loss, expected = ours(logits, labels), theirs("multiclass", ignore_index=VOID)(logits, labels)

    torch.testing.assert_close(loss, expected)
    gradient, wanted = (torch.autograd.grad(each, logits)[0] for each in (loss, expected))
    torch.testing.assert_close(gradient, wanted, rtol=1e-3, atol=1e-7)
    assert not gradient[:, :, :4, :5].any()


def true_log_probabilities(logits, labels):
    rows = log_softmax(logits.detach().double().permute(0, 2, 3, 1)[labels != VOID].numpy(), axis=1)
    truth = labels[labels != VOID].numpy()
    return rows[np.arange(len(truth)), truth], truth


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_is_its_formula_in_scipy(gamma):
    logits, labels = sample(2)
    weights = torch.tensor([1.0, 2, 3, 4, 5])
    logs, truth = true_log_probabilities(logits, labels)
    expected = np.average(-((1 - np.exp(logs)) ** gamma) * logs, weights=weights.numpy()[truth])
    assert focal(logits, labels, gamma, weights).item() == pytest.approx(expected, rel=1e-5)


def test_focal_has_a_finite_gradient_where_the_network_is_certain():
    logits, labels = sample(200)
    assert torch.autograd.grad(focal(logits, labels, 0.5), logits)[0].isfinite().all()


@pytest.mark.parametrize(("threshold", "share"), [(0.7, 0.01), (0.1, 0.25), (0, 1)])
def test_ohem_is_the_mean_of_the_hardest_pixels_in_scipy(threshold, share):
    logits, labels = sample(2)
    logs = np.sort(true_log_probabilities(logits, labels)[0])
    kept = max((np.exp(logs) < threshold).sum(), int(np.ceil(share * labels.numel())))
    loss = F.cross_entropy(logits, hard_labels(logits, labels, threshold, share), ignore_index=VOID)
    assert loss.item() == pytest.approx(-logs[:kept].mean(), rel=1e-5)


def test_a_sum_is_its_weighted_terms_on_upsampled_scores():
    model, batch = seeded().eval(), small_batch()
    model.trunk[0].stride = (2, 2)
    logits = F.interpolate(model.predict(batch.images).scores["main"], (12, 14), mode="bilinear")
    labels, losses = batch.labels.long(), Losses(model, recipe(loss=EVERY))
    total = losses(batch)

    expected = {
        "cross_entropy": F.cross_entropy(logits, labels, ignore_index=VOID),
        "dice": dice(logits, labels) / 2,
        "focal": focal(logits, labels, 2),
        "lovasz": 2 * lovasz(logits, labels),
        "ohem": F.cross_entropy(logits, hard_labels(logits, labels, 0.7, 1 / 16), ignore_index=VOID),
    }
    torch.testing.assert_close(losses.named, expected)
    torch.testing.assert_close(total, sum(expected.values()))


def test_a_batch_that_is_all_void_has_no_loss_and_no_gradient():
    model = seeded()
    loss = Losses(model, recipe(loss=EVERY + " + torch.nn.functional:cross_entropy"))(small_batch(void=True))
    loss.backward()
    assert loss.item() == 0
    assert not any(weight.grad.any() for weight in model.parameters())


def test_cross_entropy_alone_upsamples_nothing(monkeypatch):
    model = seeded()
    model.trunk[0].stride = (2, 2)
    monkeypatch.delattr(F, "interpolate")
    assert Losses(model, recipe())(small_batch()) > 0
    assert Losses(model, recipe(loss="2 * cross_entropy"))(small_batch()) > 0


@pytest.mark.parametrize("name", ["fcn-8s", "holistic-fcn-plus", "light-dcnn", "deconvnet"])
def test_built_in_segmenters_take_the_loss(name):
    model, batch = with_random_scorers(build_model(name)).eval(), random_batch(name, (64, 64))
    losses = Losses(model, recipe(loss="dice"))
    with torch.no_grad():
        assert losses(batch) != Losses(model, recipe())(batch)
    assert 0 < losses.named["dice"] < 1


def test_cached_features_take_the_loss():
    model, batch = build_model("probe").eval(), random_batch("probe", (64, 64))
    losses = Losses(model, recipe(loss=EVERY, cache_features=True))
    cached = Batch(0 * batch.images, batch.labels, features=model.frozen_features(batch.images))
    torch.testing.assert_close(losses(cached), losses(batch))
    assert losses.named.keys() >= {"cross_entropy", "dice", "focal", "lovasz", "ohem"}


def test_a_model_with_its_own_loss_refuses_another():
    class Own(Small):
        def losses(self, batch):
            return {"own": self.predict(batch.images).scores["main"].mean()}

    with pytest.raises(InputError, match="computes its own losses"):
        Losses(Own(), recipe(loss="dice"))(small_batch())


@pytest.mark.parametrize(
    "written", ["CE+0.5*Dice", "5e-1 * dice + ce + 0 * focal", ["ce", "0.5 * dice"], {"dice": 0.5, "ce": 1}]
)
def test_a_sum_has_one_spelling(written):
    assert recipe(loss=written).loss == "cross_entropy + 0.5 * dice"


@pytest.mark.parametrize(
    "written", ["", "dise", "dice +", "-1 * dice", "nan * dice", "dice * 2", "0 * dice", 3]
)
def test_a_bad_sum_is_refused(written):
    with pytest.raises(InputError, match="recipe, loss: "):
        recipe(loss=written)


class Supervised(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.main, self.side, self.pack = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 2, 2), pack

    def forward(self, pixels):
        return self.pack(self.main(pixels), self.side(pixels))


@pytest.mark.parametrize(
    "pack", [lambda a, b: (a, b), lambda a, b: {"aux": b, "out": a}, lambda a, b: (a, [b])]
)
def test_auxiliary_outputs_are_weighed(pack):
    network, batch = Supervised(pack), small_batch()
    model = Module(3, False, factory=lambda: network)
    losses = Losses(model, recipe(aux_weight=0.4))
    total = losses(batch)

    main, side = (
        F.cross_entropy(
            F.interpolate(head(model.normalise(batch.images)), (12, 14), mode="bilinear"),
            batch.labels.long(),
            ignore_index=VOID,
        )
        for head in (network.main, network.side)
    )
    torch.testing.assert_close(losses.named, {"pixel": main, "aux": 0.4 * side})
    torch.testing.assert_close(total, main + 0.4 * side)


def test_torchvisions_auxiliary_head_trains():
    model = Torchvision(3, False, trunk="mobilenet_v3_large", aux=True)
    Losses(model, recipe(aux_weight=0.5))(small_batch()).backward()
    assert model.network.aux_classifier[-1].weight.grad.any()


@pytest.mark.parametrize("build", [Small, lambda: Module(3, False, factory=lambda: nn.Conv2d(3, 3, 1))])
def test_aux_weight_needs_a_head(build):
    with pytest.raises(InputError, match="aux_weight"):
        Losses(build(), recipe(aux_weight=0.4))(small_batch())


def test_the_polynomial_schedule_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 7, 0.9)
    for step in range(7):
        assert lr_factor(recipe(schedule="poly"), step, 7) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
