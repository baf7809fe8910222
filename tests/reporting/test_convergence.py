import pytest

from handmade_store import training
from segrepro.reporting.convergence import Convergence, convergence, in_turn

HOUR = 3600


@pytest.mark.parametrize(
    ("scores", "target", "expected"),
    [
        ((10, 49.4, 49.5, 50), None, Convergence("converged", 3 * HOUR, 2 * HOUR)),
        ((50, 40, 30), None, Convergence("converged", HOUR, 0)),
        ((10, 20, 30), None, Convergence("still improving", None, 2 * HOUR)),
        ((30,), None, Convergence("still improving", None, 0)),
        ((10, 20, 30), 30, Convergence("converged", 3 * HOUR, 2 * HOUR)),
        ((10, 20, 30), 31, Convergence("not reached", None, 3 * HOUR)),
        ((0, 0), None, Convergence("not reached", None, 2 * HOUR)),
        ((None, None), None, Convergence("not reached", None, 0)),
    ],
)
def test_convergence(scores, target, expected):
    assert convergence(training(*scores), target) == expected


def test_one_unfinished_stage_leaves_the_whole_without_a_time():
    done, improving = Convergence("converged", 5, 4), Convergence("still improving", None, 9)
    assert in_turn([done, done]) == Convergence("converged", 10, 8)
    assert in_turn([done, improving]) == Convergence("still improving", None, 13)
