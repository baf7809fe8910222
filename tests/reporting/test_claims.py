import re

import pytest

from handmade_store import Study, counts, read_csv, sweep_arrays
from segrepro.errors import InputError

TABLE = """
[tables.1]
columns = ["pAcc", "model_size_mib", "break_even_recall"]
rows = [{ label = "A", run = "a" }, { label = "B", run = "b" }, { label = "C", run = "c" }]

[[claims]]
text = "A wins."
"""
A_OVER_B = 'higher = "a"\nlower = "b"\nmetric = "pAcc"'
BASE = (10, 50, 90, 30, 70, 20)


def shifted(by):
    return counts(*(correct + by for correct in BASE))


def verdict(study):
    return study.report().verdicts[0]


@pytest.mark.parametrize(
    ("first", "finding"),
    [
        (shifted(1), "supported"),
        (shifted(-1), "contradicted"),
        (shifted(0), "inconclusive"),
        (counts(15, 45, 95, 25, 75, 20), "inconclusive"),
    ],
)
def test_the_paired_interval_decides(tmp_path, first, finding):
    # Unpaired, the two intervals are tens of points wide, and would decide nothing.
    study = Study(tmp_path, TABLE + A_OVER_B, "quick")
    study.bind("a", first)
    study.bind("b", shifted(0))
    assert verdict(study).finding == finding
    assert verdict(study).basis == "beach/test, 6 images; quick profile; 1 seed"
    assert finding in study.text("README.md")
    assert read_csv(study.out / "claims.csv")[0]["verdict"] == finding


@pytest.mark.parametrize(("gains", "finding"), [((4, 5, 6), "supported"), ((-3, 5, 9), "inconclusive")])
def test_a_gain_within_the_spread_of_seeds_is_inconclusive(tmp_path, gains, finding):
    study = Study(tmp_path, TABLE + A_OVER_B)
    study.bind("a", *map(shifted, gains))
    study.bind("b", *[shifted(0)] * 3)
    assert verdict(study).finding == finding
    if finding == "supported":
        assert "over seeds, +2.52 to +7.48" in verdict(study).evidence  # 5 ± 4.303 / √3


@pytest.mark.parametrize(
    ("fields", "protocol", "finding"),
    [
        ({"stand_in": "generated data", "generated": True}, {}, "not tested"),
        ({"stand_in": "scored on a subset of 6 images"}, {}, "not tested"),
        ({"stand_in": "scored on a subset of 6 images", "only_a_subset": True}, {}, "supported"),
        ({}, {"fingerprint": "other images"}, "not tested"),
        ({"missing": "no images"}, {}, "not tested"),
    ],
)
def test_what_can_give_a_verdict(tmp_path, fields, protocol, finding):
    study = Study(tmp_path, TABLE + A_OVER_B)
    study.bind("a", study.evaluation(shifted(5), **protocol), **fields)
    study.bind("b", shifted(0))
    assert verdict(study).finding == finding
    assert ("subset" in verdict(study).basis) == (finding == "supported")


@pytest.mark.parametrize(
    ("third", "finding"), [(0, "supported"), (9, "contradicted"), (None, "inconclusive")]
)
def test_every_comparison_must_hold(tmp_path, third, finding):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = ["b", "c"]')
    study.bind("a", shifted(5))
    study.bind("b", shifted(0))
    if third is not None:
        study.bind("c", shifted(third))
    assert verdict(study).finding == finding


@pytest.mark.parametrize("order", ['["b", "c"]', '["c", "b"]'])
def test_the_least_favourable_comparison_is_shown(tmp_path, order):
    study = Study(
        tmp_path, TABLE + f'higher = {order}\nlower = {{ published = 60 }}\nmetric = "pAcc"', "quick"
    )
    study.bind("b", counts(50, 70))
    study.bind("c", counts(10, 30))
    assert "least favourable is c against the published 60, pAcc: 20.00" in verdict(study).evidence
    assert re.search(r"\| mine +\| +0 \| +0 \| +1 \| +0 \|", study.text("README.md"))


