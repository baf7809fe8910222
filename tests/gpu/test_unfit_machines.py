"""Without Python's headers, with an old driver or on a card too small or old: a result, or one message."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.simulator

TRAIN = ("train", "fcn-plus", "--dataset=demo", "--set=steps=2", "--set=validations=1")
WITHOUT_HEADERS = """
import sysconfig
for scheme in sysconfig._INSTALL_SCHEMES.values():
    scheme["include"] = scheme["platinclude"] = "absent"
"""


@pytest.fixture
def run(tmp_path):
    from simulate import environment

    def on(card, *words, code=0, first="", variables=(), **machine):
        script = f"{first}\nfrom segrepro.cli.main import main\nmain({list(words)})"
        own = os.environ | environment(card, devices=1, **machine) | dict(variables)
        ran = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=own, capture_output=True, text=True
        )
        assert ran.returncode == code, ran.stderr
        assert "Traceback" not in ran.stderr and "Warning" not in ran.stderr
        return ran

    return on


def test_without_pythons_headers_plain_torch_trains(run, tmp_path):
    ran = run("ampere", *TRAIN, first=WITHOUT_HEADERS, variables={"TRITON_CACHE_DIR": str(tmp_path)})
    assert ran.stderr.count("python3-dev") == 1
    assert "Python.h" not in ran.stderr


def test_an_old_driver_runs_the_demo_on_the_cpu_and_says_why(run):
    notices = run("t4", *TRAIN, driver=12.4).stderr
    assert notices.count("Running on the CPU, because NVIDIA's driver supports CUDA 12.4") == 1


@pytest.mark.parametrize(
    ("card", "driver", "cause"), [("t4", 12.4, "Update the driver"), ("v100", 13.0, "for an older CUDA")]
)
def test_the_fast_profile_stops_rather_than_take_the_cpu(run, card, driver, cause):
    (message,) = run(card, *TRAIN, "--profile=fast", driver=driver, code=2).stderr.splitlines()
    assert cause in message and "--device cpu" in message


def test_the_plan_assumes_no_gpu_that_cannot_be_used(run):
    old, cpu, gpu = (
        json.loads(run("t4", "plan", "holistic:table6", "--json", *device, driver=driver).stdout)
        for device, driver in (((), 12.4), (("--device=cpu",), 12.4), ((), 13.0))
    )
    assert old["seconds"] == cpu["seconds"] > gpu["seconds"]
    assert "too old" in old["warnings"][0]
    assert cpu["warnings"] == gpu["warnings"] == []


def test_a_card_that_is_too_small_is_foreseen_and_explained(run):
    too_much = ("--set=batch_size=512", "--set=trunk=resnet152", "--set=head_norm=true")
    no_torch = "import sys; sys.modules['torch._C'] = None"
    plan = run("t4", "plan", "holistic:table6", *too_much, gib=2, first=no_torch).stdout
    assert plan.count("and the Simulated T4 has 2.0. Use --set batch_size=256") == 4

    ran = run("t4", *TRAIN, "--set=batch_size=512", gib=0.05, code=1)
    assert "Out of memory for a training step with batch_size=512 on the Simulated T4" in ran.stderr
    assert "--set batch_size=256" in ran.stderr.splitlines()[-1]
