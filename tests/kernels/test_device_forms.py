"""The forms that run on a GPU. Without one, the torch form runs on the CPU and Triton is interpreted."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from plain_kernels import LAYOUTS, assert_best, plain_loss, upsample
from segrepro.kernels import _tiled
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.loss import upsample_cross_entropy
from segrepro.protocols import VOID

# Triton reads this once, when anything first imports it, so those tests need a process of their own.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FORMS = [
    pytest.param(("_tiled", "cpu"), id="torch"),
    pytest.param(("_tiled", "cuda"), id="torch-cuda", marks=pytest.mark.cuda),
    pytest.param(("_triton", "cuda"), id="triton-cuda", marks=pytest.mark.cuda),
]
CASES = [
    ((2, 5, 2, 3), (7, 13), "planar", torch.float32),
    ((1, 5, 2, 3), (2, 3), "cropped", torch.float32),
    ((1, 3, 5, 3), (2, 2), "transposed", torch.float16),
    ((1, 1, 1, 1), (3, 2), "planar", torch.float32),
    ((1, 150, 1, 2), (5, 7), "some channels", torch.bfloat16),
]


class Form:
    def __init__(self, module, device):
        self.module, self.device = importlib.import_module(f"segrepro.kernels.{module}"), device

    def argmax(self, scores, size, allowed=None):
        allowed = None if allowed is None else allowed.to(self.device)
        return self.module.best_classes(scores.to(self.device), size, allowed).cpu()

    def loss(self, scores, labels, weights, wanted=True):
        gradient = torch.full(scores.permute(0, 2, 3, 1).shape, torch.nan, device=self.device)
        inputs = [tensor.to(self.device) for tensor in (scores, labels, weights)]
        loss, weight = self.module.summed_loss(*inputs, gradient if wanted else None).cpu().double()
        return loss / weight, gradient.permute(0, 3, 1, 2).cpu().double() / weight


@pytest.fixture(params=[("_triton", "cpu")] if INTERPRETED else FORMS)
def form(request, monkeypatch):
    monkeypatch.setattr(_tiled, "STRIP_SCORES", 300)
    torch.manual_seed(0)
    return Form(*request.param)


class TestForm:
    @pytest.mark.parametrize(("shape", "size", "layout", "dtype"), CASES)
    def test_argmax_agrees_with_torch(self, form, shape, size, layout, dtype):
        scores = LAYOUTS[layout](torch.randn(shape).to(dtype))[:, :6]
        assert_best(form.argmax(scores, size), scores, size)
        allowed = torch.rand(scores.shape[:2]) < 0.5
        allowed[:, -1] = True
        assert_best(form.argmax(scores, size, allowed), scores, size, allowed)

    def test_argmax_ties_and_infinities(self, form):
        scores = torch.randint(0, 2, (1, 4, 9, 10)).float()
        assert torch.equal(form.argmax(scores, (18, 20)).long(), upsample(scores, (18, 20)).argmax(1))
        scores = torch.tensor([[-torch.inf, 5, -5], [0, 0, 0], [-9, -9, torch.inf]])[None, :, None]
        assert form.argmax(scores, (1, 6)).tolist() == [[[1, 1, 1, 2, 2, 2]]]
        assert not form.argmax(scores, (1, 6), torch.tensor([[True, False, False]])).any()

    @pytest.mark.parametrize(("shape", "size", "layout", "dtype"), CASES)
    def test_loss_agrees_with_torch(self, form, shape, size, layout, dtype):
        scores = LAYOUTS[layout]((3 * torch.randn(shape)).to(dtype))
        labels = torch.randint(VOID, shape[1], (shape[0], *size), dtype=torch.int16)
        labels[0, 0, 0] = 0
        weights = torch.rand(shape[1]) + 0.1
        assert_close(
            form.loss(scores, labels, weights), plain_loss(scores, labels, weights), rtol=1e-5, atol=1e-6
        )

    def test_loss_of_extreme_scores(self, form):
        scores, labels, weights = (
            1e4 * torch.randn(1, 3, 1, 2),
            torch.tensor([[[0, 1, VOID, 1]]]),
            torch.ones(3),
        )
        scores[:, 2] = -1e9
        plain = plain_loss(scores, labels)
        scores[:, 2] = -torch.inf
        assert_close(form.loss(scores, labels, weights), plain, rtol=1e-5, atol=1e-6)
        assert_close(form.loss(scores, labels, weights, wanted=False)[0], plain[0], rtol=1e-5, atol=1e-6)
        assert form.loss(scores, labels.clamp(min=2), weights)[0] == torch.inf

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize(("score", "label"), [(torch.nan, 0), (torch.inf, 0), (0, 3), (0, -2)])
    def test_a_diverged_score_or_a_stray_label_makes_the_loss_nan(self, form, score, label):
        scores = torch.tensor([0.0, score, 0.0]).view(1, 3, 1, 1)
        assert form.loss(scores, torch.tensor([[[1, label]]]), torch.ones(3))[0].isnan()


@pytest.mark.slow
def test_triton_under_its_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestForm"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("name", "pointers", "constants"),
    [
        ("_label", {"allowed": "*i8", "labels": "*i16"}, {"PIXELS": 256}),
        (
            "_add_up",
            {"labels": "*i16", "weights": "*fp32", "gradient": "*fp32", "sums": "*fp32"},
            {"PIXELS": 4, "CLASSES": 256, "class_step": 1},
        ),
    ],
)
@pytest.mark.parametrize(("capability", "scores"), [(75, "*fp16"), (90, "*bf16")], ids=["T4", "H100"])
def test_triton_compiles(name, pointers, constants, capability, scores, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    function = getattr(importlib.import_module("segrepro.kernels._triton"), name)
    types = {"scores": scores, **pointers, **dict.fromkeys(constants, "constexpr")}
    source = triton.compiler.ASTSource(
        function, {x: types.get(x, "i32") for x in function.arg_names}, constants
    )
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32)).asm["cubin"]


@pytest.mark.cuda
def test_a_cuda_graph_replays_both_kernels_on_new_scores():
    scores = torch.randn(2, 21, 6, 7, device="cuda", requires_grad=True)
    labels = torch.randint(VOID, 21, (2, 45, 50), device="cuda", dtype=torch.int16)

    def step():
        loss = upsample_cross_entropy(scores, labels)
        return loss.detach(), torch.autograd.grad(loss, scores)[0], upsample_argmax(scores, (45, 50))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        loss, gradient, predicted = step()
    scores.detach().normal_()
    graph.replay()
    assert_close((loss.double(), gradient.double()), plain_loss(scores, labels), rtol=1e-4, atol=1e-7)
    assert_best(predicted, scores, (45, 50))
