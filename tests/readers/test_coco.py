import json

import numpy as np
import pytest

from exported import SIZE, coco, filled, labels_of, square
from segrepro.errors import InputError
from segrepro.readers.check import check_dataset
from user_folders import LABELS, define, make_folder, opened, save, write

coder = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SMALL, LARGE = [square(4, 4, 8, 8)], [square(2, 2, 20, 12)]


def val(root, shapes, **options):
    coco(root / "annotations/instances_val2017.json", root / "val2017", {"a.jpg": shapes}, **options)
    return root


def test_every_encoding_gives_pycocotools_pixels(tmp_path):
    from pycocotools.coco import COCO

    random, drawn = np.random.default_rng(0), {}
    for n in range(10):
        noise = np.asfortranarray(random.random(SIZE) < 0.4, np.uint8)
        flat = np.concatenate([[0], noise.ravel("F")])
        counts = np.diff([0, *np.flatnonzero(np.diff(flat)), noise.size]).tolist()
        drawn[f"polygons{n}.jpg"] = [(3, random.uniform(-2, 32, (2, 14)).round(2).tolist())]
        drawn[f"packed{n}.jpg"] = [(3, {"size": SIZE, "counts": coder.encode(noise)["counts"].decode()})]
        drawn[f"plain{n}.jpg"] = [(3, {"size": SIZE, "counts": counts})]
    theirs = COCO(coco(tmp_path / "val.json", tmp_path / "images", drawn))
    assert labels_of(tmp_path) == {
        theirs.imgs[each["image_id"]]["file_name"][:-4]: (2 * theirs.annToMask(each)).tolist()
        for each in theirs.anns.values()
    }


@pytest.mark.parametrize(
    ("rule", "inner"), [("", 1), ('overlaps = "last"', 2), ('overlaps = "void"', -1), ("void = 1", -1)]
)
def test_the_rule_for_overlaps(tmp_path, rule, inner):
    val(tmp_path, [(1, SMALL), (3, LARGE), (3, [square(10, 4, 25, 6)])])
    dog = 1 if rule == "void = 1" else 2
    expected = filled((dog, 2, 2, 20, 12), (dog, 10, 4, 25, 6), (inner, 4, 4, 8, 8))
    assert labels_of(define(tmp_path, f"[options]\n{rule}")) == {"a": expected.tolist()}


def test_the_official_layout(tmp_path):
    val(tmp_path, [(1, SMALL), (3, LARGE)])
    coco(
        tmp_path / "annotations/instances_train2017.json",
        tmp_path / "train2017",
        {"a.jpg": [], "b.jpg": [(1, SMALL)]},
    )
    coco(tmp_path / "annotations/person_keypoints_val2017.json", None, {"a.jpg": []})
    dataset = opened(tmp_path)
    assert dataset.classes == ("background", "cat", "dog") and not check_dataset(dataset).faults
    assert dataset.to_file_ids(np.arange(3)).tolist() == [0, 1, 3]
    assert labels_of(tmp_path, "train")["a"] == filled().tolist()
    assert dataset.reader.image_path("train", "a") == tmp_path / "train2017/a.jpg"
    assert dataset.split("val").objects(0)[1].tolist() == [[4, 4, 8, 8], [2, 2, 20, 12]]

    before = dataset.split("val").fingerprint
    assert opened(val(tmp_path, [(1, SMALL)])).split("val").fingerprint != before


@pytest.mark.parametrize(
    ("categories", "classes", "value"),
    [
        ([(0, "pets", "none"), (1, "cat", "pets")], ("background", "cat"), 1),
        ([(0, "cat", "none"), (1, "cat", "cat")], ("background", "cat"), 1),
        ([(0, "ant"), (1, "cat")], ("background", "ant", "cat"), 2),
        ([(1, "cat"), (0, "_background_")], ("_background_", "cat"), 1),
    ],
)
def test_there_is_one_background_and_no_class_for_a_mere_parent(tmp_path, categories, classes, value):
    coco(tmp_path / "valid/_annotations.coco.json", tmp_path / "valid", {"a.jpg": [(1, SMALL)]}, categories)
    assert opened(tmp_path).classes == classes
    assert labels_of(tmp_path) == {"a": filled((value, 4, 4, 8, 8)).tolist()}


