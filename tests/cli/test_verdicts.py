"""The rule on real, tiny trainings, through `reproduce` and `compare`."""

import shlex

import pytest
from click.testing import CliRunner

import segrepro
from handmade_store import read_csv
from segrepro.cli.main import main
from small_training import make_dataset
from user_folders import write

STUDY = """
[recipes.short]
lr = 0.05
batch_size = 4
steps = 12
holdout = 2
validations = 4

[runs]
first = { model = "small.toml", dataset = "data", recipe = "short" }
again = { model = "small.toml", dataset = "data", recipe = "short", set = { seed = 5 } }
nudged = { model = "small.toml", dataset = "data", recipe = "short", set = { lr = 0.0501 } }
idle = { model = "small.toml", dataset = "data", recipe = "short", set = { lr = 1e-9 } }

[tables.1]
columns = ["mIU", "steps@mIU=1", "gflop@mIU=1"]
rows = [{ label = "First", run = "first" }, { label = "Idle", run = "idle" }]

[[claims]]
text = "A model beats itself under other seeds."
higher = "first"
lower = "again"

[[claims]]
text = "A model beats itself under the same seeds."
higher = "first"
lower = "nudged"

[[claims]]
text = "Learning helps."
higher = "first"
lower = "idle"
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_dataset(tmp_path / "data")
    write(tmp_path / "small.toml", 'adapter = "small_training:Small"')
    write(tmp_path / "mine.toml", STUDY)
    return tmp_path / "reports/quick"


def test_a_model_does_not_beat_itself_and_the_printed_command_settles_a_real_effect(study):
    first = segrepro.reproduce("mine.toml:claims", profile="quick", precision="float32")
    assert [each.finding for each in first.verdicts] == ["inconclusive"] * 3
    compared = segrepro.compare("mine:first", "mine:idle")
    assert (compared["verdict"], compared["reasons"]) == (
        "inconclusive",
        ["1 seed a side, where 3 are needed"],
    )
    assert "--seeds 5" in compared["commands"][0]

    outcome = CliRunner().invoke(main, shlex.split(first.verdicts[2].command)[1:], catch_exceptions=False)
    assert "**supported**" in outcome.stdout
    segrepro.reproduce("mine.toml:claims", seeds=5, profile="quick", precision="float32")
    claims = read_csv(study / "claims.csv")
    assert [row["verdict"] for row in claims] == ["inconclusive", "inconclusive", "supported"]

    assert segrepro.compare("mine:first", "mine:again")["verdict"] == "inconclusive"
    compared = segrepro.compare("mine:first", "mine:idle")
    assert (compared["verdict"], compared["seeds"]) == ("supported", 5)
    expected = [float(claims[2][name]) for name in ("effect", "low", "high")]
    assert list(compared["difference"]["miou"].values()) == pytest.approx(expected, abs=1e-5)

    cells = {
        row["column"]: row["measured"] for row in read_csv(study / "results.csv") if row["row"] == "First"
    }
    # Two 3×3 convolutions on four 16×16 images. The first needs no gradient for its input.
    step = 2 * 9 * 4 * 256 * (3 * 6 * 2 + 6 * 3 * 3) / 1e9
    assert float(cells["gflop@mIU=1"]) == pytest.approx(float(cells["steps@mIU=1"]) * step, rel=0.1)
