import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from segrepro.cli.main import main
from user_folders import save, write

NETWORK = """
from torch import nn

from blocks import activation


def make(classes, width=4, bias=True):
    return nn.Sequential(nn.Conv2d(3, width, 1), activation(), nn.Conv2d(width, classes, 1, bias=bias))
"""
BLOCKS = "from torch import nn\n\n\ndef activation():\n    return nn.ReLU()\n"
MODEL = """
adapter = "segrepro.adapters.module:Module"
recipe = "brief"

[parameters]
code_path = "net.py"
factory = "net:make"
arguments = { width = 8, bias = false }

[profiles.paper]
arguments = { width = 16 }
"""
STUDY = """
[runs]
a = { model = "net.toml", dataset = "pets" }
b = { model = "net.toml", dataset = "pets", set = { arguments.width = 6 } }

[tables.1]
columns = ["mIU", "parameters"]
rows = [{ label = "A", run = "a" }, { label = "B", run = "b" }]
"""


class UserProject:
    """A folder with a dataset, a two-file network, its definition and a study."""

    @staticmethod
    def make(root):
        for number in range(13):
            # A pixel's class is its brightest channel, so any change of weights shows in the score.
            pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
            name = f"{'train' if number < 10 else 'val'}/{number:03}.png"
            save(root / "pets/images" / name, pixels)
            save(root / "pets/masks" / name, pixels.argmax(2).astype(np.uint8))
        write(root / "pets/classes.txt", "red\ngreen\nblue\n")
        recipe = "[recipes.brief]\nlr = 0.05\nbatch_size = 4\nsteps = 12\nvalidations = 2"
        files = {"net.py": NETWORK, "blocks.py": BLOCKS, "net.toml": MODEL, "study.toml": STUDY}
        for name, text in (files | {"shelf/reproductions/recipes.toml": recipe}).items():
            write(root / name, text)

    def __call__(self, line, code=0):
        words = shlex.split(line)
        plain = words[0] in ("compare", "score", "check") or words[1] in ("clean", "forget", "import")
        result = CliRunner().invoke(
            main, words if plain else [*words, "--catalog", "shelf"], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    def json(self, line):
        return json.loads(self(f"{line} --json").stdout)

    def miou(self, line):
        return self.json(f"evaluate {line} --dataset pets")["miou"]

    def listed(self):
        return {run["run"]: run for run in self.json("runs list")}

    def unreferenced(self):
        items = self.json("runs clean --unreferenced")["items"]
        return [item["reason"] for item in items if "no run refers" in item["reason"]]


@pytest.fixture(autouse=True)
def _no_details_in_the_store(monkeypatch):
    """Drawing them would take most of these tests' time."""
    from segrepro.reporting.scores import details
    from segrepro.workflows import evaluate

    def write_details(evaluation, out, *rest, **more):
        if out.parent.name != "jobs":
            details.write_details(evaluation, out, *rest, **more)

    monkeypatch.setattr(evaluate, "write_details", write_details)


@pytest.fixture
def user(tmp_path, monkeypatch):
    UserProject.make(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return UserProject()


@pytest.fixture(scope="module")
def _studied_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("studied")
    UserProject.make(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        UserProject()("reproduce study.toml --seeds 2")
        UserProject()("train net.toml --dataset pets --seeds 2 --name mine")
        UserProject()("evaluate mine --dataset pets")
    return root


@pytest.fixture
def studied(_studied_folder, monkeypatch):
    """The study's run `a` under two seeds, which `train` has also named `mine`."""
    monkeypatch.chdir(_studied_folder)
    return UserProject()
