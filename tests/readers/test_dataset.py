import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from segrepro.catalog.definitions import DatasetDefinition, EvaluationOptions
from segrepro.errors import InputError, MissingDataError
from segrepro.readers.dataset import Dataset, open_dataset
from segrepro.readers.formats import FORMATS, reader_class
from segrepro.readers.io import fingerprint
from segrepro.readers.reader import Reader
from segrepro.scoring.protocol import protocol_of
from user_folders import IDS, LABELS, define, make_folder, opened, save, save_photo, write


class Depths(Reader):
    generated = True

    def ids(self, split):
        return [split]

    def depth_paths(self, split, image_id, modality):
        return ()

    def image(self, split, image_id):
        return np.full((1, 4, 3), 7, np.uint8)

    def depth(self, split, image_id):
        return np.float32([[0, 0.5, 0.5 * 20**0.2, 99]])

    def hha(self, split, image_id):
        return np.full((1, 4, 3), 9, np.uint8)

    def instances(self, split, image_id):
        return np.array([[40, 0, 7, 7]])


@pytest.fixture
def root(tmp_path):
    return make_folder(tmp_path / "pets")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files whose contents get read."""
    names, file_digest = [], fingerprint.file_digest
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    monkeypatch.setattr(fingerprint, "file_digest", lambda path: names.append(path.name) or file_digest(path))
    return names


def train_fingerprint(root, **options):
    return opened(root, **options).split("train").fingerprint


def test_absent_files_are_refused_with_the_count(root):
    (root / "masks/train/a.png").unlink()
    with pytest.raises(MissingDataError, match=r"1 of its 2 images: .*a\.png.*--allow-partial"):
        opened(root).split("train")
    for dataset in (opened(root, allow_partial=True), opened(define(root, "partial = true"))):
        assert dataset.split("train").ids == ("b",) and dataset.split("train").partial
    assert not opened(root, allow_partial=True).split("val").partial


def test_a_split_of_another_size_is_refused(root):
    archive = '[[archives]]\nurls = []\nfilename = "pets.zip"'
    path = define(root, f"splits = {{ train = 1464, val = 1 }}\n{archive}")
    with pytest.raises(
        MissingDataError, match=r"has 2 images.*1,464.*segrepro data fetch mine.*--allow-partial"
    ):
        opened(path).split("train")
    assert opened(path, allow_partial=True).split("train").partial
    assert not opened(path).split("val").partial


def test_an_empty_split_is_never_accepted(root):
    (root / "masks/val/c.png").unlink()
    with pytest.raises(MissingDataError, match=r"c\.png"):
        opened(root, allow_partial=True).split("val")


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_id_in_train_and_val_is_refused(tmp_path, split):
    make_folder(tmp_path, ["a", "b"])
    write(tmp_path / "train.txt", "a\nb")
    write(tmp_path / "val.txt", "b")
    with pytest.raises(InputError, match=r"share 1 images \(b\)"):
        opened(tmp_path, allow_partial=True).split(split)


def test_one_name_in_two_folders_is_judged_by_the_file(tmp_path):
    make_folder(tmp_path, ["train/1", "val/1"])
    assert opened(tmp_path).split("val").ids == ("1",)
    shutil.copy(tmp_path / "images/train/1.jpg", tmp_path / "images/val/1.jpg")
    with pytest.raises(InputError, match="share 1 images"):
        opened(tmp_path).split("val")


@pytest.mark.parametrize("reader", ["auto", "folder"])
def test_data_is_the_datasets_folder_or_the_one_above(root, reader):
    definition = DatasetDefinition(name="pets", reader=reader)
    assert [open_dataset(definition, data).reader.root for data in (root, root.parent)] == [root, root]
    for data in (None, root / "nowhere"):
        with pytest.raises(MissingDataError, match="--data"):
            open_dataset(definition, data)


def test_unknown_names(root):
    with pytest.raises(InputError, match='Did you mean "val"'):
        opened(root).split("valid")
    with pytest.raises(MissingDataError, match=r"no test split\. It has: train, val"):
        opened(root).split("test")
    with pytest.raises(MissingDataError, match="no depth"):
        opened(root).split("val", "rgbd")
    for reader, message in [
        ("cvta", '"cvat"'),
        ("no_such:Reader", "PYTHONPATH"),
        ("pathlib:Path", "subclass"),
    ]:
        with pytest.raises(InputError, match=message):
            open_dataset(DatasetDefinition(name="pets", reader=reader), root)


@pytest.mark.parametrize("name", FORMATS)
def test_every_built_in_format_loads(name):
    assert reader_class(DatasetDefinition(name="x", reader=name), None).__name__ in FORMATS[name]


@pytest.mark.parametrize("order", [("image", "labels"), ("labels", "image")])
def test_a_mask_of_another_size_is_refused(root, order):
    save(root / "masks/val/c.png", IDS[:2])
    split = opened(root).split("val")
    getattr(split, order[0])(0)
    with pytest.raises(InputError, match=r"Sizes differ.*c\.png is 4×2"):
        getattr(split, order[1])(0)


def test_objects_are_the_connected_regions_of_each_class(tmp_path):
    ids = np.uint8([[1, 0, 0, 1], [0, 1, 0, 2], [255, 0, 0, 2]])
    instances, boxes = opened(make_folder(tmp_path, ids=ids)).split("val").objects(0)
    assert instances.tolist() == [[1, 0, 0, 2], [0, 1, 0, 3], [0, 0, 0, 3]]
    assert boxes.dtype == np.float32 and boxes.tolist() == [[0, 0, 2, 2], [3, 0, 4, 1], [3, 1, 4, 3]]
    save(tmp_path / "masks/val/c.png", np.zeros_like(ids))
    assert opened(tmp_path).split("val").objects(0)[1].shape == (0, 4)


def test_a_reader_with_no_files_depth_and_instances(tmp_path):
    dataset = Dataset(Depths(DatasetDefinition(name="d", reader="d:D", classes=("a", "b")), tmp_path))
    assert dataset.split("val", "rgbd").image(0)[0].tolist() == [
        [7, 7, 7, depth] for depth in (0, 0, 51, 255)
    ]
    assert dataset.split("val", "hha").image(0)[0, 0].tolist() == [9, 9, 9]
    assert dataset.split("val", "rgb+hha").image(0)[0, 0].tolist() == [7, 7, 7, 9, 9, 9]
    instances, boxes = dataset.split("val").objects(0)
    assert (instances.tolist(), boxes.tolist()) == ([[2, 0, 1, 1]], [[2, 0, 4, 1], [0, 0, 1, 1]])
    assert dataset.split("val").fingerprint != dataset.split("val", "hha").fingerprint


def test_a_sample_of_a_split(root):
    whole = opened(root).split("train")
    part = whole.take([1])
    assert part.ids == ("b",) and part.partial and np.array_equal(part.image(0), whole.image(1))
    assert len({whole.fingerprint, part.fingerprint, whole.take([0]).fingerprint}) == 3


def test_splits_can_go_to_threads_and_processes(root):
    split = opened(root).split("train")
    with ThreadPoolExecutor(4) as pool:
        assert all(labels.tolist() == LABELS for labels in pool.map(split.labels, [0, 1] * 20))
    assert pickle.loads(pickle.dumps(split)).labels(0).tolist() == LABELS


def test_a_copy_has_the_same_fingerprint(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "elsewhere/renamed", copy_function=shutil.copy)
    assert train_fingerprint(copy) == train_fingerprint(root)


@pytest.mark.parametrize(
    "change",
    [
        lambda root: save(root / "masks/train/a.png", IDS[::-1]),
        lambda root: save_photo(root / "images/train/a.jpg", orientation=6),
        lambda root: write(root / "classes.txt", "background\ndog\ncat"),
        lambda root: write(root / "classes.txt", "0,background\n1,cat\n3,dog"),
        lambda root: define(root, "options.upright = false"),
        lambda root: define(root, "version = 2"),
    ],
)
def test_any_change_changes_the_fingerprint(root, tmp_path, change):
    path = define(root)
    before = train_fingerprint(path, cache=tmp_path / "cache")
    change(root)
    assert train_fingerprint(path, cache=tmp_path / "cache") != before


def test_only_changed_files_are_hashed_again(root, tmp_path, hashed):
    before = train_fingerprint(root, cache=tmp_path / "cache")
    assert train_fingerprint(root, cache=tmp_path / "cache") == before and len(hashed) == 4

    path = root / "masks/train/a.png"
    old = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    while path.stat().st_ctime_ns == old.st_ctime_ns or path.stat().st_mtime_ns != old.st_mtime_ns:
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert train_fingerprint(root, cache=tmp_path / "cache") != before and hashed[4:] == ["a.png"]


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text[:-4] + b'zz"}', lambda _: b"\xff"]
)
def test_a_damaged_or_unwritable_memo_is_harmless(root, tmp_path, hashed, damage):
    before = train_fingerprint(root, cache=tmp_path / "cache")
    (memo,) = (tmp_path / "cache").iterdir()
    memo.write_bytes(damage(memo.read_bytes()))
    assert train_fingerprint(root, cache=tmp_path / "cache") == before
    assert train_fingerprint(root, cache=root / "classes.txt") == before


def test_reading_a_folder_imports_nothing_heavy(root):
    script = (
        "import sys; from segrepro.catalog.catalog import Catalog;"
        "from segrepro.readers.dataset import open_dataset;"
        "open_dataset(Catalog().dataset(sys.argv[1]), None).split('val').labels(0);"
        "print({'torch', 'scipy', 'h5py', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, root], text=True) == "set()\n"


def test_an_images_digest_follows_its_pixels_alone(root, tmp_path):
    a, b = opened(root).split("train").image_digests
    photo, other = root / "images/train/a.jpg", make_folder(tmp_path / "other", ["train/x", "val/y"])
    stored, exif = photo.read_bytes(), Image.Exif()
    exif[0x0112] = 6
    segment = b"\xff\xe1" + (len(exif.tobytes()) + 2).to_bytes(2) + exif.tobytes()
    (other / "images/train/x.jpg").write_bytes(stored[:2] + segment + stored[2:])
    (other / "images/val/y.jpg").unlink()
    Image.open(root / "images/train/b.jpg").save(other / "images/val/y.bmp")
    assert a != b and [opened(other).split(name).image_digests for name in ("train", "val")] == [(a,), (b,)]


@pytest.mark.parametrize("name", ["c.jpg", "c.png"])
def test_a_photo_in_two_splits_is_refused_under_any_name(root, name):
    (root / "images/val/c.jpg").unlink()
    original, copy = root / "images/train/b.jpg", root / "images/val" / name
    shutil.copy(original, copy) if name == "c.jpg" else Image.open(original).save(copy)
    for split in ("train", "val"):
        with pytest.raises(InputError, match=r"share 1 images \(b = c\)"):
            opened(root).split(split)


def test_a_benchmarks_own_duplicates_are_counted_and_leave_its_results_comparable(root, monkeypatch):
    save_photo(root / "images/val/d.jpg"), save(root / "masks/val/d.png", IDS)
    shutil.copy(root / "images/train/b.jpg", root / "images/val/c.jpg")
    monkeypatch.setattr(Reader, "published", True)
    split = opened(define(root, "splits = { train = 2, val = 2 }")).split("val")
    protocol = protocol_of(split, EvaluationOptions())
    assert split.also_in_train == {"c"} and protocol.duplicates == 1
    assert protocol_of(split.take([1]), EvaluationOptions()).duplicates == 0
    older = protocol.model_copy(update={"duplicates": 0})
    assert protocol.comparable(older) and str(protocol) == str(older)
