import argparse

import numpy as np
import pytest
import torch

from outside_models import Trap
from segrepro.adapters.support.weights import read_tensors, save_tensors, weights_digest
from segrepro.errors import InputError


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapper", ["state_dict", "model_state", None])
def test_numpy_values_beside_the_weights_are_skipped_and_run_nothing(tmp_path, wrapper, zipped):
    def read(**beside):
        weights = {"weight": torch.arange(3)}
        checkpoint = ({wrapper: weights} if wrapper else weights) | beside
        torch.save(checkpoint, tmp_path / "best.pth", _use_new_zipfile_serialization=zipped)
        return {name: tensor.tolist() for name, tensor in read_tensors(tmp_path / "best.pth").items()}

    scores = {"best": np.float64(0.7), "epoch": np.int32(3), "ious": np.ones(2, np.float32)}
    assert read(**scores, args=argparse.Namespace(lr=0.1)) == {"weight": [0, 1, 2]}
    with pytest.raises(InputError, match="could run code"):
        read(best=np.array([Trap(tmp_path / "ran")], object))
    assert not (tmp_path / "ran").exists()


def test_a_digest_follows_the_values_and_not_the_definition_beside_them(tmp_path):
    def digest(value, definition):
        tensors = {"weight": torch.full((2, 3), value, dtype=torch.bfloat16), "count": torch.tensor(7)}
        save_tensors(tensors, tmp_path / "weights.safetensors", definition)
        return weights_digest(tmp_path / "weights.safetensors")

    assert digest(1, {"width": 1}) == digest(1, {"width": 1, "zoom": 1}) != digest(2, {"width": 1})
