import shutil

import numpy as np
import pytest
from PIL import Image

from segrepro.errors import InputError, MissingDataError
from segrepro.readers.io.palette import palette
from user_folders import IDS, LABELS, define, make_folder, opened, save, save_photo, write

BINARY = np.uint8([[0, 255]])


def assert_reads(dataset, train=("a", "b"), val=("c",)):
    assert (dataset.split("train").ids, dataset.split("val").ids) == (train, val)
    split = dataset.split(dataset.report_split)
    assert split.labels(0).tolist() == LABELS and split.image(0).shape == (3, 4, 3) and not split.partial


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{name}.jpg", "masks/{split}/{name}.png"),
        ("{split}/Images/{name}.JPG", "{split}/Labels/{name}.TIF"),
        ("img_dir/{long}/{name}.png", "ann_dir/{long}/{name}_mask.png"),
        ("{split}_images/{name}.jpg", "{split}_masks/{name}.jpg.png"),
        ("{split}/{name}.png", "{split}annot/{name}.png"),
        ("{split}/{name}.png", "{split}/{name}_gt.png"),
        ("{split}/{name}.jpg", "{split}/{name}.png"),
    ],
)
def test_usual_layouts(tmp_path, image, mask):
    for split, long, name in [
        ("train", "training", "a"),
        ("train", "training", "b"),
        ("val", "validation", "c"),
    ]:
        save_photo(tmp_path / image.format(split=split, long=long, name=name))
        save(tmp_path / mask.format(split=split, long=long, name=name), IDS)
    write(tmp_path / "classes.txt", "background\ncat\ndog")
    assert_reads(opened(tmp_path))


@pytest.mark.parametrize(
    ("names", "masks", "refused"),
    [
        ("Farm sky cat dog", 3, True),
        ("Animals Grass Cat Dog", 3, True),
        ("farm background cat dog", 3, True),
        ("sky cat dog bird", 20, False),  # a sound dataset may lack its last class
        ("background cat dog bird", 20, False),
        ("Farm cat dog", 20, False),
        ("c0 c1 c2 c3", 20, False),
        ("type_A type_B type_C type_D", 20, False),
        ("0,Farm 1,sky 2,cat 3,dog", 20, False),
    ],
)
def test_masks_that_never_reach_the_last_name_reveal_a_title(tmp_path, names, masks, refused):
    make_folder(tmp_path, [f"train/{n}" for n in range(masks - 1)], IDS % 2, "\n".join(names.split()))
    make_folder(tmp_path, ["val/last"], classes=None)
    if refused:
        with pytest.raises(InputError, match=r'may be a heading or class 0, since no mask holds 3.*"[Dd]og"'):
            opened(tmp_path).split("val")
    else:
        assert opened(tmp_path).split("val").labels(0).tolist() == LABELS


def test_split_lists_may_spell_out_paths(tmp_path):
    make_folder(tmp_path, ["a", "x/b", "c", "unused"])
    write(tmp_path / "splits/train.txt", "images/a.jpg masks/a.png\nC:\\data\\images\\x\\b.jpg\n")
    write(tmp_path / "splits/valid.txt", "c")
    dataset = opened(tmp_path)
    assert_reads(dataset, train=("a", "x/b"))
    assert "unused.png" in dataset.reader.notes()[0]


