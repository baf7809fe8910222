import importlib.util
import os
import shutil
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the tests of interruption need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

SIMULATED = "SIMULATED_NAME" in os.environ


@pytest.fixture
def simulator():
    """The simulated GPU's counters and switches."""
    from simulated_state import state

    return state


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The simulator stands in for a GPU in CI, where a skip would leave that code untested."""
    report = yield
    if SIMULATED and report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may skip on the simulator: {report.longrepr}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and not SIMULATED:
        _skip_unless_required("the simulator")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            _skip_unless_required("cuda")
    if item.get_closest_marker("detectron2") and importlib.util.find_spec("detectron2") is None:
        _skip_unless_required("detectron2")
    if item.get_closest_marker("latex") and not shutil.which("pdflatex"):
        _skip_unless_required("latex")


def _skip_unless_required(what):
    if what in os.environ.get("SEGREPRO_REQUIRE", "").split(","):
        pytest.fail(f"SEGREPRO_REQUIRE names {what}, which is not available")
    pytest.skip(f"needs {what}")
