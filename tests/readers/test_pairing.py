import pytest

from segrepro.errors import InputError
from segrepro.readers.io.names import pair
from segrepro.readers.io.pairing import find_images, find_masks
from user_folders import write


def touch(folder, *names):
    return [write(folder / name, "") for name in names]


def test_files_pair_by_relative_stem_and_orphans_are_named(tmp_path):
    images = touch(tmp_path / "i", "a/1.JPG", "b/1.jpeg", "v1.2 caf\u00e9.png", "0 first.jpg")
    masks = touch(tmp_path / "m", "a/1.png", "b/1.PNG", "v1.2 cafe\u0301.npy", "z last.tif")
    photos, truths = find_images(tmp_path / "i"), find_masks(tmp_path / "m")
    pairs = pair(photos, truths).pairs
    assert list(pairs) == ["a/1", "b/1", "v1.2 café"]
    assert [(photos[a], truths[b]) for a, b in pairs.items()] == list(zip(images[:3], masks[:3], strict=True))


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{:02}_test", "{:02}_manual1"),
        ("{:02}_manual1", "{:02}_pred"),
        ("img_{}", "mask_{}"),
        ("image{:03}", "label{:03}"),
        ("{}", "pred-{}"),
        ("scan {}", "scan {}.jpg"),
        ("case_{:03}_0000", "case_{:03}"),
        ("ulm/ulm_{:06}_000019_leftImg8bit", "ulm_{:06}_000019_gtFine_labelIds"),
        ("a/{}_sat", "a/{}_mask"),
    ],
)
def test_names_pair_by_what_they_share_whatever_each_adds(first, second, count):
    expected = {first.format(n): second.format(n) for n in range(count)}
    assert pair(expected, set(expected.values())).pairs == expected
    assert pair([*expected, first.format(77)], set(expected.values())).pairs == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["frame_01"], ["frame_02"]),
        (["a_1", "b_1"], ["a_2", "b_2"]),
        (["ADE_train_1", "ADE_train_2"], ["ADE_val_1", "ADE_val_2"]),
        (["a/1", "a/2"], ["b/1", "b/2"]),
        (["a/1", "b/1"], ["1"]),
        (["img1", "img2"], ["img10", "img20"]),
    ],
)
def test_names_of_other_images_do_not_pair(first, second):
    assert not pair(first, second).pairs


def test_two_kinds_of_partner_need_a_pattern():
    photos, masks = ["1", "2"], ["1_ann_x7", "2_ann_y9", "1_1stHO", "2_1stHO", "1_2ndHO", "2_2ndHO"]
    with pytest.raises(InputError, match=r"1 could pair with 1_\w+HO or 1_\w+HO.*\{\}_1stHO"):
        pair(photos, masks)
    assert pair(photos, masks, (None, "{}_2ndHO.png")).pairs == {"1": "1_2ndHO", "2": "2_2ndHO"}
    assert pair(photos, masks, (None, "{}_ann_*")).pairs == {"1": "1_ann_x7", "2": "2_ann_y9"}
    with pytest.raises(InputError, match="needs one"):
        pair(photos, masks, (None, "*_ann"))


def test_litter_is_skipped(tmp_path):
    litter = ["._a.png", ".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX/a.png", "@eaDir/a.png/t.jpg"]
    touch(tmp_path, "a.png", ".ipynb_checkpoints/a-checkpoint.png", "a.png:Zone.Identifier", *litter)
    assert list(find_masks(tmp_path)) == ["a"]


def test_duplicates_are_named(tmp_path):
    touch(tmp_path, "a.png", "a.tif")
    with pytest.raises(InputError, match=r"a\.png and .*a\.tif name the same image"):
        find_masks(tmp_path)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "elsewhere/a.png", "masks/b.png")
    (tmp_path / "masks/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "masks/again").symlink_to(tmp_path / "masks")
    assert list(find_masks(tmp_path / "masks")) == ["b", "linked/a"]
