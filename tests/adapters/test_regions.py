import math

import pytest
import torch

from oaseg_models import CLASSES, model, photos, plain_oa_seg, version
from segrepro.adapters.regions import RegionAdapter
from segrepro.adapters.support import merging
from segrepro.errors import InputError
from segrepro.protocols import Prediction, Proposer, RegionSegmenter, Segmenter, Trainable


class Listed:
    def __init__(self, boxes):
        self.boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)

    def propose(self, images):
        return [self.boxes] * len(images)


class Scripted:
    """Gives the nth crop of a batch the nth pair of scores, everywhere."""

    def __init__(self, *scores):
        self.scores, self.batches = torch.tensor(scores, dtype=torch.float32), []

    def predict(self, images):
        self.batches.append(tuple(images.shape))
        return Prediction({"main": self.scores[: len(images), :, None, None]})


class Brightest:
    input_size = 32

    def predict(self, images):
        return Prediction({"answer": images.float(), "other": -images.float()})


def composed(boxes, segmenter, **parameters):
    return RegionAdapter(2, False, proposer=Listed(boxes), segmenter=segmenter, **parameters)


def merged(adapter, images):
    return adapter.predict(images).scores["merged"]


def test_the_mean_is_over_the_regions_that_cover_each_pixel():
    segmenter = Scripted(*[(math.log(p), math.log(1 - p)) for p in (0.9, 0.6, 0.3)])
    adapter = composed([[0, 0, 2, 1], [1, 0, 3, 1], [3, 0, 4, 1]], segmenter, top=2)
    expected = [(0.9 + 0.3) / 2, (0.9 + 0.6 + 0.3) / 3, (0.6 + 0.3) / 2, 0.3]
    assert merged(adapter, photos(1, 1, 4)).exp()[0, 0, 0].tolist() == pytest.approx(expected)
    assert segmenter.batches == [(3, 3, 224, 224)]


def test_deconvnets_rule_takes_the_highest_raw_score_of_large_boxes():
    boxes = [[3, 0, 4, 2], [0, 0, 2, 2], [1, 0, 3, 2], [0, 0, 4, 2]]
    adapter = composed(boxes, Scripted((5, -1), (2, 7)), top=2, min_region_side=2, merge="max")
    assert merged(adapter, photos(1, 2, 4))[0, :, 0].tolist() == [[5, 5, 2, 0], [0, 7, 7, 0]]


@pytest.mark.parametrize("merge", ["mean", "max"])
@pytest.mark.parametrize("boxes", [[], [[2, 2, 2, 5], [50, 50, 60, 60], [math.nan, 0, 3, 3], [4, 4, 1, 1]]])
def test_without_usable_proposals_the_whole_image_answers(merge, boxes):
    segmenter = Scripted((1, 3))
    assert (merged(composed(boxes, segmenter, merge=merge), photos(1, 6, 9)).argmax(dim=1) == 1).all()
    assert segmenter.batches == [(1, 3, 224, 224)]


@pytest.mark.parametrize("cells", [merging.MAX_CELLS, 20 * 30], ids=["own size", "capped"])
def test_each_crop_goes_back_where_it_came_from(monkeypatch, cells):
    monkeypatch.setattr(merging, "MAX_CELLS", cells)
    image = torch.zeros(1, 3, 40, 60, dtype=torch.uint8)
    image[:, 0] = 100
    image[:, 2, 8:20, 30:50] = 200
    adapter = composed([[26, 4, 58, 24], [-5, -5, 40, 30], [0, 0, 1, 1]], Brightest(), merge="max")
    labels = merged(adapter, image).argmax(dim=1)
    step = 60 // labels.shape[-1]
    assert labels.numel() <= cells
    assert (labels != image.argmax(dim=1)[:, ::step, ::step]).sum() <= 4  # resizing rounds the corners


@pytest.mark.parametrize(
    ("height", "width", "classes"), [(12_000, 9_000, 21), (3_000, 4_000, 4_000), (1, 2**20, 21)]
)
def test_a_huge_image_is_merged_in_bounded_memory(height, width, classes):
    assert 0 < math.prod(merging.merge_size(height, width, classes)) * classes <= merging.MAX_SCORES


def test_oa_seg_equals_a_plain_loop_over_the_crops():
    oa_seg, images = model("oa-seg").eval(), photos(2, 61, 83)
    oa_seg.segmenter.double()  # In float32, a batch's rounding can move a pooling index.
    with torch.no_grad():
        expected = torch.stack([plain_oa_seg(oa_seg, image) for image in images.split(1)])
        probabilities = merged(oa_seg, images).exp()
        stored = oa_seg.predict_regions(images, oa_seg.proposer.propose(images)).scores["merged"].exp()
    torch.testing.assert_close(probabilities, expected)
    torch.testing.assert_close(stored, expected)


def test_stages_finish_in_order_and_return_the_prediction():
    adapter, images = composed([[1, 1, 9, 9]], Brightest()), photos(2, 12, 16)
    stages = adapter.stages(images)
    assert [next(stages) for _ in range(4)] == ["propose", "crop", "segment", "merge"]
    with pytest.raises(StopIteration) as finished:
        next(stages)
    assert torch.equal(finished.value.value.scores["merged"], merged(adapter, images))


@pytest.mark.parametrize("name", ["oa-seg", "deconvnet-regions"])
@pytest.mark.parametrize("size", [(1, 1), (7, 31)])
def test_tiny_images(name, size):
    adapter = model(name).eval()
    assert isinstance(adapter, Segmenter) and isinstance(adapter, RegionSegmenter)
    assert not isinstance(adapter, Proposer | Trainable)
    assert adapter.settings == adapter.proposer.settings
    scores = merged(adapter, photos(1, *size))
    assert scores.shape == (1, CLASSES, *size) and scores.isfinite().all()


def test_the_definitions_pin_both_rules():
    with torch.device("meta"):
        adapters = {name: model(name, "paper") for name in ("oa-seg", "deconvnet-regions")}
    rules = {name: (version(name), a.top, a.min_region_side, a.merge) for name, a in adapters.items()}
    assert rules == {"oa-seg": (1, 20, 0, "mean"), "deconvnet-regions": (1, 50, 112, "max")}


def test_a_part_of_the_wrong_kind_is_named():
    with pytest.raises(InputError, match='"proposer" has no propose'):
        RegionAdapter(2, False, proposer=Brightest(), segmenter=Brightest())
    with pytest.raises(InputError, match='"segmenter" has no predict'):
        composed([], Listed([]))


@pytest.mark.cuda
def test_cuda_merges_as_the_cpu_does():
    adapter, images = composed([[3, 2, 30, 20]], Brightest(), merge="max"), photos(1, 40, 60)
    torch.testing.assert_close(
        merged(adapter, images.cuda()).cpu(), merged(adapter, images), rtol=0, atol=1.5
    )
