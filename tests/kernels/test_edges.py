"""Following edges on a CPU, against the torch form that other devices and exported graphs run."""

import pytest
import torch

from segrepro.kernels.edges import follow_edges


@pytest.mark.parametrize(
    ("classes", "bands", "size", "steps"),
    [(40, 3, (17, 22), 5), (16, 1, (9, 3), 2), (2, 6, (1, 1), 1), (33, 3, (2, 31), 0)],
)
def test_the_kernel_agrees_with_plain_torch(classes, bands, size, steps):
    generator = torch.Generator().manual_seed(0)
    scores = 5 * torch.randn(3, classes, 4, 5, generator=generator)
    images = torch.randint(60, (3, bands, *size), generator=generator, dtype=torch.uint8)
    plain = follow_edges(scores.clone().requires_grad_(), images, steps)
    assert plain.requires_grad
    torch.testing.assert_close(follow_edges(scores, images, steps), plain, atol=1e-4, rtol=0)


def test_a_score_that_is_nan_is_not_hidden():
    scores = torch.zeros(1, 3, 2, 2)
    scores[0, 1, 0, 0] = torch.nan
    assert follow_edges(scores, torch.zeros(1, 3, 8, 8), 2).isnan().any()
