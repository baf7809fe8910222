import pytest

from segrepro.errors import InputError
from segrepro.readers.io.pairing import find_images, find_masks, pair
from user_folders import write


def touch(folder, *names):
    return [write(folder / name, "") for name in names]


def test_files_pair_by_relative_stem_and_orphans_are_named(tmp_path):
    images = touch(tmp_path / "i", "a/1.JPG", "b/1.jpeg", "v1.2 caf\u00e9.png", "0 first.jpg")
    masks = touch(tmp_path / "m", "a/1.png", "b/1.PNG", "v1.2 cafe\u0301.npy", "z last.tif")
    pairing = pair(find_images(tmp_path / "i"), find_masks(tmp_path / "m"))
    assert list(pairing.pairs) == ["a/1", "b/1", "v1.2 café"]
    assert list(pairing.pairs.values()) == list(zip(images[:3], masks[:3], strict=True))
    assert (pairing.only_first, pairing.only_second) == (images[3:], masks[3:])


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
