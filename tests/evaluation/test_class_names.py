from types import SimpleNamespace

import pytest

from segrepro.catalog.catalog import Catalog
from segrepro.errors import InputError
from segrepro.evaluation.predictor import check_class_names

ADE = Catalog().dataset("ade20k").classes


def check(changes, classes=ADE):
    names = tuple((dict(enumerate(classes)) | changes).values())
    check_class_names(SimpleNamespace(class_names=names), classes)


def test_other_wordings_of_a_long_list_are_accepted_and_said(capsys):
    check({7: "bed ", 6: "road, route", 13: "ground;earth"})
    assert not capsys.readouterr().err
    check({89: "television receiver", 90: "plane"})
    assert '2 of 150 class names as other words for the same: class 89 is "tele' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "classes", "message"),
    [
        ({0: "partition", 2: "floor", 3: "sky"}, ADE, 'class 2 is "floor"'),
        ({150: "background"}, ADE, 'class 150 is "background" in the model and missing'),
        ({index: f"thing {index}" for index in range(16)}, ADE, "class 0"),
        ({2: "bird"}, ("background", "cat", "dog"), 'class 2 is "bird"'),
    ],
)
def test_another_order_or_other_classes_are_refused(changes, classes, message):
    with pytest.raises(InputError, match=message):
        check(changes, classes)
