import pytest

from handmade_store import training
from segrepro.reporting.convergence import Cost, best_score, convergence

HOUR = 3600


@pytest.mark.parametrize(
    ("scores", "reached", "after"),
    [
        ((10, 30, 31, 30), 2, 1),
        ((30, 30, 30, 5), 1, 0),
        ((35, 35, 29, 30, 30, 30), 4, 3),
        ((10, 20, 40, 40), None, 2),
        ((10, 20, 29), None, 3),
        ((None, None, None), None, 0),
    ],
)
def test_a_target_must_hold_for_three_checks(scores, reached, after):
    found = convergence([training(*scores)], 30)
    assert found.cost == (reached and Cost(10 * reached, None, reached * HOUR))
    assert found.after == Cost(10 * after, None, after * HOUR)


def test_earlier_stages_count_in_full():
    boxes = training(80, 80).model_copy(update={"step_gflop": 2.0})
    masks = training(10, 40, 40, 40).model_copy(update={"step_gflop": 5.0})
    assert convergence([boxes, masks], 30).cost == Cost(20 + 20, 20 * 2 + 20 * 5, 4 * HOUR)
    assert convergence([training(80), masks], 30).cost.gflop is None


def test_the_best_score_that_was_held():
    curve = training(10, 50, 20, 30, 40)
    assert [best_score(curve, checks) for checks in (1, 2, 3, 6)] == [50, 30, 20, None]
