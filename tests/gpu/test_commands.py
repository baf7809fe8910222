"""Whole commands on two simulated GPUs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segrepro.cli.main import main
from segrepro.hardware import Hardware
from segrepro.store.store import Store

pytestmark = pytest.mark.simulator

SHORT = ("--profile", "demo", "--set", "steps=2", "--set", "validations=1")
FEW_IMAGES = ("--set", "max_images=2")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words, code=0):
    ran = CliRunner().invoke(main, list(words), catch_exceptions=False)
    assert ran.exit_code == code, ran.output
    return ran


def python(*words):
    ran = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.slow
def test_the_shortened_demo_runs_on_both_gpus(tmp_path):
    command("reproduce", *SHORT, *FEW_IMAGES, "--out", "out")
    store, hardware = Store(tmp_path / "runs"), Hardware.choose("cuda")
    records = list(store.records())
    assert len(records) > 70
    assert {(record.device, record.precision) for record in records} == {(hardware.name, hardware.precision)}
    logs = "".join(path.read_text() for path in store.root.rglob("log.txt"))
    assert "on cuda:0" in logs and "on cuda:1" in logs


class Doubles(TorchDispatchMode):
    """Collects the operators that make float64 on a GPU. Apple's has none."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.is_cuda and output.dtype == torch.float64:
                self.found.add(func)
        return outputs


def test_train_evaluate_and_predict_keep_no_memory_and_need_no_float64(tmp_path):
    Hardware.choose("cuda").release_memory()
    before, on = torch.cuda.memory_reserved(1), ("--dataset", "demo", "--device", "cuda:1")
    Image.fromarray(np.zeros((30, 6000, 3), np.uint8)).save(tmp_path / "panorama.png")
    options = ["test_scales=[0.75,1]", "test_flip=true", "window=48", "boundary=true", "max_images=2"]
    with Doubles() as doubles:
        command("train", "light-dcnn", *on, *SHORT, "--name", "light")
        scores = command("evaluate", "light", *on, *(f"--set={option}" for option in options), "--json")
        assert torch.cuda.memory_reserved(1) == before
        command("predict", "light", "panorama.png", "--device", "cuda:1", "--out", "masks")
    assert json.loads(scores.stdout)["images"] == 2
    assert Image.open(tmp_path / "masks/predictions/panorama.png").size == (6000, 30)
    assert not doubles.found


def test_a_head_trains_on_cached_features(tmp_path):
    command("train", "probe", "--dataset", "demo", "--device", "cuda", *SHORT)
    assert {record.kind for record in Store(tmp_path / "runs").records()} >= {"features", "train"}


def test_a_model_passes_verification():
    command("models", "verify", "fcn-plus", "--profile", "demo", "--device", "cuda")


def test_profiling_the_second_gpu_leaves_the_first_alone():
    words = ["profile", "fcn-plus", "--profile=demo", "--size=64", "--seconds=0.01", "--device=cuda:1"]
    script = f"""
from segrepro.cli.main import main
main({words}, standalone_mode=False)
from simulated_state import state
print(bin(state.contexts))
"""
    assert python("-c", script).stdout.split()[-1] == "0b10"


def test_a_cuda_error_ends_its_row_and_keeps_the_earlier_ones(simulator, monkeypatch):
    from segrepro.adapters.holistic import Plus

    def predict(self, images, *rest):
        simulator.fault = simulator.fault or 710 * (len(images) == 2)  # a kernel's assertion
        return plain(self, images, *rest)

    plain = Plus.predict
    monkeypatch.setattr(Plus, "predict", predict)
    batches = (f"--batch-size={images}" for images in (1, 2, 3))
    words = ["--profile=demo", "--size=32", "--seconds=0.01", "--measure=forward", "--device=cuda", "--json"]
    try:
        ran = CliRunner().invoke(main, ["profile", "fcn-plus", *batches, *words], catch_exceptions=False)
    finally:
        simulator.fault = 0
    first, second, third = (row["status"] for row in json.loads(ran.stdout))
    assert (first, "device-side assert" in second, "an earlier row" in third) == ("ok", True, True)


@pytest.mark.slow
def test_two_ranks_share_a_training(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    python(*launcher, "-m", "segrepro", "train", "fcn-plus", "--dataset", "demo", *SHORT)
    assert f"2 × {torch.cuda.get_device_name()}" in {
        record.device for record in Store(tmp_path / "runs").records()
    }
