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


@pytest.mark.parametrize(
    ("first", "second", "keeps_name"),
    [
        ("", "--profile paper --set arguments.width=8", False),
        ("", "--profile paper --set arguments.width=8 --set max_steps=1", True),
        ("--set steps=4", "--set steps=4 --set lr=0.01", False),
        ("--seeds 2", "--set lr=0.01 --name net-pets-seed1", True),
        ("--set lr=0.01 --name net-pets-seed1", "--seeds 2", False),
    ],
)
def test_no_training_is_lost_to_another_that_does_not_supersede_it(user, first, second, keeps_name):
    forms = (
        f"[recipes.brief.{profile}]\nlr = 0.05\nsteps = {n}\n" for profile, n in [("paper", 12), ("quick", 8)]
    )
    Path("shelf/reproductions/recipes.toml").write_text("".join(forms))
    user(f"{TRAIN} {first}")
    ((name, before),) = user.listed().items()
    user(f"{TRAIN} {second}")
    (now,) = (each for each, run in user.listed().items() if before["keys"][0] in run["keys"])
    assert (now == name) == keeps_name
    assert user.unreferenced() == []


def test_fewer_seeds_under_the_same_settings_lose_none(user):
    user(STUDY)
    both = score(user.json(f"{STUDY} --set lr=0.01 --seeds 2"))
    user(f"{STUDY} --set lr=0.01")
    assert score(user.json("report study.toml --set lr=0.01")) == both
    assert user.unreferenced() == []


def test_asking_for_one_seed_of_several_shows_that_seed(user):
    user(f"{STUDY} --seeds 2")
    assert score(user.json(f"{STUDY} --set seed=1")) == (pytest.approx(user.miou("a-seed1")), 1)


def test_a_setting_that_misses_a_run_leaves_it_the_main_one(user):
    whole = user.json("reproduce study.toml")["cells"]
    user("reproduce study.toml --set arguments.width=6")  # as run b has it already
    user("reproduce study.toml --set lr=0.0001")
    assert user.json("report study.toml")["cells"] == whole


def test_one_seed_cannot_be_forgotten_in_place_of_its_run(studied):
    before = studied.listed()
    for name in "a-seed1", "mine-seed0":
        assert "is one seed of" in studied(f"runs forget {name}", 2).stderr
    assert studied.listed() == before


def test_a_sample_of_one_seed_leaves_the_runs_mean(user):
    user(f"{TRAIN} --seeds 2")
    mean, own = user.miou("net-pets"), [user.miou(f"net-pets-seed{seed}") for seed in (0, 1)]
    for seed in 0, 1:
        user.miou(f"net-pets-seed{seed} --set max_images=1")
        assert user.json(f"runs show net-pets-seed{seed}")["miou"] == own[seed]
    assert user.listed()["net-pets"]["miou"] == pytest.approx(mean)


def test_the_score_of_other_weights_under_the_same_name_is_kept(user):
    user(f"{TRAIN} --seeds 2")
    scores = {user.miou(f"net-pets-seed{seed} --name best") for seed in (0, 1)}
    assert {run["miou"] for name, run in user.listed().items() if name.startswith("best")} == scores


def test_the_default_profile_on_ones_own_data_is_quick(user):
    assert user.json("plan study.toml")["profile"] == "quick"
    assert user.json("plan holistic:table6")["profile"] == "demo"