def test_other_folder_names_and_endings(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        save_photo(tmp_path / f"scans/{name}.jpg")
        save(tmp_path / f"drawn/{name}-final.png", IDS)
    options = '[options]\nimages = "scans"\nmasks = "drawn"\nmask_suffix = "-final"'
    assert_reads(opened(define(tmp_path, f'classes = ["a", "b", "c"]\n{options}')))


def test_the_automatic_split_is_seeded_and_survives_new_images(tmp_path):
    def held_out(count, toml=""):
        for n in range(count):
            write(tmp_path / f"images/{n}.jpg", "")
        dataset = opened(define(tmp_path, f'classes = ["a", "b"]\n{toml}'))
        train, val = set(dataset.reader.ids("train")), set(dataset.listed("val"))
        assert not train & val and len(train | val) == count
        return val

    assert len(held_out(2)) == 1
    before, after = held_out(100), held_out(300)
    assert before == {name for name in after if int(name) < 100}
    assert 40 < len(after) < 80
    assert held_out(300, "options.split_seed = 1") != after
    assert len(held_out(300, "options.val_share = 1")) == 300


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_the_automatic_split_keeps_copies_with_their_photo(tmp_path, extension):
    before = opened(make_folder(tmp_path, [str(n) for n in range(30)])).split("val").ids
    for n in range(30):
        photo, copy = tmp_path / f"images/{n}.jpg", tmp_path / f"images/{n} (1).{extension}"
        shutil.copy(photo, copy) if extension == "jpg" else Image.open(photo).save(copy)
        save(tmp_path / f"masks/{n} (1).png", IDS)
    assert set(opened(tmp_path).split("val").ids) == {*before, *(f"{name} (1)" for name in before)}


def test_a_train_folder_alone_is_divided(tmp_path):
    dataset = opened(make_folder(tmp_path, ["train/a", "train/b"]))
    assert sorted(dataset.split("train").ids + dataset.split("val").ids) == ["a", "b"]


def test_a_test_split_needs_no_masks(tmp_path):
    save_photo(make_folder(tmp_path) / "images/test/d.jpg")
    split = opened(tmp_path).split("test")
    assert split.ids == ("d",) and not split.labelled and not split.partial
    with pytest.raises(InputError, match="no labels"):
        split.labels(0)


def test_masks_of_0_and_255_are_ambiguous(tmp_path):
    make_folder(tmp_path, ids=BINARY, classes="road\ncrack")
    with pytest.raises(InputError, match=r"only 0 and 255.*`255,crack`.*map = \{ 255 = 1 \}.*void = 255"):
        opened(tmp_path).split("val")


@pytest.mark.parametrize(
    ("classes", "toml", "labels"),
    [
        ("0,road\n255,crack", "", [0, 1]),
        ("0,road\n1,crack\n255,void", "", [0, -1]),
        ("road\ncrack", "options.map = { 255 = 1 }", [0, 1]),
        ("road\ncrack", "options.void = 255", [0, -1]),
        ("road:0,0,0\ncrack:255,255,255", "", [0, 1]),
    ],
)
def test_each_offered_fix_settles_0_and_255(tmp_path, classes, toml, labels):
    dataset = opened(define(make_folder(tmp_path, ids=BINARY, classes=classes), toml))
    assert dataset.split("val").labels(0).tolist() == [labels]


@pytest.mark.parametrize(
    ("toml", "classes", "labels"),
    [
        ("options.map = { 0 = 1, 1 = 0 }", ("background", "cat", "dog"), [1, 0, 2, -1]),
        ("options.map = { 2 = 255, 255 = 0 }", ("background", "cat", "dog"), [0, 1, -1, 0]),
        ("options.void = [0, 255]", ("cat", "dog"), [-1, 0, 1, -1]),
        ('classes = ["other", "pet"]\noptions.map = { 2 = 1 }', ("other", "pet"), [0, 1, 1, -1]),
    ],
)
def test_map_applies_once_and_before_void(tmp_path, toml, classes, labels):
    dataset = opened(define(make_folder(tmp_path, ids=np.uint8([[0, 1, 2, 255]])), toml))
    assert (dataset.classes, dataset.split("val").labels(0).tolist()) == (classes, [labels])


@pytest.mark.parametrize(
    ("classes", "toml", "message"),
    [
        ("", "", r"no class list. Write .*classes\.txt"),
        ("crack", "", "fewer than two classes"),
        ("a\nb\nc", 'classes = ["b", "a", "c"]', "differ from the class list"),
        ("a\nb\nc", "options.map = { 1 = 9 }", "9 is neither a class nor void"),
        ("a\nb\nc", "options.val_shar = 0.1", 'Did you mean "val_share"'),
        ("a\nb\nc", 'options.void = "none"', r"c\.png holds the id 255"),
        ("a\nb", "", r"c\.png holds the id 2, but the classes are 0 to 1"),
    ],
)
def test_faulty_classes_and_options(tmp_path, classes, toml, message):
    with pytest.raises(InputError, match=message):
        opened(define(make_folder(tmp_path, classes=classes), toml)).split("val").labels(0)


def test_a_folder_of_something_else(tmp_path):
    with pytest.raises(MissingDataError, match="images/, masks of the same names in masks/"):
        opened(tmp_path)


def test_two_candidate_folders_are_not_guessed_between(tmp_path):
    save(make_folder(tmp_path) / "labels/val/c.png", IDS)
    with pytest.raises(InputError, match=r"Both .*masks and .*labels"):
        opened(tmp_path)
    assert_reads(opened(define(tmp_path, 'options.masks = "masks"')))


def test_a_mask_in_the_stored_orientation_of_a_rotated_photo(tmp_path):
    save_photo(make_folder(tmp_path) / "images/val/c.jpg", orientation=6)
    split = opened(tmp_path).split("val")
    assert split.image(0).shape == (4, 3, 3)
    with pytest.raises(InputError, match=r"c\.png is 4×3, but .*c\.jpg is 3×4.*EXIF.*`upright`"):
        split.labels(0)
    assert_reads(opened(define(tmp_path, "options.upright = false")))


def test_cvat(tmp_path):
    lines = "# label:color_rgb:parts:actions\ncat:0,0,0::\nbackground:0,128,0::\n\ndog:9,8,7::\n"
    write(tmp_path / "labelmap.txt", lines)
    write(tmp_path / "ImageSets/Segmentation/default.txt", "my a\nb\n")
    for name in ("my a", "b"):
        save(tmp_path / f"SegmentationClass/{name}.png", np.uint8([[[0, 128, 0], [0, 0, 0], [0, 0, 0]]]))
        save(tmp_path / f"SegmentationObject/{name}.png", np.uint8([[[0, 0, 0], [128, 0, 0], [0, 128, 0]]]))
    dataset = opened(tmp_path)
    assert dataset.classes == ("cat", "background", "dog")
    assert dataset.colours.tolist() == [[0, 0, 0], [0, 128, 0], [9, 8, 7]]
    split = dataset.split("val", images=False)
    assert split.labels(0).tolist() == [[1, 0, 0]]
    assert split.objects(0)[0].tolist() == [[0, 1, 2]]
    with pytest.raises(MissingDataError, match="lacks files for all 1 of its images"):
        dataset.split("val")


@pytest.mark.parametrize("pictures", ["SegmentationClass", "SegmentationClassPNG"])
def test_labelme(tmp_path, pictures):
    write(tmp_path / "class_names.txt", "_background_\ncat\ndog")
    (tmp_path / "SegmentationClass").mkdir()
    for name in "ab":
        save_photo(tmp_path / f"JPEGImages/{name}.jpg")
        save_photo(tmp_path / f"SegmentationClassVisualization/{name}.jpg")
        save(tmp_path / pictures / f"{name}.png", IDS, palette(256))
        if pictures.endswith("PNG"):
            np.save(tmp_path / f"SegmentationClass/{name}.npy", LABELS)
    split = opened(tmp_path).split("val")
    assert split.labels(0).tolist() == LABELS
    assert split.objects(0)[1].tolist() == [[2, 0, 4, 2], [1, 1, 3, 2]]


def test_roboflow(tmp_path):
    for split, name in [("train", "a"), ("train", "b"), ("valid", "c_jpg.rf.0f3")]:
        save_photo(tmp_path / split / f"{name}.jpg")
        save(tmp_path / split / f"{name}_mask.png", IDS)
        write(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog")
    assert opened(tmp_path).classes == ("background", "cat", "dog")
    assert_reads(opened(tmp_path), val=("c_jpg.rf.0f3",))
    write(tmp_path / "valid/_classes.csv", "Pixel Value, Class\n0, background\n1, dog\n2, cat")
    with pytest.raises(InputError, match="different classes"):
        opened(tmp_path)


def test_cityscapes(tmp_path):
    ids = np.arange(34, dtype=np.uint8)[None]
    instances = ids.astype(np.uint16)
    instances[0, [26, 29]] = 26_001, 29_000
    for split, city in [("train", "ulm"), ("val", "lindau"), ("test", "bonn")]:
        save_photo(tmp_path / f"leftImg8bit/{split}/{city}/{city}_000001_000019_leftImg8bit.png", ids.shape)
        for kind, pixels in [("labelIds", ids), ("instanceIds", instances), ("color", palette(34)[None])]:
            save(tmp_path / f"gtFine/{split}/{city}/{city}_000001_000019_gtFine_{kind}.png", pixels)
    dataset = opened(tmp_path)
    split = dataset.split(dataset.report_split)
    labels, scored = split.labels(0)[0], [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    assert split.ids == ("lindau_000001_000019_leftImg8bit",)
    assert np.flatnonzero(labels >= 0).tolist() == scored and labels[scored].tolist() == list(range(19))
    assert dataset.to_file_ids(np.arange(19)).tolist() == scored and dataset.classes[13] == "car"
    assert split.objects(0)[1].tolist() == [[26, 0, 27, 1]]
    assert not dataset.split("test").labelled
