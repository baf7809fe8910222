"""Every command and function takes the same run names and settings, and gives the same numbers."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import segrepro
from segrepro.store.store import Store

SHELF = {"catalogs": "shelf"}
PHOTO = "pets/images/val/010.png"


def seed_keys():
    return Store("runs").binding("quick", "study", "a").weights


@cache
def _report(folder):
    return segrepro.report("study.toml", **SHELF).as_json()


def reported():
    """The mean and each seed's mIU, as the study's table has them."""
    cell = next(cell for cell in _report(Path.cwd())["cells"] if cell["column"] == "mIU")
    return cell["measured"], [float(value) for value in cell["seed_values"].split("|")]


def mask(path):
    return np.array(Image.open(path))


def loaded_miou(name):
    return segrepro.evaluate(segrepro.load(name, **SHELF), "pets").miou


NAMES = {
    "study:a@quick": None,
    "study:a": None,
    "a@quick": None,
    "a": None,
    "mine": None,
    "mine-seed0": 0,
    "mine-seed1": 1,
    "study:a-seed1": 1,
    "{1:.6}": 1,
    "runs/jobs/{1}": 1,
    "runs/jobs/{0}/weights.safetensors": 0,
}
"""Each way to name the run, and the one seed that it means, if not both."""

SCORES = {
    "evaluate": lambda user, name: user.miou(name),
    "segrepro.evaluate": lambda user, name: segrepro.evaluate(name, "pets", **SHELF).miou,
    "compare": lambda user, name: user.json(f"compare {name} study:b")["a"]["miou"],
    "segrepro.compare": lambda user, name: segrepro.compare("b", name)["b"]["miou"],
    "runs show": lambda user, name: user.json(f"runs show {name}")["miou"],
}


@pytest.mark.parametrize("road", SCORES)
@pytest.mark.parametrize(("name", "seed"), NAMES.items())
def test_every_name_gives_the_tables_score_on_every_road(studied, road, name, seed):
    mean, seeds = reported()
    assert abs(seeds[0] - seeds[1]) > 0.01, "equal seeds would prove nothing"
    expected = mean if seed is None else seeds[seed]
    assert SCORES[road](studied, name.format(*seed_keys())) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("name", "seed"), NAMES.items())
def test_every_name_gives_the_same_weights_where_one_set_is_used(studied, tmp_path, name, seed):
    name, key = name.format(*seed_keys()), seed_keys()[seed or 0]
    assert loaded_miou(name) == pytest.approx(reported()[1][seed or 0], abs=1e-5)
    assert studied.json(f"profile {name} --size-only")[0]["run"] == key
    assert segrepro.profile(name, size_only=True, **SHELF)[0].run == key
    curves = (
        studied.json(f"profile --curves {name} --out {tmp_path / 'curves'}")[0]["seeds"] if seed == 1 else []
    )
    assert [each["seed"] for each in curves] == ([1] if seed == 1 else [])

    photo = torch.tensor(mask(PHOTO)).permute(2, 0, 1)[None] / 255
    expected = segrepro.load(key, **SHELF)(photo)[0].argmax(0).numpy()
    by_command = studied.json(f"predict {name} {PHOTO} --out {tmp_path / 'a'}")[0]["mask"]
    by_function, _ = segrepro.predict(name, PHOTO, out=tmp_path / "b", **SHELF)[0]
    assert (mask(by_command) == expected).all() and (mask(by_function) == expected).all()


def test_a_definition_means_its_run_in_commands_and_functions(studied):
    mean, seeds = reported()
    assert (
        studied.miou("net.toml") == segrepro.evaluate("net.toml", "pets", **SHELF).miou == pytest.approx(mean)
    )
    assert studied.miou("net.toml --set seed=1") == pytest.approx(seeds[1])
    narrow = studied.json("runs show b")["miou"]
    assert studied.miou("net.toml --set arguments.width=6") == narrow
    assert segrepro.evaluate("net.toml", "pets", arguments={"width": 6}, **SHELF).miou == narrow


@pytest.mark.parametrize(
    ("typed", "keywords"),
    [
        ("--set lr=0.01 --set steps=4", {"lr": 0.01, "steps": 4}),
        ("--set arguments.width=5", {"arguments": {"width": 5}}),
        ("--set 'model.arguments={width=5}'", {"settings": {"arguments.width": 5}}),
        ("--set scales=[1.0,1.5] --set seed=3", {"scales": (1.0, 1.5), "seed": 3}),
    ],
)
def test_settings_make_the_same_job_on_every_road(user, typed, keywords):
    key = user.json(f"train net.toml --dataset pets {typed}")["key"]
    again = segrepro.train("net.toml", "pets", **SHELF, **keywords)
    assert (again.key, again.name, again.reused) == (key, "net-pets", True)
    for plan in (
        user.json(f"plan study.toml --rows a {typed}"),
        segrepro.plan("study.toml", rows="a", **SHELF, **keywords),
    ):
        assert [job["key"] for job in plan["jobs"] if job["kind"] == "train"] == [key]
    table = segrepro.reproduce("study.toml", rows="a", **SHELF, **keywords).cells[0].measured
    assert table == user.miou(f"net.toml {typed}") == segrepro.evaluate(again, "pets").miou


@pytest.mark.parametrize(
    ("command", "function", "setting", "message"),
    [
        (
            "train net.toml --dataset pets",
            lambda **s: segrepro.train("net.toml", "pets", **s),
            {"crf": True},
            "only changes evaluation",
        ),
        (
            "train net.toml --dataset pets",
            lambda **s: segrepro.train("net.toml", "pets", **s),
            {"region_margin": 2},
            "whole images",
        ),
        (
            "train net.toml --dataset pets",
            lambda **s: segrepro.train("net.toml", "pets", **s),
            {"factory.x": 2},
            "not a table",
        ),
        (
            "evaluate mine --dataset pets",
            lambda **s: segrepro.evaluate("mine", "pets", **s),
            {"seed": 7},
            "only changes training",
        ),
        (
            "evaluate mine --dataset pets",
            lambda **s: segrepro.evaluate("mine", "pets", **s),
            {"arguments.width": 3},
            "is settled",
        ),
        (
            "evaluate mine --dataset pets",
            lambda **s: segrepro.evaluate("mine", "pets", **s),
            {"window_stride": 8},
            "without a window",
        ),
        (
            "evaluate net.toml --dataset pets",
            lambda **s: segrepro.evaluate("net.toml", "pets", **s),
            {"lr": 7},
            "has these settings",
        ),
        (
            f"predict mine {PHOTO}",
            lambda **s: segrepro.predict("mine", PHOTO, **s),
            {"seed": 1},
            "only changes training",
        ),
        (
            f"predict mine {PHOTO}",
            lambda **s: segrepro.predict("mine", PHOTO, **s),
            {"boundary": True},
            "concerns scoring",
        ),
        (
            "profile mine --size-only",
            lambda **s: segrepro.profile("mine", size_only=True, **s),
            {"test_flip": True},
            "only changes evaluation",
        ),
        (
            "plan study.toml --rows b",
            lambda **s: segrepro.plan("study.toml", rows="b", **s),
            {"arguments.width": 3},
            "sets it for itself",
        ),
        (
            "reproduce study.toml",
            lambda **s: segrepro.reproduce("study.toml", **s),
            {"stepz": 3},
            'Did you mean "steps"',
        ),
    ],
)
def test_a_setting_that_would_change_nothing_is_refused_alike(studied, command, function, setting, message):
    ((key, value),) = setting.items()
    assert message in studied(f"{command} --set {key}={str(value).lower()}", 2).stderr
    with pytest.raises(segrepro.InputError, match=message):
        function(**SHELF, **setting)


def test_a_folder_of_details_holds_every_seed(studied, tmp_path):
    mean, seeds = reported()
    scores = segrepro.evaluate("mine", "pets", out=tmp_path, **SHELF)
    assert [seed.miou for seed in scores.seeds] == pytest.approx(seeds)
    assert studied.json(f"compare {tmp_path} b")["a"]["miou"] == pytest.approx(mean)
    segrepro.evaluate("mine-seed1", "pets", out=tmp_path, **SHELF)
    assert studied.json(f"compare {tmp_path} b")["a"]["miou"] == pytest.approx(seeds[1])


def test_nested_settings_merge_and_a_size_is_of_the_scored_network(studied):
    """The definition has no last bias, and is twice as wide in the paper profile."""
    sizes = [
        cell["measured"]
        for cell in studied.json("report study.toml")["cells"]
        if cell["column"] == "parameters"
    ]
    assert sizes == [width * 4 + width * 3 for width in (8, 6)]
