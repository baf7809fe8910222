import gc

import pytest
import torch

from segrepro.hardware import Hardware
from small_training import make_dataset, open_split


@pytest.fixture
def gpu():
    hardware = Hardware.choose("cuda", "float32")
    yield hardware
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    return open_split(make_dataset(tmp_path_factory.mktemp("data"), images=24))
