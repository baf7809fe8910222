import numpy as np
import pytest
import torch
from PIL import Image

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.proposals import evaluate_proposals, propose_split
from segrepro.hardware import Hardware
from segrepro.metrics.recall import recall
from segrepro.readers.dataset import open_dataset
from segrepro.store.results import Evaluation

CPU, OPTIONS = Hardware.choose("cpu", "float32"), EvaluationOptions()


@pytest.fixture(scope="module")
def dataset():
    return open_dataset(Catalog().dataset("demo-objects"), None)


@pytest.fixture(scope="module")
def split(dataset):
    return dataset.split("val").take(range(10))


class WholeImage(torch.nn.Module):
    def propose(self, images):
        assert not self.training and images.dtype == torch.uint8
        return [torch.tensor([[0, 0, images.shape[3], images.shape[2]]])]


def test_each_image_gets_its_own_boxes_without_labels(dataset):
    unlabelled = dataset.split("test").take(range(4))
    proposals = propose_split(WholeImage(), unlabelled, CPU)
    assert all(boxes.dtype == np.float32 for boxes in proposals)
    sizes = [unlabelled.image(index).shape for index in range(4)]
    assert [boxes.tolist() for boxes in proposals] == [[[0, 0, width, height]] for height, width, _ in sizes]
    with pytest.raises(InputError, match="test split of demo-objects has no labels"):
        evaluate_proposals(proposals, unlabelled, OPTIONS)


def test_the_true_boxes_behind_a_miss_reach_full_recall(split, tmp_path):
    truth = [split.objects(index)[1] for index in range(len(split))]
    proposals = [np.concatenate([[[0, 0, 1, 1]], boxes]) for boxes in truth]
    evaluate_proposals(proposals, split, OPTIONS, folder=tmp_path).save(tmp_path)
    evaluation = Evaluation.load(tmp_path)
    found, objects = evaluation.arrays["proposals/found"], evaluation.arrays["proposals/objects"]
    assert objects.tolist() == [len(boxes) for boxes in truth]
    assert (recall(found, objects, 1), recall(found, objects, 20)) == (0, 100)
    assert evaluation.ids == split.ids and evaluation.protocol.partial and evaluation.protocol.fingerprint
    pictures = sorted(tmp_path.glob("gallery/*-proposals.png"))
    assert len(pictures) == 8
    with Image.open(pictures[0]) as picture:
        assert picture.getpixel((0, 0)) == (255, 109, 0)


def test_no_proposals_at_all_recall_nothing(split, tmp_path):
    arrays = evaluate_proposals([np.empty((0, 4))] * len(split), split, OPTIONS, folder=tmp_path).arrays
    assert recall(arrays["proposals/found"], arrays["proposals/objects"]) == 0


def test_proposals_of_another_split_are_refused(split):
    with pytest.raises(InputError, match="proposals for 1 images"):
        evaluate_proposals([np.empty((0, 4))], split, OPTIONS)


def test_boxes_with_a_score_column_are_refused(split):
    class Scored:
        def propose(self, images):
            return [torch.zeros(3, 5)]

    with pytest.raises(InputError, match=r"\(3, 5\)"):
        propose_split(Scored(), split, CPU)
