import pytest
import torch

from segrepro.networks.layers import Scorer


def test_scores_keep_their_digits_under_autocast():
    scorer = Scorer(1, 2)
    scorer.weight.data = torch.tensor([20.0, 20.01]).view(2, 1, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        scores = scorer(torch.ones(1, 1, 1, 1, dtype=torch.bfloat16))
    assert scores.flatten().tolist() == pytest.approx([20.0, 20.01])
