"""`profile --against`, with real processes. Each slowdown is large, so that no test depends on noise."""

import json
import subprocess

import pytest

import segrepro as api
from segrepro.workflows.side import import_path
from tiny_store import segrepro

NETWORK = """
import time
from torch import nn

def make(classes):
    network = nn.Conv2d(3, classes, 1)
    network.register_forward_hook(lambda *_: {hook})
    print("a model may print")
    return network
"""
QUICKLY = "--size", 16, "--seconds", 0.01, "--device", "cpu"


def checkout(folder, hook):
    """Its definition names a package, which both checkouts call by the same name."""
    (folder / "src" / "nets").mkdir(parents=True)
    (folder / "src" / "nets" / "__init__.py").write_text(NETWORK.format(hook=hook))
    (folder / ".git").mkdir()
    definition = 'adapter = "segrepro.adapters.module:Module"\nparameters = { factory = "nets:make" }'
    (folder / "net.toml").write_text(definition)
    return folder / "net.toml"


@pytest.fixture
def started(monkeypatch):
    processes, start = [], subprocess.Popen.__init__

    def record(process, *arguments, **options):
        processes.append(process)
        start(process, *arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", record)
    return processes


def test_a_slower_package_fails_against_the_base_checkout_in_every_measure(tmp_path, monkeypatch):
    checkout(tmp_path / "new", "time.sleep(0.1)")
    monkeypatch.chdir(tmp_path / "new")
    monkeypatch.syspath_prepend(tmp_path / "new" / "src")  # as an editable install does
    old = checkout(tmp_path / "base", "None")
    ran = segrepro("profile", "net.toml", "--against", old, *QUICKLY, "--json", "--out", "out", exit_code=1)
    timings = json.loads(ran.stdout)["timings"]
    assert [(each["measure"], each["grade"]) for each in timings] == [
        (measure, "regression") for measure in ("forward", "file_to_mask", "train")
    ]
    assert all(each["new_ms"] >= 100 > each["old_ms"] for each in timings)
    assert "(failed)" in (tmp_path / "new" / "out" / "against.md").read_text()


def test_a_faster_model_passes_and_one_that_breaks_between_turns_fails(tmp_path):
    breaks = "time.sleep(0.01) if len(_[1][0]) == 1 or next(calls) < 14 else 1 / 0"
    new = checkout(tmp_path / "new", breaks)
    with (tmp_path / "new" / "src" / "nets" / "__init__.py").open("a") as code:
        code.write("calls = iter(range(999))")
    old = checkout(tmp_path / "base", "time.sleep(0.08)")
    found = api.profile(new, against=old, size=16, batch_size=[2, 1], measure="forward", seconds=0.01)
    assert [(each.batch_size, each.grade) for each in found.timings] == [(1, "passed"), (2, "regression")]
    assert "ZeroDivisionError" in str(found)
    assert (found.exit_code, list(found.to_frame()["grade"])) == (1, ["passed", "regression"])


def test_an_unknown_model_is_bad_input_and_leaves_no_process(started):
    ran = segrepro("profile", "fcn-plsu", "--against", "fcn-plus", "--profile", "demo", *QUICKLY, exit_code=2)
    assert 'Did you mean "fcn-plus"' in ran.stderr
    assert len(started) >= 2 and all(process.poll() is not None for process in started)


@pytest.mark.parametrize(
    "arguments",
    [
        ("--against", "a"),
        ("a", "b", "--against", "c"),
        ("a", "--tolerance", 5),
        ("a", "--against", "b", "--tolerance", "nan"),
        ("a", "--against", "b", "--size-only"),
        ("a", "--against", "b", "--curves"),
        ("a", "--against", "b", "--size", "big"),
    ],
)
def test_bad_usage_starts_nothing(started, arguments):
    segrepro("profile", *arguments, exit_code=2)
    assert not started


def test_a_definition_in_this_checkout_keeps_the_import_path(tmp_path, monkeypatch):
    own = checkout(tmp_path, "None")
    monkeypatch.chdir(tmp_path / "src")
    assert import_path(own, ["usual"]) == import_path("fcn-plus", ["usual"]) == ["usual"]
