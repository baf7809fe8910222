import numpy as np
import pytest

from gate_files import cell, failures, gate
from segrepro.gate.accuracy import Spread, check_score
from segrepro.gate.entries import Entry

FIVE = (50, 51, 52, 53, 54)
NAME = "p / T1 / d / FCN+ / mIU"


@pytest.mark.parametrize(("value", "code"), [(50.04, 0), (49.96, 0), (49.9, 1), (50.1, 1)])
def test_the_same_weights_are_held_tightly_to_their_own_seed(tmp_path, value, code):
    assert gate(tmp_path, [cell(value)], [cell(*FIVE, measured="52.000000")]).exit_code == code


@pytest.mark.parametrize("other", [{"device": "CPU B"}, {"arithmetic": "bfloat16"}])
@pytest.mark.parametrize(("value", "code"), [(49.625, 0), (48.125, 1)])
def test_other_arithmetic_may_move_the_same_weights_a_little(tmp_path, other, value, code):
    assert gate(tmp_path, [cell(value, **other)], [cell(50.125)]).exit_code == code


def test_retraining_is_held_to_a_prediction_interval(tmp_path):
    baseline = [cell(*FIVE, row=f"run {n}", measured="52.000000") for n in range(15)]
    results = [cell(43.901, row="run 0", trained="there"), cell(44.101, row="run 1", trained="there")]
    found = gate(tmp_path, results + baseline[2:], baseline)
    # Student's t at 60 degrees of freedom and 0.00001 is 4.631, and the seeds' deviation is the root of 2.5.
    assert found.checks[0].tolerance == pytest.approx(4.631 * (2.5 * (1 + 1 / 5)) ** 0.5, abs=0.002)
    assert [each.grade for each in found.checks[:2]] == ["regression", "inconclusive"]


@pytest.mark.parametrize(("sd", "code"), [(0.5, 0), (0.6, 3)])
@pytest.mark.parametrize("value", [50, 90])
def test_a_tolerance_over_five_points_never_passes_unless_the_user_gave_it(tmp_path, value, sd, code):
    # Eight deviations of one seed against five: 8 × sd × √1.2 is 4.4 points, or 5.3.
    sides = [cell(value, trained="there")], [cell(50 - sd, 50 - sd, 50, 50 + sd, 50 + sd, measured="50.000")]
    assert gate(tmp_path, *sides).exit_code == code
    assert gate(tmp_path, *sides, tolerance=8).exit_code == 0


def test_coarse_rounding_counts_towards_the_five_points(tmp_path):
    assert gate(tmp_path, [cell(50)], [cell(50, measured="5E+1")]).exit_code == 3


def test_seeds_that_agree_by_chance_borrow_their_peers_spread(tmp_path):
    lucky, peer = cell(50, 50.01, 50.02), cell(49.5, 50, 50.5, row="peer")
    retrained = cell(48, trained="there")
    assert gate(tmp_path, [retrained, peer], [lucky, peer]).exit_code == 0
    assert gate(tmp_path, [retrained], [lucky]).exit_code == 1


@pytest.mark.parametrize(
    ("seeds", "value", "grade"),
    [((30, 70), 14, "regression"), ((30, 70), 16, "inconclusive"), ((70, 90), 49, "regression")],
)
def test_no_spread_is_so_wide_that_a_large_fall_is_excused(tmp_path, seeds, value, grade):
    assert failures(gate(tmp_path, [cell(value, trained="there")], [cell(*seeds)])) == [(NAME, grade)]


def test_without_a_spread_a_drop_fails_and_says_what_to_do(tmp_path):
    results, baseline = [cell(49.25, trained="there")], [cell(50.25)]
    assert "--tolerance" in gate(tmp_path, results, baseline).failures[0].reason
    assert gate(tmp_path, results, baseline, tolerance=1.5).exit_code == 0
    assert gate(tmp_path, results, baseline, tolerance=0.5).exit_code == 1


@pytest.mark.parametrize("trained", ["here", "there"])
def test_one_class_that_collapses_fails(tmp_path, trained):
    found = gate(tmp_path, [cell(0, column="boat", trained=trained)], [cell(*FIVE, column="boat")])
    assert found.exit_code == 1


def test_honest_retraining_of_a_whole_report_almost_never_fails():
    """Thirty runs of four metrics, five seeds, and runs whose true spreads differ about fivefold."""
    random, failed, caught = np.random.default_rng(0), 0, 0

    def entry(run, column, values):
        spread = {"seeds": len(values), "seed_sd": np.std(values, ddof=1)} if len(values) > 1 else {}
        fields = {
            "value": np.mean(values),
            "seed_values": tuple(values),
            "weights": (f"{run}-{len(values)}",),
        }
        return Entry((str(run),), str(column), "score", **fields, **spread)

    for _ in range(100):
        luck = 0.9 * random.normal(size=(30, 1, 6)) + 0.44 * random.normal(size=(30, 4, 6))
        scores = 60 + luck * random.lognormal(0, 0.4, (30, 1, 1))
        places = list(np.ndindex(30, 4))
        baseline = [entry(*place, scores[place][:5]) for place in places]
        spread = Spread(baseline)
        failed += any(
            check_score(old, entry(*place, scores[place][5:]), spread, None).grade == "regression"
            for old, place in zip(baseline, places, strict=True)
        )
        broken = entry(0, 0, scores[0, 0, 5:] - 15)
        caught += check_score(baseline[0], broken, spread, None).grade == "regression"
    assert failed <= 2
    assert caught >= 98


@pytest.mark.parametrize(("trained", "grade"), [("there", "inconclusive"), ("here", "regression")])
def test_a_break_even_point_may_vanish_after_retraining_only(tmp_path, trained, grade):
    pooled = {"column": "break_even_recall", "seed_sd": None, "seed_values": None}
    baseline = [cell(0.99, 0.99, **pooled), cell(*FIVE)]
    results = [cell(0, 0, trained=trained, measured="not reached", **pooled), cell(*FIVE)]
    assert gate(tmp_path, results, baseline).checks[0].grade == grade