def test_one_file_is_divided_and_its_photos_are_found_by_name(tmp_path):
    path = coco(tmp_path / "result.json", tmp_path / "photos", {f"{n}.jpg": [(1, SMALL)] for n in range(9)})
    write(path, path.read_text().replace('"file_name": "', '"file_name": "C:\\\\Users\\\\me\\\\'))
    train, held_out = labels_of(tmp_path, "train"), labels_of(tmp_path)
    assert held_out and sorted([*train, *held_out]) == list("012345678")
    (tmp_path / "photos" / f"{min(held_out)}.jpg").unlink()
    with pytest.raises(InputError, match="lacks files"):
        labels_of(tmp_path)


def test_masks_come_before_a_json_beside_them(tmp_path):
    coco(make_folder(tmp_path) / "val.json", None, {"c.jpg": []})
    assert labels_of(tmp_path) == {"c": LABELS}


@pytest.mark.parametrize(("rule", "value"), [("fill", 1), ("void", -1), ("skip", 0)])
def test_a_box_stops_until_its_rule_is_chosen(tmp_path, rule, value):
    with pytest.raises(InputError, match=f'annotation 0, is a box.*boxes = "{rule}"'):
        opened(val(tmp_path, [(1, [])]))
    toml = define(tmp_path, f'[options]\nboxes = "{rule}"')
    assert labels_of(toml) == {"a": filled((value, 2, 2, 6, 6)).tolist()}


def test_rival_files_stop_until_one_is_chosen(tmp_path):
    coco(val(tmp_path, [(1, SMALL)]) / "annotations/stuff_val2017.json", None, {"a.jpg": []})
    with pytest.raises(InputError, match=r'stuff_val2017.*files = "annotations/instances_val2017.json"'):
        opened(tmp_path)
    for files in '"annotations/instances_*.json"', '{ val = "annotations/instances_val2017.json" }':
        assert (
            labels_of(define(tmp_path, f"[options]\nfiles = {files}"))["a"]
            == filled((1, 4, 4, 8, 8)).tolist()
        )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, SMALL), "category 2, which is not listed"),
        ((1, [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]), "fractions"),
        ((1, [[1, 1, 5, 1, 5, 5, 1]]), "x, y pairs"),
        ((1, [[1, 1, 1e9, 1, 5, 5]]), "near the image"),
        ((1, [["a"] * 6]), "does not follow COCO's format"),
        ((1, {"size": SIZE, "counts": [5, 5]}), "do not cover"),
        ((1, {"size": SIZE[::-1], "counts": [300, 300]}), "do not cover"),
        ((1, {"size": SIZE}), "it has no 'counts'"),
    ],
)
def test_faults_name_their_cause(tmp_path, shape, message):
    with pytest.raises(InputError, match=message):
        labels_of(val(tmp_path, [shape]))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", {"shapes": [], "imagePath": "a.jpg"}, "labelme's JSON.*labelme2voc"),
        (
            "p.json",
            {"images": [{"file_name": 1}], "categories": [], "annotations": [{"segments_info": []}]},
            "panoptic",
        ),
        ("a.json", [{"annotation_id": 1, "annotator": 1}], "JSON-MIN"),
        ("annotations.xml", "", "CVAT's XML"),
        ("ds/ann/a.jpg.json", {}, "Supervisely"),
        ("train/data-00000-of-00001.arrow", "", "to_parquet"),
        ("imagesTr/a.nii.gz", "", "medical volumes"),
        ("masks/task-1-annotation-2-by-1-tag-cat-0.png", "", 'Label Studio.*as "JSON"'),
    ],
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, name, text, message):
    save(tmp_path / "images/a.jpg", np.zeros(SIZE, np.uint8))
    write(tmp_path / name, json.dumps(text))
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def test_points_in_pairs_are_one_polygon_and_two_points_are_a_box(tmp_path):
    val(tmp_path / "pairs", [(1, np.reshape(SMALL, (-1, 2)).tolist())])
    assert labels_of(tmp_path / "pairs") == {"a": filled((1, 4, 4, 8, 8)).tolist()}
    with pytest.raises(InputError, match="is a box"):
        opened(val(tmp_path / "box", [(1, [[4, 4, 8, 8]])]))


def test_the_names_of_photos_do_not_make_them_masks(tmp_path):
    coco(tmp_path / "val.json", tmp_path / "images", {"segment.png": [(1, SMALL)]})
    write(tmp_path / "classes.txt", "cat\ndog")
    assert labels_of(tmp_path) == {"segment": filled((1, 4, 4, 8, 8)).tolist()}
