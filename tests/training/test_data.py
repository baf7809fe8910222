from collections import Counter

import numpy as np
import pytest
import torch

from segrepro.catalog.definitions import Recipe
from segrepro.protocols import VOID
from segrepro.readers.split import Split
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Sampler, hold_out, usable_proposals
from small_training import make_dataset, open_split
from user_folders import save, write


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_split(make_dataset(tmp_path_factory.mktemp("data")))


@pytest.fixture(scope="module")
def decoded(split, tmp_path_factory):
    return Decoded(split, tmp_path_factory.mktemp("cache"), objects=True)


def recipe(**fields):
    return Recipe(lr=1, steps=1, **fields)


def batches(decoded, images=range(10), proposals=None, device="cpu", **fields):
    sampler = Sampler(decoded, np.array(images), recipe(**fields), 0, proposals)
    return Batches(decoded, sampler, torch.device(device), boxes=True)


def drawn(sampler, steps):
    return [draw.image for step in range(steps) for draw in sampler.draws(step)]


def test_each_epoch_holds_each_training_image_once_and_no_held_out_one(decoded):
    images, held = hold_out(10, recipe())
    order = drawn(Sampler(decoded, images, recipe(batch_size=4), 0), 4)
    assert len(held) == 2
    assert sorted(order[:8]) == sorted(order[8:]) == sorted(set(range(10)) - set(held))
    assert order[:8] != order[8:]
    assert order != drawn(Sampler(decoded, images, recipe(batch_size=4), 1), 4)


def test_an_image_with_a_rare_class_is_drawn_more_often(decoded):
    # Only image 0 holds class 2, so its weight is √(0.9 / 0.1) = 3, against 1 for the other nine.
    counts = Counter(
        drawn(Sampler(decoded, np.arange(10), recipe(batch_size=10, rare_class_share=0.9), 0), 120)
    )
    assert counts[0] == pytest.approx(300, rel=0.05)
    assert counts[5] == pytest.approx(100, rel=0.1)


def test_class_weights_follow_the_pixel_shares_of_the_training_images_alone(split, decoded):
    labels = np.concatenate([split.labels(image).ravel() for image in range(5)])
    shares = np.bincount(labels[labels != VOID]) / (labels != VOID).sum()
    weights = Sampler(decoded, np.arange(5), recipe(class_weight_power=0.5), 0).class_weights()
    np.testing.assert_allclose(weights, shares**-0.5 / np.sqrt(shares).sum(), rtol=1e-6)


def test_without_augmentation_a_batch_is_its_images_padded_with_void(split, decoded):
    (batch,) = batches(decoded, [0, 1], batch_size=2, flip=False).stream(range(1))
    assert batch.images.shape == (2, 3, 16, 16)
    wide = 0 if batch.labels[0, 0, 15] != VOID else 1
    np.testing.assert_array_equal(batch.images[wide, :, :12].permute(1, 2, 0), split.image(0))
    np.testing.assert_array_equal(batch.labels[wide, :12], split.labels(0))
    assert (batch.labels[wide, 12:] == VOID).all()
    assert (batch.labels[1 - wide, :, 12:] == VOID).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"scales": (2.0, 3.0)},
        {"scales": (2.0,), "crop": (12, 10)},
        {"resize": (48, 48)},
        {"shorter_side": 36},
    ],
)
def test_pixels_labels_and_boxes_move_together(decoded, fields):
    flipped = set()
    for batch in batches(decoded, range(1, 10), batch_size=3, **fields).stream(range(6)):
        for image, labels, boxes in zip(batch.images, batch.labels, batch.boxes, strict=True):
            red = image[0][labels != VOID].float() / 100
            assert (red - labels[labels != VOID]).abs().max() < 0.75  # interpolation blurs corners
            flipped.add(bool(image[2, 0, 0] > image[2, 0, 5]))
            rows, columns = (labels == 1).nonzero().T
            tight = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if len(rows) else []
            np.testing.assert_allclose(boxes, np.reshape(tight, (-1, 4)), atol=0.51)
    assert flipped == {True, False}


