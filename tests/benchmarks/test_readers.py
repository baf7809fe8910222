"""The mask decoder, and reopening a large dataset."""

import time

import numpy as np
from PIL import Image

from benchmarking import real_split, sized
from segrepro.readers.io.decode import read_mask
from user_folders import make_folder, opened, save


def generated_mask(folder, seed):
    regions = np.random.default_rng(seed).integers(0, 21, (6, 8), np.uint8)
    field = Image.fromarray(regions).resize((500, 375), Image.Resampling.BICUBIC)
    return save(folder / f"{seed}.png", np.array(field) // 4)


def test_decoding_masks(versus, tmp_path):
    count = sized(50, 5)
    if voc := real_split("voc2012", "val"):
        paths = [voc.dataset.reader.mask_path("val", image_id) for image_id in voc.ids[:count]]
    else:
        paths = [generated_mask(tmp_path, seed) for seed in range(count)]

    def pillow():
        for path in paths:
            np.array(Image.open(path))

    def ours():
        for path in paths:
            read_mask(path)

    note = "VOC's" if voc else "generated, 500×375"
    versus("Decode 50 masks", ours, {"Pillow and NumPy": pillow}, target=1.1, note=note)


def test_reopening_20_000_images(timed, tmp_path):
    root = make_folder(tmp_path / "data")
    for sample in (root / "images/train/a.jpg", root / "masks/train/a.png"):
        contents = sample.read_bytes()
        for n in range(sized(20_000, 20)):
            sample.with_stem(str(n)).write_bytes(contents)
    time.sleep(0.1)

    def fingerprint():
        return opened(root, cache=tmp_path / "cache").split("train").fingerprint

    first = fingerprint()
    timed("Reopen a dataset of 20,000 images", fingerprint, 1)
    assert fingerprint() == first
