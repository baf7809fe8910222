"""Completes the simulated GPU inside torch, torchvision and Triton. sitecustomize.py calls these."""

import atexit
import os
import sys
from functools import wraps

import torch

from simulated_operators import take_over
from simulated_state import cuda, state, submit, unobserved


def complete_torch():
    take_over("aten")
    _record_graphs()
    _keep_values_when_compiling()
    # One fused attention is enough, and this is the one that every card has.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    # NCCL needs a real driver, and gloo also takes CUDA tensors.
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda *args, **kwargs: new_group(*args, **kwargs | {"backend": "gloo"})
    atexit.register(_fail_if_uncomputed)


def complete_torchvision():
    take_over("torchvision")


def complete_triton():
    """The project's kernels are really compiled and launched. Their values come from its torch forms."""
    from triton.runtime.jit import JITFunction

    run = JITFunction.run

    @wraps(run)
    def run_with_values(kernel, *args, warmup, **kwargs):
        stand_in = None if warmup else TRITON_STAND_INS.get(kernel.fn.__name__)
        before = cuda.simulator_cover(stand_in is not None)
        try:
            compiled = run(kernel, *args, warmup=warmup, **kwargs)
        finally:
            cuda.simulator_cover(before)
        if stand_in:
            submit(stand_in, *args)
        return compiled

    JITFunction.run = run_with_values


def _label(scores, allowed, labels, *_):
    from segrepro.kernels import _tiled

    labels.copy_(_tiled.best_classes(scores, labels.shape[1:], None if allowed is None else allowed != 0))


def _add_up(scores, labels, weights, gradient, block_sums, *_):
    from segrepro.kernels import _tiled

    block_sums.zero_()
    block_sums[0] = _tiled.summed_loss(scores, labels, weights, gradient)


TRITON_STAND_INS = {"_label": _label, "_add_up": _add_up}


def _record_graphs():
    """A replay repeats the captured arithmetic on the same addresses."""
    graph = torch.cuda.CUDAGraph
    real_begin, real_end, real_replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        real_begin(self, *args, **kwargs)
        state.recording = self.recording = []

    def capture_end(self):
        state.recording = None
        real_end(self)

    def replay(self):
        real_replay(self)
        with unobserved():
            for work, operands in self.recording:
                work(*operands)

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay


def _keep_values_when_compiling():
    """Inductor's kernels cannot run. Where values are wanted, the traced graph runs operator by operator."""
    real_compile = torch.compile

    @wraps(real_compile)
    def compile_(*args, **kwargs):
        if state.values and "backend" not in kwargs:
            graphed = kwargs.pop("mode", None) == "reduce-overhead"
            kwargs["backend"] = "cudagraphs" if graphed else "aot_eager"
        return real_compile(*args, **kwargs)

    torch.compile = compile_


def _fail_if_uncomputed():
    if state.uncomputed:
        print(
            f"The simulator computed no result for {state.uncomputed} launches.", file=sys.stderr, flush=True
        )
        os._exit(1)
