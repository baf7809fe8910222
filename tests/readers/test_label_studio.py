import json

import numpy as np
import pytest

from exported import SIZE, brush, filled, labels_of, region, task
from segrepro.errors import InputError
from segrepro.readers.io.brush import decode_brush
from user_folders import define, opened, save, save_photo, write

pytest.importorskip("pycocotools")
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

CAT = region("brush", "cat", format="rle", rle=brush(filled((90, 3, 3, 9, 9), (255, 4, 4, 8, 8))))
DOG = region("polygon", "dog", points=[[10, 10], [50, 10], [50, 60], [10, 60]])
BOTH = filled((2, 3, 2, 15, 12), (1, 4, 4, 8, 8)).tolist()


def export(root, *tasks):
    for name in "a b", "c":
        save_photo(root / "photos" / f"{name}.jpg", SIZE)
    write(root / "val-project-1-at-2025.json", json.dumps(tasks))
    return root


def test_a_hand_packed_brush():
    """Eight values: a repeat of five zeros, and then 1, 2 and 200 one by one."""
    header = f"{8:032b} 00111 0010 0011 0111 1111"
    bits = f"{header} 1 00 100 {0:08b} 0 01 0010 {1:08b} {2:08b} {200:08b} 000000".replace(" ", "")
    assert decode_brush(int(bits, 2).to_bytes(13), (1, 2)).tolist() == [[0, 200]]


def test_any_canvas_survives_packing():
    alpha = np.random.default_rng(0).choice([0, 0, 0, 17, 255], (150, 300))
    alpha[20:140] = 0
    assert np.array_equal(decode_brush(bytes(brush(alpha)), alpha.shape), alpha)


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/1/8f2a1b3c-a_b.jpg",
        "/data/local-files/?d=pets%5Cphotos%5Ca%20b.jpg",
        "s3://bucket/a%20b.jpg?signature=x",
    ],
)
def test_brushes_and_polygons_on_photos_found_by_name(tmp_path, address):
    other = {"type": "choices", "value": {"choices": ["indoors"]}}
    export(tmp_path, task(address, [CAT, DOG, other]), task("c.jpg", []), task("d.jpg"))
    save(tmp_path / "masks/task-1-annotation-1-by-1-tag-cat-0.png", np.zeros(SIZE, np.uint8))
    assert opened(tmp_path).classes == ("background", "cat", "dog")
    assert labels_of(tmp_path) == {"a b": BOTH, "c": filled().tolist()}
    assert "1 tasks are not annotated" in opened(tmp_path).reader.notes()[0]


def test_a_class_list_gives_the_order_and_catches_a_stray_label(tmp_path):
    write(export(tmp_path, task("c.jpg", [CAT])) / "classes.txt", "dog\nbird\ncat\n")
    assert labels_of(tmp_path) == {"c": filled((3, 4, 4, 8, 8)).tolist()}
    write(tmp_path / "classes.txt", "dog\ncats\n")
    with pytest.raises(InputError, match='unknown label "cat"'):
        opened(tmp_path)


def test_a_tool_may_take_its_label_from_a_result_of_its_own(tmp_path):
    stroke = CAT | {"type": "brush", "value": {"rle": CAT["value"]["rle"]}}
    label = CAT | {"type": "labels", "value": {"rle": CAT["value"]["rle"], "labels": ["cat"]}}
    assert labels_of(export(tmp_path, task("c.jpg", [stroke, label, DOG]))) == {"c": BOTH}


def test_turned_rectangles_and_ellipses(tmp_path):
    box = region("rectangle", "cat", x=50, y=10, width=30, height=20, rotation=90)
    oval = region("ellipse", "dog", x=80, y=50, radiusX=20, radiusY=10, rotation=90)
    with pytest.raises(InputError, match='boxes = "fill"'):
        opened(export(tmp_path, task("c.jpg", [box, oval])))
    labels = np.array(labels_of(define(tmp_path, '[options]\nboxes = "fill"'))["c"])
    assert np.array_equal(labels == 1, filled((1, 11, 2, 15, 11)))
    down, across = np.indices(SIZE) + 0.5
    radius = np.hypot((across - 24) / 2, (down - 10) / 6)
    assert (labels[radius < 0.85] == 2).all() and (labels[radius > 1.15] != 2).all()


def test_of_several_annotations_none_is_guessed(tmp_path):
    both = task("c.jpg", [DOG], [CAT, DOG], [CAT])
    both["annotations"][2]["was_cancelled"] = True
    with pytest.raises(InputError, match=r'task 7, has 2 annotations.*annotation = "latest"'):
        opened(export(tmp_path, both))
    assert labels_of(define(tmp_path, '[options]\nannotation = "latest"')) == {"c": BOTH}
    assert opened(define(tmp_path, '[options]\nannotation = "first"')).classes == ("background", "dog")
    both["annotations"][1]["ground_truth"] = True
    assert labels_of(export(tmp_path, both)) == {"c": BOTH}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (region("brush", "cat", rle=CAT["value"]["rle"][:-9]), "cut short"),
        (CAT | {"original_width": 31}, "600 pixels in an image of 31×20"),
        (region("bitmask", "cat"), "bitmask region"),
        (DOG | {"type": "polygon"}, "0 labels"),
    ],
)
def test_faults_name_their_cause(tmp_path, result, message):
    with pytest.raises(InputError, match=message):
        labels_of(export(tmp_path, task("c.jpg", [result])))
