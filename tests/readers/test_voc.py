import shutil

import numpy as np
import pytest
from scipy.sparse import csc_matrix

from official_files import opened, write_ids, write_lines, write_mat, write_photo
from segrepro.errors import InputError, MissingDataError

VOC_MASK, VOC_LABELS = [[0, 15, 15], [255, 20, 0]], [[0, 15, 15], [-1, 20, 0]]
SBD_MASK = [[7, 7, 7], [0, 0, 0]]
SBD_IDS = {"train": ["both_train", "both_val", "sbd_a"], "val": ["sbd_b"]}
AUGMENTED = ("both_train", "sbd_a", "sbd_b", "voc_train")


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    for split, ids in {"train": ["both_train", "voc_train"], "val": ["both_val"]}.items():
        write_lines(root / f"ImageSets/Segmentation/{split}.txt", ids)
        for stem in ids:
            write_ids(root / f"SegmentationClass/{stem}.png", VOC_MASK, palette=True)
            write_ids(root / f"SegmentationObject/{stem}.png", [[0, 1, 2], [255, 3, 0]], palette=True)
    for stem in (*AUGMENTED, "both_val"):
        write_photo(root / f"JPEGImages/{stem}.jpg")
    return root


def write_sbd(root):
    boundaries = np.empty((20, 1), object)
    boundaries.fill(csc_matrix((2, 3)))
    classes = {"Segmentation": np.array(SBD_MASK, np.uint8), "Boundaries": boundaries, "CategoriesPresent": 7}
    instances = {"Segmentation": np.array([[1, 1, 2], [0, 0, 0]], np.uint8), "Categories": [[7], [7]]}
    for split, ids in SBD_IDS.items():
        write_lines(root / f"{split}.txt", ids)
        for stem in ids:
            write_photo(root / f"img/{stem}.jpg")
            write_mat(root / f"cls/{stem}.mat", GTcls=classes)
            write_mat(root / f"inst/{stem}.mat", GTinst=instances)


def assert_augmented(data):
    dataset = opened("voc2012-aug", data, train=4, val=1)
    train = dataset.split("train")
    assert train.ids == AUGMENTED and not train.partial
    assert [train.labels(index).tolist() for index in range(4)] == [
        VOC_LABELS,
        SBD_MASK,
        SBD_MASK,
        VOC_LABELS,
    ]
    assert dataset.split("val").labels(0).tolist() == VOC_LABELS
    return train


@pytest.mark.parametrize("folder", [".", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_the_official_layout(tmp_path, voc, folder):
    dataset = opened("voc2012", tmp_path / folder, train=2, val=1)
    val = dataset.split("val")
    assert val.labels(0).tolist() == VOC_LABELS
    assert [dataset.classes[index] for index in (0, 15, 20)] == ["background", "person", "tvmonitor"]
    assert dataset.to_file_ids(val.labels(0)).tolist() == VOC_MASK
    assert val.objects(0)[1].tolist() == [[1, 0, 2, 1], [2, 0, 3, 1], [1, 1, 2, 2]]


def test_without_instance_masks_touching_objects_are_one(voc):
    shutil.rmtree(voc / "SegmentationObject")
    assert opened("voc2012", voc, val=1).split("val").objects(0)[1].tolist() == [[1, 0, 3, 1], [1, 1, 2, 2]]


def test_the_test_split_has_its_own_download_and_no_labels(voc):
    with pytest.raises(MissingDataError, match=r"test\.txt.*VOC2012test\.tar"):
        opened("voc2012", voc, test=1).split("test")
    write_lines(voc / "ImageSets/Segmentation/test.txt", ["secret"])
    write_photo(voc / "JPEGImages/secret.jpg")
    test = opened("voc2012", voc, test=1).split("test")
    assert not test.labelled and test.image(0).shape == (2, 3, 3)


@pytest.mark.parametrize("folder", ["benchmark_RELEASE/dataset", "VOCdevkit/VOCaug/dataset", "sbd"])
def test_sbd_adds_its_images_but_never_vocs_val(tmp_path, voc, folder):
    write_sbd(tmp_path / folder)
    (voc / "JPEGImages/sbd_a.jpg").unlink()
    train = assert_augmented(tmp_path)
    assert train.image(1).shape == (2, 3, 3)
    assert train.objects(1)[1].tolist() == [[0, 0, 2, 1], [2, 0, 3, 1]]


@pytest.mark.parametrize("lists", [{"trainaug": AUGMENTED[::-1]}, {"aug": ["sbd_b", "sbd_a"]}, {}])
def test_mmsegmentations_layout_keeps_vocs_own_masks(voc, lists):
    for stem in (*SBD_IDS["train"], *SBD_IDS["val"]):
        write_ids(voc / f"SegmentationClassAug/{stem}.png", SBD_MASK)
    for name, ids in lists.items():
        write_lines(voc / f"ImageSets/Segmentation/{name}.txt", ids)
    assert_augmented(voc)


def test_deeplabs_layout_alone(voc):
    for folder in ("SegmentationClass", "ImageSets"):
        shutil.rmtree(voc / folder)
    for name, ids in {"train_aug": AUGMENTED, "train": AUGMENTED[::3], "val": ["both_val"]}.items():
        lines = [f"/JPEGImages/{stem}.jpg /SegmentationClassAug/{stem}.png" for stem in ids]
        write_lines(voc / f"ImageSets/SegmentationAug/{name}.txt", lines)
        for stem in ids:
            write_ids(voc / f"SegmentationClassAug/{stem}.png", SBD_MASK if "sbd" in stem else VOC_MASK)
    assert_augmented(voc)


def test_detectron2s_layout_has_background_last(voc):
    shutil.rmtree(voc / "SegmentationClass")
    write_ids(voc / "annotations_detectron2_bg/val/both_val.png", [[20, 14, 14], [255, 19, 20]])
    assert opened("voc2012", voc, val=1).split("val").labels(0).tolist() == VOC_LABELS


def test_a_prepared_list_that_holds_a_val_image_is_refused(voc):
    write_lines(voc / "ImageSets/Segmentation/trainaug.txt", ["both_val"])
    write_ids(voc / "SegmentationClassAug/both_val.png", SBD_MASK)
    with pytest.raises(InputError, match=r"share 1 images \(both_val\)"):
        opened("voc2012-aug", voc, train=3, val=1).split("train")


@pytest.mark.parametrize("listed", [True, False])
def test_without_sbd_only_a_subset_is_offered(voc, listed):
    if listed:
        write_lines(voc / "ImageSets/Segmentation/train_aug.txt", AUGMENTED)
    with pytest.raises(
        MissingDataError, match=r"benchmark_RELEASE.*sbd_a\.mat" if listed else "should have 4"
    ):
        opened("voc2012-aug", voc, train=4, val=1).split("train")
    train = opened("voc2012-aug", voc, allow_partial=True, train=4, val=1).split("train")
    assert train.ids == ("both_train", "voc_train") and train.partial
