"""Each network of the papers gives the CPU's scores, losses and gradients on a GPU."""

import copy

import pytest
import torch

from catalog_models import build_model, random_batch, with_random_scorers
from segrepro.hardware import Hardware
from segrepro.protocols import Batch
from segrepro.training.trainer import total_loss

NETWORKS = [
    *("fcn-plus", "holistic-fcn-plus", "dilatednet-plus", "holistic-dilatednet-plus"),
    *("fcn-32s", "fcn-16s", "fcn-8s", "fcn-32s-rgbd", "fcn-32s-rgb-hha", "dilatednet", "deeplab-largefov"),
    *("deconvnet", "light-dcnn"),
]


def outcome(model, batch):
    loss = total_loss(model, batch)
    loss.backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    scores = [head.flatten() for head in model.predict(batch.images).scores.values()]
    return [part.detach().cpu() for part in (loss, torch.cat(scores), torch.cat(gradients))]


# On a CPU this compares the two memory layouts, and keeps the test itself in working order.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_placed_network_matches_the_plain_one(name, device):
    # Evaluation mode, because each device draws its own dropout masks.
    model, batch = with_random_scorers(build_model(name)).eval(), random_batch(name, (75, 100))
    placed = Hardware.choose(device, "float32").place(copy.deepcopy(model))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = outcome(placed, Batch(batch.images.to(device), batch.labels.to(device)))
    # A near tie in a pooling window can move single values, so the whole is compared.
    for ours, expected in zip(found, outcome(model, batch), strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()
