import json

import numpy as np
import pytest

from exported import encoded, labels_of, parquet
from segrepro.errors import InputError
from segrepro.readers.check import check_dataset
from user_folders import IDS, LABELS, define, opened, save, save_photo, write

pytest.importorskip("pyarrow")

PHOTOS = np.random.default_rng(0).integers(0, 256, (5, *IDS.shape, 3), np.uint8)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write(
        tmp_path / "set/id2label.json", json.dumps({"2": "dog", "0": "background", "1": "cat"})
    ).parent


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("table", ["validation", "."])
def test_an_image_folder_pairs_as_its_metadata_says(root, kind, table):
    save(root / "validation/y/1.png", IDS)
    save(root / "validation/y/2.png", IDS * 0)
    for name in "123":
        save_photo(root / f"validation/x/{name}.jpg")
    above = "validation/" * (table == ".")
    columns = {
        "mask_file_name": [f"{above}y/2.png", f"{above}y/1.png", ""],
        "caption": ["a", "b", "c"],
        "file_name": [f"{above}x/{name}.jpg" for name in "123"],
    }
    rows, path = list(zip(*columns.values(), strict=True)), root / table / f"metadata.{kind}"
    if kind == "parquet":
        parquet(path, **columns)
    elif kind == "csv":
        write(path, "\r\n".join(map(",".join, [columns, *rows])))
    else:
        write(path, "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows))
    assert opened(root).classes == ("background", "cat", "dog")
    assert labels_of(root) == {"1": (IDS * 0).tolist(), "2": LABELS}


def test_shards_are_read_as_they_were_stored_and_again_when_they_change(root, tmp_path):
    def shard(name, numbers, ids=IDS):
        photos = [encoded(PHOTOS[n], name=f"{n}.png" if n < 3 else None) for n in numbers]
        parquet(root / f"data/{name}.parquet", annotation=[encoded(ids)] * len(photos), image=photos)

    shard("train-00000-of-00002", [0, 1])
    shard("train-00001-of-00002", [2])
    shard("validation-00000-of-00001", [3])
    parquet(root / "data/test-00000-of-00001.parquet", image=[encoded(PHOTOS[4], "JPEG")], annotation=[None])
    dataset = opened(root)
    train, before = dataset.split("train"), dataset.split("val").fingerprint
    assert train.ids == ("0", "1", "2") and np.array_equal([train.image(n) for n in range(3)], PHOTOS[:3])
    assert labels_of(root) == {"val_000000": LABELS} and not dataset.split("test").labelled
    assert not check_dataset(dataset).faults

    shard("validation-00000-of-00001", [3], IDS * 0 + 1)
    assert (
        labels_of(root) == {"val_000000": [[1] * 4] * 3} and opened(root).split("val").fingerprint != before
    )
    assert len(list((tmp_path / "cache").rglob("val_000000.png"))) == 2


def test_rival_columns_stop_until_they_are_named(root):
    columns = {"fine": [encoded(IDS)], "coarse": [encoded(IDS * 0)], "image": [encoded(PHOTOS[0])]}
    parquet(root / "val.parquet", **columns)
    with pytest.raises(InputError, match=r'columns fine, coarse, image.*masks = "fine"'):
        opened(root)
    assert labels_of(define(root, '[options]\nmasks = "fine"')) == {"val_000000": LABELS}


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (3, "has no masks"),
        ({"bytes": None, "path": "/elsewhere/a.png"}, "without holding it"),
        (encoded(IDS, "JPEG"), "JPEG"),
        (encoded((IDS > 0) * 255), "only 0 and 255"),
        (None, "does not follow the parquet format"),
    ],
)
def test_faults_name_their_cause(root, label, message):
    path = parquet(root / "val.parquet", image=[encoded(PHOTOS[0])], label=[label])
    if label is None:
        path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=message):
        labels_of(root)
