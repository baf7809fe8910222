import pytest

from segrepro.errors import InputError
from segrepro.reporting.server import parse_server_result

CLASSES = ("background", "cat", "diningtable")


@pytest.mark.parametrize(
    "text",
    [
        "Competition | Category | Score\n-- | -- | --\nObject Segmentation (comp6) | background | 90.50000\n"
        "Object Segmentation (comp6) | cat | 0.00000\nObject Segmentation (comp6) | diningtable | 59.50000",
        "Submitted 2016\nBackground\t90.5\nCat\t0\nDining table\t59.5\nMean\t50.0",
        "  background: 90.500%\n  cat:  0.000%\n diningtable: 59.500%\n-----\nAverage accuracy: 50.000%",
        '"diningtable";"59,5"\r\n"cat";"0,0"\r\n"background";"90,5"',
        "background 90\uff0e\uff15 cat 0 diningtable 59.5",
        "background\n90.5\ncat\n0\ndining_table\n59.5\n",
        "90.5\tbackground\n0\tcat\n59.5\tdiningtable\n50.0\tmean\n",
        "90.5% background\n0.0% cat\n59.5% dining table\n2016",
        "90.5\nbackground\n0\ncat\n59.5\ndiningtable\n50.0\nmean\n",
        "90,5;background;0;cat;59,5;diningtable;50;average",
        "1 background 90.5\n2 cat 0\n3 diningtable 59.5",
        "1|90.5|background\n2|0|cat\n3|59.5|diningtable",
    ],
)
def test_the_scores_are_found_however_they_were_copied(text):
    assert parse_server_result(text, CLASSES, "f") == {"background": 90.5, "cat": 0, "diningtable": 59.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("background 90 cat 5", "no score for diningtable"),
        ("background cat diningtable\n90 5 60", "no score for background, cat"),
        ("background 90 cat -5 diningtable 60", "no score for cat"),
        ("background 90 cat 5 diningtable 60 cat 6", "one submission"),
        ("background 0.9 cat 0.05 diningtable 0.6", "in percent"),
        ("background 900 cat 5 diningtable 60", "in percent"),
        ("background 90 cat 5 diningtable 60 mean 70", "average 51.67"),
        ("90 background\n5 cat\n60 diningtable\n70 mean", "average 51.67"),
    ],
)
def test_doubtful_text_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_server_result(text, CLASSES, "f")
