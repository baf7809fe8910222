import numpy as np
import pytest

from official_files import opened, write_ids, write_lines, write_mat, write_photo
from segrepro.errors import InputError, MissingDataError

# aeroplane, motorbike (258, which is aeroplane again in 8 bits), wood; unknown, accordion, table.
RAW = np.array([[2, 258, 458], [431, 1, 397]], np.uint16)
SIXTY = np.array([[1, 34, 59], [0, 0, 50]])


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2010"
    for split, stem in (("train", "a"), ("val", "b")):
        write_lines(root / f"ImageSets/Main/{split}.txt", [stem])
        write_lines(root / f"ImageSets/Segmentation/{split}.txt", ["not_these"])
        write_photo(root / f"JPEGImages/{stem}.jpg")
    return root


def assert_both_protocols(data):
    sixty, fifty_nine = (
        opened(name, data, train=1, val=1) for name in ("pascal-context", "pascal-context-59")
    )
    assert sixty.split("val").labels(0).tolist() == SIXTY.tolist()
    assert fifty_nine.split("val").labels(0).tolist() == (SIXTY - 1).tolist()
    return sixty, fifty_nine


@pytest.mark.parametrize("folder", ["VOCdevkit/VOC2010/trainval", "trainval", "pascal-context/trainval"])
def test_the_official_files(tmp_path, voc, folder):
    write_mat(tmp_path / folder / "b.mat", LabelMap=RAW)
    sixty, fifty_nine = assert_both_protocols(tmp_path)
    names = ["aeroplane", "motorbike", "wood", "background", "background", "table"]
    assert [sixty.classes[index] for index in SIXTY.ravel()] == names
    assert fifty_nine.classes == sixty.classes[1:]
    assert sixty.to_file_ids(SIXTY).tolist() == [[2, 258, 458], [0, 0, 397]]
    assert sixty.from_file_ids(sixty.to_file_ids(SIXTY), "a prediction").tolist() == SIXTY.tolist()


def test_mmsegmentations_layout(voc):
    (voc / "ImageSets/Main").rename(voc / "ImageSets/SegmentationContext")
    write_ids(voc / "SegmentationClassContext/b.png", SIXTY)
    sixty, _ = assert_both_protocols(voc)
    assert sixty.to_file_ids(SIXTY).tolist() == SIXTY.tolist()


@pytest.mark.parametrize(
    ("name", "ids", "dtype"),
    [("pc459_val/b.tif", RAW - 1, np.uint16), ("pc59_val/b.png", (SIXTY - 1) % 256, np.uint8)],
)
def test_detectron2s_layouts_hold_only_val(voc, name, ids, dtype):
    write_ids(voc / "annotations_detectron2" / name, ids, dtype)
    sixty, _ = assert_both_protocols(voc)
    with pytest.raises(MissingDataError, match=r"trainval\.tar\.gz"):
        sixty.split("train")


def test_converted_masks_follow_the_list_that_made_them(voc):
    names = opened("pascal-context-59", voc).classes[::-1]
    lines = [f"{line}: {name.replace('table', 'diningtable')}" for line, name in enumerate(names, 1)]
    write_lines(voc / "59_labels.txt", lines)
    write_ids(voc / "annotations_detectron2/pc59_val/b.png", np.where(SIXTY, 59 - SIXTY, 255))
    assert_both_protocols(voc)


def test_each_missing_download_is_named(tmp_path, voc):
    with pytest.raises(MissingDataError, match=r"trainval, which comes from trainval\.tar\.gz"):
        opened("pascal-context", tmp_path).split("val")
    (voc / "ImageSets/Main/val.txt").unlink()
    with pytest.raises(MissingDataError, match=r"val\.txt, which comes from VOCtrainval_03-May-2010\.tar"):
        opened("pascal-context", tmp_path).split("val")


def test_an_id_past_the_raw_labels_is_refused(voc):
    write_mat(voc / "trainval/b.mat", LabelMap=RAW + 2)
    with pytest.raises(InputError, match="id 460"):
        opened("pascal-context", voc, val=1).split("val").labels(0)
