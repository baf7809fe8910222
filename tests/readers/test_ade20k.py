import pytest
from PIL import ExifTags, Image

from official_files import opened, write_ids, write_photo
from segrepro.errors import MissingDataError

MASKS = {"annotations": [[0, 1, 3], [150, 13, 13]], "annotations_detectron2": [[255, 0, 2], [149, 12, 12]]}


def write_ade(root, layouts):
    for folder, stem in (("training", "ADE_train_00000001"), ("validation", "ADE_val_00000001")):
        write_photo(root / "images" / folder / f"{stem}.jpg")
        for layout in layouts:
            write_ids(root / layout / folder / f"{stem}.png", MASKS[layout])


@pytest.mark.parametrize("folder", ["ADEChallengeData2016", "ade/ADEChallengeData2016", "."])
@pytest.mark.parametrize("layouts", [["annotations"], ["annotations_detectron2"], list(MASKS)])
def test_each_layout_gives_the_same_labels(tmp_path, folder, layouts):
    write_ade(tmp_path / folder, layouts)
    dataset = opened("ade20k", tmp_path, train=1, val=1)
    val = dataset.split("val")
    assert (dataset.split("train").ids, val.ids) == (("ADE_train_00000001",), ("ADE_val_00000001",))
    assert val.labels(0).tolist() == [[-1, 0, 2], [149, 12, 12]]
    assert [dataset.classes[index] for index in (0, 2, 149, 12)] == ["wall", "sky", "flag", "person"]
    assert dataset.to_file_ids(val.labels(0)).tolist() == MASKS[layouts[0]]


def test_a_few_images_pass_only_as_a_subset(tmp_path):
    write_ade(tmp_path, ["annotations"])
    with pytest.raises(MissingDataError, match="should have 2,000"):
        opened("ade20k", tmp_path).split("val")
    assert opened("ade20k", tmp_path, allow_partial=True).split("val").partial


def test_an_image_without_a_mask_is_named(tmp_path):
    write_ade(tmp_path, ["annotations"])
    write_photo(tmp_path / "images/validation/ADE_val_00000002.jpg")
    with pytest.raises(MissingDataError, match=r"ADE_val_00000002\.png"):
        opened("ade20k", tmp_path, train=1, val=2).split("val")


def test_photos_are_read_as_stored_like_the_official_kit(tmp_path):
    write_ade(tmp_path, ["annotations"])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (3, 2)).save(tmp_path / "images/validation/ADE_val_00000001.jpg", exif=exif)
    assert opened("ade20k", tmp_path, val=1).split("val").image(0).shape == (2, 3, 3)
    assert opened("ade20k", tmp_path, options={"upright": True}, val=1).split("val").image(0).shape == (
        3,
        2,
        3,
    )
