import subprocess
import sys

import pytest

from outside_models import define, run, run_json
from segrepro.catalog.libraries import LIBRARIES, Library
from user_folders import write

CODE = """
from segrepro.protocols import Prediction

class Colours:
    def __init__(self, classes, pretrained, channels=3):
        self.channels = channels

    def predict(self, images):
        return Prediction({"main": images[:, : self.channels].float()})
"""
TOML = """
adapter = "colours:Colours"
description = "The brightest channel"
recipe = ""
[parameters]
code_path = "colours.py"
class_names = ["red", "green", "blue"]
channels = 3
[profiles.quick]
channels = 2
"""


def plug_in(folder):
    write(folder / "models/colours.py", CODE)
    define(folder / "models", TOML, "colours")
    return folder


def listed(*options):
    return {model["name"]: model for model in run_json("models", "list", *options)}


def test_listing_imports_no_torch():
    code = "import sys, segrepro; from segrepro.cli.main import main\n"
    code += "main(['models', 'list'], standalone_mode=False); assert 'torch' not in sys.modules"
    assert "holistic-fcn-plus" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_catalog_folder_adds_models_in_each_profile(tmp_path):
    assert "colours" not in listed()
    assert listed("--catalog", plug_in(tmp_path))["colours"]["parameters"]["channels"] == 3
    assert listed("--catalog", tmp_path, "--profile", "quick")["colours"]["parameters"]["channels"] == 2
    assert "The brightest channel" in run("models", "list", "--catalog", tmp_path).stdout


def test_an_entry_point_adds_models(tmp_path, monkeypatch):
    write(plug_in(tmp_path / "colour_plugin") / "__init__.py", "")
    information = tmp_path / "colour_plugin-1.0.dist-info"
    write(information / "METADATA", "Metadata-Version: 2.1\nName: colour-plugin\nVersion: 1.0\n")
    write(information / "entry_points.txt", "[segrepro.catalog]\ncolours = colour_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "colours" in listed()
    assert run("models", "verify", "colours").exit_code == 0


def test_verify_prints_a_line_a_check_and_exits_1_on_a_failure(tmp_path):
    command = ("models", "verify", "colours", "--catalog", plug_in(tmp_path))
    checks = run_json(*command)
    assert {check["status"] for check in checks} == {"ok", "skipped"}
    broken = run(*command, "--set", "channels=2")
    assert broken.exit_code == 1 and len(broken.stdout.splitlines()) == len(checks)
    assert 'FAILED  shapes: "main" is torch.float32 of shape (2, 2, 64, 96)' in broken.stdout
    assert run(*command, "--set", "chanels=2").exit_code == 2


@pytest.mark.parametrize(("model", "module"), [("smp-unet", "smp"), ("segformer", "transformers")])
def test_an_absent_library_is_named_with_its_extra(monkeypatch, model, module):
    key = f"segrepro.adapters.{module}"
    monkeypatch.setitem(LIBRARIES, key, Library("not_installed_here", LIBRARIES[key].install))
    refused = run("models", "verify", model)
    assert refused.exit_code == 2 and f"pip install 'segrepro[{module}]'" in refused.stderr
    assert listed()[model]["install"] == f"pip install 'segrepro[{module}]'"
