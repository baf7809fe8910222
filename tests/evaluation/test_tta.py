import pytest
import torch
from torch.nn import functional as F

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.evaluation import tta
from segrepro.evaluation.tta import View, over_views
from segrepro.protocols import Prediction

SEEDED = torch.Generator().manual_seed(0)
IMAGES = torch.randint(256, (2, 3, 20, 28), dtype=torch.uint8, generator=SEEDED)
WEIGHT = torch.randn(5, 3, 4, 4, generator=SEEDED)


def network(images):
    """Of stride 2, and changed by flips and by the edges of a window."""
    return F.conv2d(images / 255 - 0.5, WEIGHT, stride=2, padding=1)


def averaged(**options):
    def forward(view):
        logits = network(view.images)
        return Prediction({"main": logits}, logits.amax(dim=(2, 3)))

    return over_views(forward, View(IMAGES), EvaluationOptions(**options))


@pytest.fixture(params=[2**23, 1], ids=["whole", "class by class"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(tta, "_CHUNK_SCORES", request.param)


def test_scales_and_flips_are_averaged_as_probabilities_on_the_finest_grid(chunks):
    expected = []
    for size in [(10, 14), (20, 28), (30, 42)]:
        images = F.interpolate(IMAGES, size, mode="bilinear", antialias=True)
        for logits in (network(images), network(images.flip(-1)).flip(-1)):
            expected.append(F.interpolate(logits.softmax(1), (15, 21), mode="bilinear"))
    found = averaged(test_scales=(0.5, 1.5, 1), test_flip=True).scores["main"]
    torch.testing.assert_close(found.exp(), torch.stack(expected).mean(0))


def test_windows_are_averaged_where_they_overlap(chunks):
    total, cover, confidences = torch.zeros(2, 5, 10, 14), torch.zeros(10, 14), []
    for top in (0, 4):
        for left in (0, 5, 8):
            logits = network(IMAGES[..., 2 * top : 2 * top + 12, 2 * left : 2 * left + 12])
            total[..., top : top + 6, left : left + 6] += logits.softmax(1)
            cover[top : top + 6, left : left + 6] += 1
            confidences.append(logits.amax(dim=(2, 3)))
    found = averaged(window=12, window_stride=10)
    torch.testing.assert_close(found.scores["main"].exp(), total / cover)
    torch.testing.assert_close(found.label_logits, torch.stack(confidences).amax(0))


def test_a_window_that_holds_the_image_changes_nothing():
    assert torch.equal(averaged(window=28).scores["main"], network(IMAGES))


@pytest.mark.parametrize(("window", "stride"), [(7, None), (9, 9), (11, 3), (25, 24)])
def test_every_cell_is_covered_when_windows_do_not_fall_on_cells(window, stride):
    scores = averaged(window=window, window_stride=stride, test_scales=(0.8, 1.1)).scores["main"]
    torch.testing.assert_close(scores.exp().sum(1), torch.ones_like(scores[:, 0]))


def test_too_many_scores_are_averaged_on_a_coarser_grid_and_the_user_is_told(monkeypatch, capsys):
    monkeypatch.setattr(tta, "MAX_AVERAGED_SCORES", 100)
    tta._say_coarser.cache_clear()
    scores = averaged(window=4).scores["main"]
    assert scores[0].numel() <= 100
    torch.testing.assert_close(scores.exp().sum(1), torch.ones_like(scores[:, 0]))
    assert capsys.readouterr().err.count("coarser grid") == 1


def test_a_window_keeps_the_parts_of_proposals_inside_it():
    view = View(IMAGES[:1], [torch.tensor([[0.0, 0, 5, 5], [8, 2, 28, 9]])])
    assert view.cropped(4, 6, 10, 12).boxes[0].tolist() == [[2, 0, 12, 5]]
