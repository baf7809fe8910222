import pytest

from exported import SIZE, filled, labels_of, square
from segrepro.errors import InputError
from segrepro.readers.check import check_dataset
from user_folders import define, opened, save_photo, write

pytest.importorskip("cv2")


def line(label, *box):
    """Its corners are at the centres of pixels."""
    points = zip(square(*box), SIZE[::-1] * 4, strict=True)
    return f"{label} {' '.join(f'{(value + 0.5) / side:.6f}' for value, side in points)}\n"


LINES = line(0, 4, 4, 7, 7) + line(1, 2, 2, 19, 11)
EXPECTED = filled((2, 2, 2, 20, 12), (1, 4, 4, 8, 8)).tolist()


def export(root, settings="val: images/val\nnames: [cat, dog]", pattern="{}/val", lines=LINES):
    for name in "ab":
        save_photo(root / pattern.format("images") / f"{name}.jpg", SIZE)
    write(root / pattern.format("labels") / "a.txt", lines)
    write(root / "data.yaml", f"train:\n{settings}")
    return root


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ("path: ../datasets/pets\nval: images/val # 2 images\nnames:\n  0: cat\n  1: no", "{}/val"),
        ("val: ../valid/images\nnc: 2\nnames: ['cat', 'no']", "valid/{}"),
        ("val: D:\\work\\pets\\valid\\images\nnames: [cat, no]", "valid/{}"),
        ("val: [val.txt]\ntest: null\nnames: [cat, no]", "{}/some"),
    ],
)
def test_the_usual_layouts(tmp_path, settings, pattern):
    """The outline belongs to a shape, the smaller is on top, and no label file means background."""
    write(tmp_path / "val.txt", "./images/some/a.jpg\r\n\r\ndata/images/some/b.jpg\n")
    dataset = opened(export(tmp_path, settings, pattern))
    assert dataset.classes == ("background", "cat", "no")
    assert labels_of(tmp_path) == {"a": EXPECTED, "b": filled().tolist()}
    findings = check_dataset(dataset)
    assert not findings.faults and "1 images have no label file" in findings.notes[0]


def test_label_studios_export_has_a_class_list_and_no_splits(tmp_path):
    (export(tmp_path, pattern="{}") / "data.yaml").unlink()
    write(tmp_path / "classes.txt", "cat\ndog\n")
    assert (labels_of(tmp_path, "train") | labels_of(tmp_path))["a"] == EXPECTED


def test_points_are_on_the_upright_photo(tmp_path):
    save_photo(export(tmp_path) / "images/val/a.jpg", SIZE[::-1], orientation=6)
    assert labels_of(tmp_path)["a"] == EXPECTED and not check_dataset(opened(tmp_path)).faults


def test_a_box_stops_until_its_rule_is_chosen(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt, line 1, is a box.*detection export"):
        labels_of(export(tmp_path, lines="1 0.25 0.25 0.2 0.25"))
    assert labels_of(define(tmp_path, '[options]\nboxes = "fill"'))["a"] == filled((2, 4, 2, 11, 8)).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lines": "\n2 0 0 1 0 1 1"}, "line 2, has the class 2"),
        ({"lines": "0 0 0 20 0 20 20"}, "outside 0 to 1"),
        ({"lines": "0 0 0 nan 0 1 1"}, "outside 0 to 1"),
        ({"lines": "0 0,5 0 1 0 1 1"}, "not numbers"),
        ({"lines": "0 0 0 1 0 1 1 0.9"}, "7 numbers"),
        ({"settings": "val: images/val\nnc: 3\nnames: [cat, dog]"}, "nc is 3"),
        ({"settings": "val: images/val\nnames: [cat, dog"}, "not a YAML mapping"),
        ({"settings": "val: images/val"}, "names no classes"),
        ({"settings": "val: absent\nnames: [cat]"}, "absent"),
    ],
)
def test_faults_name_their_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        labels_of(export(tmp_path, **changes))


def test_keypoints_are_not_taken_for_polygons(tmp_path):
    with pytest.raises(InputError, match="keypoints"):
        opened(export(tmp_path, "val: images/val\nnames: [cat, dog]\nkpt_shape: [2, 2]"))


def test_a_label_file_is_found_in_any_case(tmp_path):
    (export(tmp_path) / "labels/val/a.txt").rename(tmp_path / "labels/val/A.txt")
    assert labels_of(tmp_path)["a"] == EXPECTED
