"""Imported by the fork server alone. One run loads all that the commands import lazily."""

import gc
from pathlib import Path
from tempfile import TemporaryDirectory

from click.testing import CliRunner

from segrepro.cli.main import main
from toy_paper import Toy, make_catalog

with TemporaryDirectory() as name:
    root = Path(name)
    places = ["--catalog", make_catalog(root / "catalog"), "--store", root / "runs", "--out", root / "out"]
    CliRunner().invoke(main, ["reproduce", "toy:table2", "--device", "cpu", *map(str, places)])
Toy.calls.clear()
gc.freeze()
