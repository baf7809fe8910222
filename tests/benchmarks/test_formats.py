"""Opening each export format and reading all its masks, at a usual size and at ten times that."""

import json

import numpy as np
import pytest

from benchmarking import sized
from exported import brush, coco, encoded, parquet, region, task
from user_folders import opened, save, write

SIZE = (480, 640)
NAMES = [f"class {n}" for n in range(8)]


def polygons(seed):
    """Eight blobs of 24 corners each, in fractions of the image."""
    random, angles = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return random.uniform(0.2, 0.8, (8, 1, 2)) + circle * random.uniform(0.1, 0.2, (8, 24, 1))


def disc():
    return np.hypot(*(np.indices(SIZE) - 240)) < 100


def as_coco(root, names):
    pixels = ((polygons(seed) * SIZE[::-1]).round(2).reshape(8, 1, -1).tolist() for seed in range(len(names)))
    drawn = {name: list(enumerate(shapes, 1)) for name, shapes in zip(names, pixels, strict=True)}
    coco(root / "val.json", None, drawn, list(enumerate(NAMES, 1)), SIZE)


def as_yolo(root, names):
    write(root / "data.yaml", f"train:\nval: images\nnames: {NAMES}")
    for seed, name in enumerate(names):
        lines = (" ".join(map(str, [n, *each.round(6).ravel()])) for n, each in enumerate(polygons(seed)))
        write(root / "labels" / name.replace(".jpg", ".txt"), "\n".join(lines))


def as_label_studio(root, names):
    results = [
        region("brush", name, SIZE, rle=brush(255 * (np.hypot(*(np.indices(SIZE) - 240)) < 30)))
        for name in NAMES[:4]
    ]
    results += [
        region("polygon", NAMES[n], SIZE, points=(100 * polygons(0)[n]).tolist()) for n in range(4, 8)
    ]
    write(root / "val.json", json.dumps([task(name, results) for name in names]))


def as_image_folder(root, names):
    write(root / "classes.txt", "\n".join(NAMES))
    rows = [f"../images/{name},{name}.png" for name in names]
    write(root / "val/metadata.csv", "\n".join(["file_name,mask_file_name", *rows]))
    mask = encoded(disc())["bytes"]
    for name in names:
        (root / "val" / f"{name}.png").write_bytes(mask)


def as_parquet(root, names):
    write(root / "classes.txt", "\n".join(NAMES))
    photo = {"bytes": (root / "images" / names[0]).read_bytes(), "path": None}
    parquet(root / "val.parquet", image=[photo] * len(names), label=[encoded(disc())] * len(names))


@pytest.mark.parametrize("images", [300, 3_000])
@pytest.mark.parametrize("export", [as_coco, as_yolo, as_label_studio, as_image_folder, as_parquet])
def test_reading_every_mask(timed, tmp_path, monkeypatch, export, images):
    root, names = tmp_path / "data", [f"{n}.jpg" for n in range(sized(images, 3))]
    photo = save(
        root / "images/0.jpg", np.random.default_rng(0).integers(0, 64, (*SIZE, 3), np.uint8)
    ).read_bytes()
    for name in names:
        (root / "images" / name).write_bytes(photo)
    export(root, names)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def read():
        split = opened(root).split("val", images=False)
        assert sum(split.labels(index).any() for index in range(len(split))) == len(names)

    kind = export.__name__.removeprefix("as_").replace("_", "-")
    timed(f"Open and read {images:,} masks, {kind}", read, images / 50, rounds=1)
