import shutil

import h5py
import numpy as np
import pytest

from official_files import opened, write_ids, write_lines, write_mat, write_photo
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError, MissingDataError
from segrepro.scoring.folders import score_split

CONTAINER = "nyu_depth_v2_labeled.mat"
MAPPING = (np.arange(894)[None] % 40 + 1).astype(np.uint8)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """Two frames, indexed as HDF5 shows MATLAB's arrays: frame, (colour,) column, row."""
    root = tmp_path_factory.mktemp("data") / "nyudv2"
    write_mat(root / "splits.mat", trainNdxs=np.uint16([[1]]), testNdxs=np.uint16([[2]]))
    write_mat(root / "classMapping40.mat", mapClass=MAPPING)
    # A level camera 1.2 m above the floor, 4 m from a wall. The toolbox counts rows from 1.
    below_axis = (np.arange(1, 481) - 253.736166) / 519.469611
    depths = np.broadcast_to(1.2 / below_axis.clip(1.2 / 4), (2, 640, 480)).astype(np.float32)
    with h5py.File(root / CONTAINER, "w", userblock_size=512) as file:
        images = file.create_dataset("images", (2, 3, 640, 480), np.uint8)
        labels = file.create_dataset("labels", (2, 640, 480), np.uint16)
        instances = file.create_dataset("instances", (2, 640, 480), np.uint8)
        file["depths"] = depths
        file["rawDepths"] = np.where(np.arange(640)[:, None] < 500, depths, 0)
        images[1, :, 50, 47] = 10, 20, 30
        labels[1, 40:44, 45] = 1, 1, 894, 257
        instances[1, 40:44, 45] = 1, 2, 1, 1
    with (root / CONTAINER).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return root


@pytest.fixture
def copy(official, tmp_path):
    return shutil.copytree(official, tmp_path / "nyudv2")


def split_of(data, modality="rgb", **keywords):
    return opened("nyudv2", data, train=1, test=1, **keywords).split("test", modality)


def test_frames_are_upright_unmirrored_and_cropped(official):
    split = split_of(official.parent)
    image, labels = split.image(0), split.labels(0)
    assert split.ids == ("img_5002",) and split.dataset.split("train").ids == ("img_5001",)
    assert image.shape == (425, 560, 3) and image.dtype == np.uint8 and image.flags.c_contiguous
    assert image[2, 10].tolist() == [10, 20, 30] and image.sum() == 60
    assert labels[0, :5].tolist() == [0, 0, 13, 16, -1]
    assert split.dataset.to_file_ids(labels)[0, :5].tolist() == [1, 1, 14, 17, 0]


def test_instance_numbers_restart_in_each_class(official):
    assert sorted(split_of(official).objects(0)[1].tolist()) == [[x, 0, x + 1, 1] for x in range(4)]


def test_the_crop_can_be_lifted(official):
    assert split_of(official, options={"crop": [0, 480, 0, 640]}).image(0)[47, 50].tolist() == [10, 20, 30]
    with pytest.raises(InputError, match="not within a frame"):
        split_of(official, options={"crop": [45, 40, 470, 600]})


def test_depth_inputs(official):
    assert split_of(official, "rgbd").image(0)[2, 10].tolist() == [10, 20, 30, 177]  # 255 ln 8 / ln 20
    encoded = split_of(official, "rgb+hha").image(0)[..., 3:].astype(int)
    # Row 254 of the toolbox's frame looks straight ahead, and row 461 meets the floor at 3 m.
    assert np.abs(encoded[253 - 45, 100] - (78, 120, 128)).max() <= 1
    assert np.abs(encoded[460 - 45, 100] - (103, 0, 38)).max() <= 1
    assert encoded[200, 520, 2] == 218, "the sensor saw nothing there"


def test_the_mapping_is_part_of_the_fingerprint(copy):
    before = split_of(copy).fingerprint
    write_mat(copy / "classMapping40.mat", mapClass=MAPPING[:, ::-1])
    assert split_of(copy).fingerprint != before


@pytest.mark.parametrize("name", [CONTAINER, "splits.mat", "classMapping40.mat"])
def test_a_missing_file_is_named(copy, name):
    (copy / name).unlink()
    with pytest.raises(MissingDataError, match=name):
        split_of(copy)


def test_a_wrong_container_is_refused(copy):
    write_mat(copy / "splits.mat", trainNdxs=[[1]], testNdxs=[[0]])
    with pytest.raises(InputError, match="no frame 0 of images"):
        split_of(copy).image(0)
    with (copy / CONTAINER).open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(InputError, match="cut short"):
        split_of(copy).image(0)


def write_prepared(root, images, masks, line, size=(480, 640)):
    ids = np.zeros(size)
    ids[(45, 40) if size == (480, 640) else (0, 0)] = 40
    write_photo(root / images / "7.jpg", size)
    write_ids(root / masks / "7.png", ids)
    write_lines(root / "test.txt", [line])


@pytest.mark.parametrize(
    "layout",
    [
        ("images", "labels40", "7"),
        ("images", "labels40", "7", (425, 560)),
        ("RGB", "Label", "7"),
        ("RGB", "Label", "RGB/7.jpg\tLabel/7.png"),
    ],
)
def test_prepared_layouts_are_cropped_once_and_lack_depth(tmp_path, layout):
    write_prepared(tmp_path / "NYUDepthv2", *layout)
    split = split_of(tmp_path)
    assert split.image(0).shape == (425, 560, 3)
    assert split.labels(0)[0, :2].tolist() == [39, -1]
    for modality in ("rgbd", "hha", "rgb+hha"):
        with pytest.raises(MissingDataError, match=CONTAINER):
            split_of(tmp_path, modality)


def test_stored_hha_is_used_and_stored_depth_is_not(tmp_path):
    write_prepared(tmp_path, "RGB", "Label", "7")
    write_photo(tmp_path / "HHA/7.png", (480, 640), (1, 2, 3))
    write_photo(tmp_path / "Depth/7.png", (480, 640))
    assert split_of(tmp_path, "hha").image(0)[0, 0].tolist() == [1, 2, 3]
    with pytest.raises(MissingDataError, match="metric depth"):
        split_of(tmp_path, "rgbd")


def test_resized_frames_are_refused(tmp_path):
    write_prepared(tmp_path, "images", "labels40", "7", (288, 384))
    with pytest.raises(InputError, match=r"7\.png is 384×288"):
        split_of(tmp_path).labels(0)


def test_predictions_of_whole_frames_are_cropped_as_the_truth_is(official, tmp_path):
    whole = np.ones((480, 640), np.uint8)
    whole[45, 40:44] = 1, 1, 14, 17
    np.save(tmp_path / "img_5002.npy", whole)
    evaluation = score_split(tmp_path, split_of(official), EvaluationOptions())
    assert evaluation.counts["plain"].sum(axis=(0, 2)).tolist() == [4, 4, 4]
