import hashlib

import numpy as np
import pytest

from official_files import opened
from segrepro.errors import InputError, MissingDataError
from segrepro.protocols import CHANNELS, VOID
from segrepro.readers.synthetic import demo, scenes


def read_all(split):
    return [(split.image(index), split.labels(index)) for index in range(len(split))]


@pytest.mark.parametrize(
    ("pictures", "expected"),
    [("panoramas", "e9b2b83e2c33b359"), ("scenes", "0d842d81800dd8f3"), ("objects", "606ccaa23f8b1aa5")],
)
def test_pictures_are_the_same_everywhere(pictures, expected):
    """Other pictures need another name in `pictures`, or stored runs would pass for runs on them."""
    dataset = opened(
        "demo-objects" if pictures == "objects" else "demo", None, options={"pictures": pictures}
    )
    digest = hashlib.sha256()
    for image, labels in read_all(dataset.split("val")):
        digest.update(image.tobytes() + labels.astype("<i2").tobytes())
    assert digest.hexdigest()[:16] == expected


def test_runs_on_the_square_scenes_never_pass_for_runs_on_the_demo():
    squares = opened("demo", None, options={"pictures": "scenes"})
    assert squares.split("train").fingerprint != opened("demo", None).split("train").fingerprint


def test_planning_generates_nothing(monkeypatch):
    demo._scene.cache_clear()
    monkeypatch.setattr(scenes, "generate_panorama", lambda *_: pytest.fail("generated a scene"))
    dataset = opened("demo", None)
    splits = [dataset.split(name, "rgb+hha") for name in ("train", "val", "test")]
    assert [len(split) for split in splits] == [256, 64, 64]
    assert len({split.fingerprint for split in splits}) == 3
    assert all(split.generated and not split.partial for split in splits)


@pytest.mark.parametrize("modality", CHANNELS)
def test_a_caller_cannot_spoil_the_kept_picture(modality):
    split = opened("demo", None).split("test", modality)
    first = split.image(0)
    kept = first.copy()
    first[:] = 0
    assert kept.shape == (64, 256, CHANNELS[modality]) and kept.dtype == np.uint8 and kept.any()
    assert np.array_equal(split.image(0), kept)


def test_only_a_clue_at_one_end_tells_the_grounds_apart():
    dataset = opened("demo", None)
    number = dataset.classes.index
    clues = {number("road"): number("car"), number("sea"): number("boat"), number("grass"): number("tree")}
    looks, without_clue = {ground: [] for ground in clues}, []
    for image, labels in read_all(dataset.split("train")):
        present = set(np.unique(labels).tolist()) - {VOID}
        (ground,) = present & clues.keys()
        assert present & set(clues.values()) <= {clues[ground]}
        columns = np.nonzero(labels == clues[ground])[1]
        assert (columns < 64).all() or (columns >= 192).all()
        without_clue += [] if len(columns) else [ground]
        pixels = image[labels == ground]
        looks[ground].append([*pixels.mean(axis=0), *pixels.std(axis=0)])
    assert [without_clue.count(ground) for ground in clues] == [12, 12, 12]
    gap = np.ptp([np.mean(each, axis=0) for each in looks.values()], axis=0)
    assert (gap < 0.5 * np.std(looks[number("road")], axis=0)).all()


def test_the_reported_scenes_hold_every_class_and_a_little_void():
    dataset = opened("demo", None)
    labels = np.stack([labels for _, labels in read_all(dataset.split(dataset.report_split))])
    void, *shares = np.bincount(labels.ravel() + 1) / labels.size
    assert 0 < void < 0.02
    assert len(shares) == 8 and min(shares) > 0.01 and max(shares) < 0.45


@pytest.mark.parametrize(("pictures", "centimetres"), [("scenes", 10), ("panoramas", 15)])
def test_hha_finds_the_scenes_level_ground(pictures, centimetres):
    """The ground reaches 9.6 m, where an error of one degree in gravity is 17 cm."""
    split = opened("demo", None, options={"pictures": pictures}).split("test", "hha")
    grass = split.dataset.classes.index("grass")
    ground = np.concatenate([split.image(index)[split.labels(index) == grass] for index in range(24)])
    assert np.median(ground[:, 1]) <= centimetres
    assert abs(np.median(ground[:, 2]) - 38) <= 2


def test_objects_are_labelled_as_in_voc():
    split = opened("demo-objects", None).split("train")
    counts, sides, sizes = [], [], set()
    for index in range(64):
        labels, (instances, boxes) = split.labels(index), split.objects(index)
        assert np.array_equal(instances > 0, labels > 0)
        assert all(len(np.unique(labels[instances == one + 1])) == 1 for one in range(len(boxes)))
        assert not ((labels[:, 1:] > 0) & (labels[:, :-1] == 0)).any(), "an object lacks its void rim"
        counts.append(len(boxes))
        sides += (boxes[:, 2:] - boxes[:, :2]).max(axis=1).tolist()
        sizes.add(labels.shape)
    assert set(counts) == {0, 1, 2, 3}
    assert min(sides) <= 12 and max(sides) >= 56
    assert sizes == {(72, 96), (96, 72), (80, 96)}


def test_objects_have_no_depth_and_no_test_labels():
    dataset = opened("demo-objects", None)
    assert dataset.report_split == "val" and not dataset.split("test").labelled
    with pytest.raises(MissingDataError, match="no depth"):
        dataset.split("train", "hha")


def test_a_mistyped_option_is_refused():
    with pytest.raises(InputError, match='Did you mean "pictures"'):
        opened("demo", None, options={"picture": "objects"})
