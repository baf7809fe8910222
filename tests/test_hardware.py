"""Choosing Apple's GPU, which only these stand-ins have met."""

import platform
import subprocess

import pytest
import torch

from segrepro import hardware
from segrepro.errors import InputError
from segrepro.execution.devices import listed_devices
from segrepro.hardware import Hardware
from segrepro.kernels import _tiled, forms


@pytest.fixture
def apple(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "Apple M2 Pro\n")
    hardware._say_once.cache_clear()


def test_auto_takes_apples_gpu_and_says_that_it_is_untested(apple, capsys):
    chosen = Hardware.choose()
    assert (chosen.device.type, chosen.precision, chosen.name) == ("mps", "float32", "Apple M2 Pro GPU")
    assert listed_devices("auto") == ["mps"]
    assert forms.gpu_form(chosen.device) is _tiled
    assert Hardware.choose("cpu").name.startswith("Apple M2 Pro, ")
    assert capsys.readouterr().err.count("untested") == 1


def test_a_job_on_apples_gpu_frees_its_cache_and_never_asks_for_cuda(apple, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: freed.append(True))
    monkeypatch.setattr(torch.cuda, "device", None)
    with Hardware.choose("mps").occupied():
        assert len(freed) == 1
    assert len(freed) == 2


def test_mps_is_refused_on_other_machines(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="needs an Apple chip"):
        Hardware.choose(torch.device("mps"))
