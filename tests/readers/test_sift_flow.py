import numpy as np
import pytest

from official_files import opened, write_lines, write_mat, write_photo
from segrepro.errors import InputError, MissingDataError

SCENES = "spatial_envelope_256x256_static_8outdoorcategories"
IDS = [[0, 1, 28], [33, 25, 25]]


def write_sift_flow(root):
    for name in ("coast_a", "forest_b", "street_c"):
        write_photo(root / "Images" / SCENES / f"{name}.jpg")
        write_mat(root / "SemanticLabels" / SCENES / f"{name}.mat", S=np.array(IDS, np.uint16))
    (root / "Images" / SCENES / "Thumbs.db").touch()
    (root / "Images" / SCENES / "._coast_a.jpg").touch()
    write_lines(root / "TestSet1.txt", [f"{SCENES}\\forest_b.jpg"], "\r\n")
    return root / "SemanticLabels" / SCENES / "forest_b.mat"


@pytest.mark.parametrize("folder", [".", "SiftFlowDataset", "SiftFlowDataset/SiftFlowDataset"])
def test_the_official_layout(tmp_path, folder):
    write_sift_flow(tmp_path / folder)
    dataset = opened("sift-flow", tmp_path, train=2, test=1)
    test = dataset.split("test")
    assert (dataset.split("train").ids, test.ids) == (("coast_a", "street_c"), ("forest_b",))
    assert test.labels(0).tolist() == [[-1, 0, 27], [32, 24, 24]]
    assert [dataset.classes[index] for index in (0, 27, 32, 24)] == ["awning", "sky", "window", "sea"]
    assert test.image(0).shape == (2, 3, 3)
    assert dataset.to_file_ids(test.labels(0)).tolist() == IDS


def test_labels_saved_as_doubles(tmp_path):
    write_mat(write_sift_flow(tmp_path), S=np.array(IDS, float))
    assert opened("sift-flow", tmp_path, test=1).split("test").labels(0)[1].tolist() == [32, 24, 24]


def test_a_short_copy_is_refused_and_a_lost_file_named(tmp_path):
    write_sift_flow(tmp_path).with_stem("coast_a").unlink()
    with pytest.raises(MissingDataError, match="should have 200"):
        opened("sift-flow", tmp_path).split("test")
    with pytest.raises(MissingDataError, match=r"coast_a\.mat"):
        opened("sift-flow", tmp_path, train=2, test=1).split("train")


def test_an_absent_dataset_names_its_download(tmp_path):
    with pytest.raises(MissingDataError, match=r"SiftFlowDataset\.zip.*data fetch sift-flow"):
        opened("sift-flow", tmp_path)


def test_every_truncation_of_a_label_file_is_refused_by_name(tmp_path):
    path = write_sift_flow(tmp_path)
    whole, split = path.read_bytes(), opened("sift-flow", tmp_path, test=1).split("test")
    for length in range(0, len(whole) - 8, 5):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"forest_b\.mat"):
            split.labels(0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"labels": np.ones((2, 3))}, "no array named S"), ({"S": np.full((2, 3), 34)}, "id 34")],
)
def test_a_wrong_label_file_is_refused(tmp_path, variables, message):
    write_mat(write_sift_flow(tmp_path), **variables)
    with pytest.raises(InputError, match=message):
        opened("sift-flow", tmp_path, test=1).split("test").labels(0)
