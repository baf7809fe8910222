"""A trial never takes the place of a whole result, nor leaves it for `runs clean`."""

from pathlib import Path

import pytest

STUDY = "reproduce study.toml --rows a"
TRAIN = "train net.toml --dataset pets"


def score(report):
    return report["cells"][0]["measured"], report["cells"][0]["seeds"]


@pytest.mark.parametrize("setting", ["max_steps=2", "steps=2", "max_images=1", "lr=0.0001", "seed=1"])
def test_a_trial_of_a_study_is_shown_and_kept_beside_the_whole_result(user, setting):
    whole = score(user.json(STUDY))
    written = Path("reports/quick/results.csv").read_bytes()
    trial = user.json(f"{STUDY} --set {setting}")
    assert score(trial) != whole
    assert Path("reports/quick/results.csv").read_bytes() == written
    assert score(user.json("report study.toml")) == whole
    assert score(user.json(f"report study.toml --set {setting}")) == score(trial)
    assert user.json("runs show a")["miou"] == pytest.approx(whole[0])
    assert user.unreferenced() == []

    (variant,) = (name for name in user.listed() if "+" in name)
    user(f"runs forget {variant}")
    assert user.unreferenced() and user.json(STUDY)["reused"]


def test_a_whole_run_replaces_a_trial_and_fewer_seeds_lose_none(user):
    user(f"{STUDY} --set max_steps=2")
    three = score(user.json(f"{STUDY} --seeds 3"))
    assert score(user.json(f"{STUDY} --seeds 2"))[1] == 2
    assert score(user.json(STUDY)) == score(user.json("report study.toml")) == three
    assert three[1] == 3


def test_a_short_training_leaves_the_name_to_the_whole_one(user):
    whole, trial = user.json(TRAIN), user.json(f"{TRAIN} --set max_steps=2")
    assert trial["run"] == f"net-pets+{trial['key'][:6]}"
    assert user.json("runs show net-pets")["keys"] == [whole["key"]]
    assert "Using the run net-pets " in user("evaluate net.toml --dataset pets").stderr


def test_a_whole_training_that_loses_its_name_keeps_an_alias_and_its_score(user):
    key = user.json(TRAIN)["key"]
    first = user.miou("net-pets")
    user(f"{TRAIN} --set lr=0.01")
    assert {name: run["miou"] for name, run in user.listed().items()} == {
        "net-pets": None,
        f"net-pets+{key[:6]}": first,
    }
    user(TRAIN)
    assert user.listed()["net-pets"]["miou"] == first
    assert len(user.listed()) == 2 and user.unreferenced() == []


@pytest.mark.parametrize("options", ["--set max_images=1", "--set test_scales=[0.5]", "--split train"])
def test_another_kind_of_score_leaves_the_runs_own(user, options):
    user(TRAIN)
    whole, other = user.miou("net-pets"), user.json(f"evaluate net-pets --dataset pets {options}")
    assert other["miou"] != whole == user.listed()["net-pets"]["miou"]
    assert user.listed()[other["run"]]["miou"] == other["miou"]


def test_the_default_profile_on_ones_own_data_is_quick(user):
    assert user.json("plan study.toml")["profile"] == "quick"
    assert user.json("plan holistic:table6")["profile"] == "demo"
