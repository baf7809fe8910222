"""Images that are not 8-bit RGB, from training to prediction."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from click.testing import CliRunner
from PIL import Image

import segrepro
from segrepro.adapters.support.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.models import specify
from segrepro.cli.main import main
from segrepro.workflows.matching import run_to_train
from segrepro.workflows.request import Request
from user_folders import make_folder, save, write

NETWORK = """from torch import nn
def make(classes{}):
    return nn.Sequential(nn.Conv2d({}, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, classes, 1))
"""
MODEL = (
    'adapter = "segrepro.adapters.module:Module"\n[parameters]\ncode_path = "net.py"\nfactory = "net:make"'
)


def run(line):
    result = CliRunner().invoke(main, [*line.split(), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("bands", "dtype", "network"),
    [
        (4, "u2", ("", 3)),
        (1, "i2", ("", 3)),
        (1, "u2", ("", 1)),
        (2, "f4", (", in_channels=3", "in_channels")),
    ],
)
def test_a_class_that_only_the_last_band_shows_is_learnt(tmp_path, monkeypatch, bands, dtype, network):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name in ("train/a", "train/b", "train/c", "val/d"):
        truth = np.kron(random.integers(0, 2, (4, 4), np.uint8), np.ones((4, 4), np.uint8))
        image = random.normal(400, 20, (16, 16, bands))
        image[..., -1] += 300.0 * truth
        save(Path(f"d/masks/{name}.png"), truth)
        tifffile.imwrite(
            write(Path(f"d/images/{name}.tif"), ""),
            image.astype(dtype).squeeze(),
            photometric="minisblack",
            planarconfig="contig" if bands > 1 else None,
        )
    (
        write(Path("d/classes.txt"), "soil\nwater"),
        write(Path("net.py"), NETWORK.format(*network)),
        write(Path("m.toml"), MODEL),
    )
    run("train m.toml --dataset d --set steps=40 --set lr=0.02 --set crop=[16,16]")
    assert run("evaluate m.toml --dataset d")["miou"] > 95
    assert segrepro.evaluate("m-d", "d", scorers="gallery", out="details").miou > 95
    # Its own range would make half of this tile's noise water.
    tifffile.imwrite(
        "dry.tif",
        np.moveaxis(random.normal(400, 20, (16, 16, bands)), 2, 0).astype(dtype),
        photometric="minisblack",
    )
    run("predict m-d dry.tif --out labelled")
    assert not np.asarray(Image.open("labelled/predictions/dry.png")).any()


@pytest.mark.parametrize("name", ["fcn-8s", "holistic-fcn-plus", "deconvnet", "torchvision-lraspp"])
def test_built_in_networks_take_a_fifth_band(name):
    catalog = Catalog()
    spec = specify(catalog, catalog.model(name), "demo").model_copy(update={"measured_range": ((0, 1),) * 5})
    model = build(spec, 3, pretrained=False)
    images = torch.randint(256, (1, 5, 48, 48), dtype=torch.uint8)
    with torch.no_grad():
        scores = next(iter(model.eval().predict(images).scores.values()))
    assert scores.shape[:2] == (1, 3) and scores.isfinite().all()


def test_the_default_recipe_suits_a_small_folder_and_a_new_network(tmp_path):
    folder, model = str(make_folder(tmp_path / "d")), str(write(tmp_path / "m.toml", MODEL))

    def recipe(name, **options):
        found = run_to_train(Request.parse(**options).on(folder), name, folder).recipe
        return found.total_steps(2), found.head_lr_factor

    assert recipe("fcn-plus")[0] == 200 and recipe("fcn-plus", epochs=4)[0] == 1
    assert recipe(model) == recipe(model, profile="quick") == (200, 5) and recipe(model, lr=0.1) == (200, 1)


def test_a_one_channel_network_gets_the_grey_of_a_photo(tmp_path):
    network = torch.nn.Conv2d(1, 2, 1)
    network.weight.data, network.bias.data = (
        torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1),
        torch.tensor([0.5, -0.5]),
    )
    save(tmp_path / "val/images/a.png", np.uint8([[40, 127, 128, 200]]))
    save(tmp_path / "val/masks/a.png", np.uint8([[0, 0, 1, 1]]))
    write(tmp_path / "classes.txt", "dark\nlight")
    assert segrepro.evaluate(network, tmp_path, mean=[0], std=[1]).miou == 100
