"""Triton serves every card on which it works, and the fallback asks no more of a GPU than stock torch."""

import pytest
import torch
from torch.nn import functional as F

from full_size import no_values
from plain_kernels import plain_loss
from segrepro.kernels import _tiled, forms
from segrepro.kernels.loss import upsample_cross_entropy


@pytest.mark.cuda
def test_triton_passes_its_trial():
    assert forms.gpu_form(torch.device("cuda")).__name__ == "segrepro.kernels._triton"


@pytest.mark.simulator
def test_a_kernel_that_runs_and_is_wrong_fails_its_trial(monkeypatch, capsys):
    from simulated_gpu import TRITON_STAND_INS

    monkeypatch.setitem(TRITON_STAND_INS, "_label", lambda scores, allowed, labels, *_: labels.zero_())
    monkeypatch.setattr(forms, "_passes_trial", forms.cache(forms._passes_trial.__wrapped__))
    scores, labels = torch.randn(1, 3, 2, 2), torch.randint(3, (1, 5, 5))
    for _ in range(2):
        loss = upsample_cross_entropy(scores.cuda(), labels.cuda())
    assert loss.item() == pytest.approx(plain_loss(scores.requires_grad_(), labels)[0].item())
    assert forms.gpu_form(torch.device("cuda")) is _tiled
    assert capsys.readouterr().err.count("a trial kernel gave a wrong answer") == 1


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("images", "classes", "cells", "side"),
    [(1, 60, 63, 500), (32, 21, 56, 224), (16, 150, 48, 384), (8, 150, 512, 512)],
)
def test_the_fallback_loss_takes_less_memory_than_stock_torch(
    simulator, monkeypatch, images, classes, cells, side
):
    def cost(loss_of):
        scores = (
            torch.empty(images, cells, cells, classes, device="cuda").permute(0, 3, 1, 2).requires_grad_()
        )
        labels = torch.empty(images, side, side, dtype=torch.int16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        launches, waits = simulator.launches, simulator.waits
        loss_of(scores, labels).backward()
        assert simulator.waits == waits
        return torch.cuda.max_memory_allocated(), simulator.launches - launches

    def stock(scores, labels):
        return F.cross_entropy(F.interpolate(scores, side, mode="bilinear"), labels.long(), ignore_index=-1)

    with no_values():
        monkeypatch.setattr(forms, "triton_works", lambda _: False)
        (memory, launches), (stock_memory, stock_launches) = cost(upsample_cross_entropy), cost(stock)
    torch.cuda.empty_cache()
    assert memory < stock_memory
    # The launches beyond stock's are on maps with no class axis: they keep stray labels from asserting.
    strips = -(-images * classes * side**2 // _tiled.STRIP_SCORES)
    assert launches <= 25 + stock_launches * strips