@pytest.mark.parametrize(("miou", "finding"), [(42, "supported"), (43, "contradicted")])
def test_each_metric_meets_its_own_published_score(tmp_path, miou, finding):
    sides = f'higher = "a"\nlower.published = {{ pAcc = 59, mIU = {miou} }}\nmetric = ["pAcc", "mIU"]'
    study = Study(tmp_path, TABLE + sides)
    study.bind("a", counts(60, 60))  # an mIU of 120 / 280
    assert verdict(study).finding == finding


@pytest.mark.parametrize(("ratio", "finding"), [(2.7, "supported"), (3, "contradicted")])
def test_sizes_are_judged_even_in_the_demo(tmp_path, ratio, finding):
    study = Study(
        tmp_path, TABLE + f'higher = "a"\nlower = "b"\nmetric = "model_size_mib"\nratio = {ratio}', "demo"
    )
    for run, size in {"a": 513, "b": 180}.items():
        study.bind(run, shifted(0), size=study.sized(size), stand_in="generated data", generated=True)
    assert verdict(study).finding == finding
    assert "a ratio of 2.85" in verdict(study).evidence


@pytest.mark.parametrize(
    ("profile", "published", "finding"),
    [
        ("quick", 40, "supported"),
        ("quick", 80, "inconclusive"),
        ("paper", 80, "contradicted"),
        ("paper", 65, "inconclusive"),
    ],
)
def test_only_the_papers_recipe_refutes_a_published_score(tmp_path, profile, published, finding):
    study = Study(
        tmp_path, TABLE + f'higher = "a"\nlower = {{ published = {published} }}\nmetric = "pAcc"', profile
    )
    study.bind("a", counts(50, 70))
    assert verdict(study).finding == finding


@pytest.mark.parametrize(
    ("settings", "finding"),
    [({"test_flip": True}, "inconclusive"), ({"seed": 1}, "contradicted")],
)
def test_a_changed_run_refutes_no_published_score_and_its_verdict_says_how(tmp_path, settings, finding):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = { published = 80 }\nmetric = "pAcc"')
    study.bind("a", counts(50, 70), settings=settings)
    assert verdict(study).finding == finding
    assert f"a with --set {next(iter(settings))}=" in verdict(study).basis


@pytest.mark.parametrize(
    ("slow", "device", "finding"),
    [
        ((1, 2, 3, 40), "Test CPU", "supported"),
        ((1, 40, 40), "Test CPU", "inconclusive"),
        ((1, 2, 3, 40), "A GPU", "not tested"),
    ],
)
def test_times_are_compared_on_one_device_to_within_a_point_of_the_curve(tmp_path, slow, device, finding):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = "b"\nmetric = "hours_to_shared_score"')
    study.bind("a", shifted(0), trainings=[[study.trained(*slow, device=device)]])
    study.bind("b", shifted(0), trainings=[[study.trained(10, 45, 50, 60, 70)]])
    assert verdict(study).finding == finding


def test_recall_against_precision(tmp_path):
    sides = """
    higher = { run = "a", metric = "mIU@precision=0.5" }
    lower = { run = "a", metric = "mIU@recall=0.5" }
    """
    study = Study(tmp_path, TABLE + sides)
    study.bind("a", study.evaluation(counts(70, 70), arrays=sweep_arrays()))
    assert verdict(study).finding == "supported"
    assert "66.67 against 42.86" in verdict(study).evidence  # 80 / 120 and 60 / 140


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ('higher = "a"\nlower = "b"\nunequal = "step"', 'Did you mean "steps"'),
        ('higher = "a"\nlower = "b"\npublished_effect.pAcc = 1', "metric in published_effect"),
        ('higher = "aa"\nlower = "b"', 'Did you mean "a"'),
        ('higher = "a"', "give both"),
        ('higher = "a"\nlower.published = { pAcc = 1 }', "published has no mIU"),
        ("higher.published = 2\nlower.published = { mIU = 1 }", "must be a run"),
    ],
)
def test_a_claim_that_could_never_be_judged_is_refused(tmp_path, sides, message):
    with pytest.raises(InputError, match=message):
        Study(tmp_path, TABLE + sides).report()
