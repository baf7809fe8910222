import torch

from segrepro.adapters.support.weights import save_tensors, weights_digest


def test_a_digest_follows_the_values_and_not_the_definition_beside_them(tmp_path):
    def digest(value, definition):
        tensors = {"weight": torch.full((2, 3), value, dtype=torch.bfloat16), "count": torch.tensor(7)}
        save_tensors(tensors, tmp_path / "weights.safetensors", definition)
        return weights_digest(tmp_path / "weights.safetensors")

    assert digest(1, {"width": 1}) == digest(1, {"width": 1, "zoom": 1}) != digest(2, {"width": 1})