def test_the_longer_side_limits_the_shorter(decoded):
    (batch,) = batches(decoded, [0], shorter_side=60, longer_side=32).stream(range(1))
    assert batch.labels.shape == (1, 24, 32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_resident_data_gives_the_same_batches(decoded, device):
    fields = {"batch_size": 4, "scales": (0.7, 1.0, 1.4), "crop": (10, 10)}
    resident = batches(decoded, device=device, **fields)
    resident.keep_resident()
    for ours, plain in zip(
        resident.stream(range(3)), batches(decoded, **fields).stream(range(3)), strict=True
    ):
        assert torch.equal(ours.labels.cpu(), plain.labels)
        assert torch.equal(ours.images.cpu(), plain.images)


def test_poor_and_elongated_proposals_are_dropped():
    objects = np.array([[0, 0, 10, 10], [20, 0, 24, 20]], np.float32)
    proposals = np.array([[0, 0, 10, 5], [0, 0, 10, 4.9], [20, 0, 24, 20], [50, 50, 60, 60]], np.float32)
    assert usable_proposals(proposals, objects, recipe()).tolist() == [[0, 0, 10, 5]]
    assert not len(usable_proposals(proposals, objects[:0], recipe()))


def test_proposal_crops_are_the_usable_boxes_or_else_the_whole_image(decoded):
    proposals = [decoded.boxes(0), np.empty((0, 4), np.float32)]
    crop, whole = (
        next(batches(decoded, [n], proposals, regions="proposals").stream(range(1))) for n in (0, 1)
    )
    assert crop.labels.tolist() == [[[2] * 4] * 6]
    assert whole.labels.shape == (1, 16, 12)


def test_an_object_crop_relabels_its_neighbours_as_background(tmp_path):
    ids = np.array([[1, 1, 2, 2], [1, 1, 2, 255]], np.uint8)
    for name, shade in (("train/a.png", 0), ("val/b.png", 1)):
        save(tmp_path / "images" / name, np.full((2, 4, 3), shade, np.uint8))
        save(tmp_path / "masks" / name, ids)
    write(tmp_path / "classes.txt", "background\ncat\ndog\n")
    decoded = Decoded(open_split(tmp_path), tmp_path / "cache", objects=True)
    stream = batches(decoded, [0], regions="objects", region_margin=9, flip=False).stream(range(12))
    assert {tuple(batch.labels.flatten().tolist()) for batch in stream} == {
        (1, 1, 0, 0, 1, 1, 0, VOID),
        (0, 0, 2, 2, 0, 0, 2, VOID),
    }


def test_more_classes_than_a_byte_holds(tmp_path):
    ids = np.array([[0, 255, 256, 299]], np.uint16)
    for name, shade in (("train/a.png", 0), ("val/b.png", 1)):
        save(tmp_path / "images" / name, np.full((1, 4, 3), shade, np.uint8))
        save(tmp_path / "masks" / name, ids)
    write(tmp_path / "classes.txt", "".join(f"class{n}\n" for n in range(300)))
    decoded = Decoded(open_split(tmp_path), tmp_path / "cache", objects=False)
    assert next(batches(decoded, [0], flip=False).stream(range(1))).labels.tolist() == [ids.tolist()]


def test_images_are_decoded_once_unless_the_cache_was_cut_short(split, tmp_path, monkeypatch):
    first = Decoded(split, tmp_path, objects=False)
    expected, reads, read = first.rows(9, 0, 12), [], Split.image
    monkeypatch.setattr(Split, "image", lambda self, index: reads.append(index) or read(self, index))
    Decoded(split, tmp_path, objects=False)
    assert not reads
    first.path.write_bytes(first.path.read_bytes()[:-1])
    np.testing.assert_array_equal(Decoded(split, tmp_path, objects=False).rows(9, 0, 12), expected)
    assert sorted(reads) == list(range(10))


def test_class_weights_can_be_counted_on_the_samples_that_are_drawn(decoded):
    fields = {"regions": "objects", "resize": (8, 8), "region_margin": 1.3, "batch_size": 50}
    drawn = list(
        batches(decoded, range(5), class_weight_power=1, class_weights_on="samples", **fields).stream(
            range(10)
        )
    )
    labels = np.concatenate([batch.labels[batch.labels != VOID] for batch in drawn])
    mass = np.bincount(labels) * drawn[0].class_weights.numpy()
    np.testing.assert_allclose(mass, len(labels) / 3, rtol=1e-5)
    (on_images,) = batches(decoded, range(5), class_weight_power=1, **fields).stream(range(1))
    assert on_images.class_weights[1] > 2 * drawn[0].class_weights[1]
