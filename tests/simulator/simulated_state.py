"""The simulated GPU's counters and switches, and its queue of work."""

import ctypes
from contextlib import contextmanager

import torch

cuda = ctypes.CDLL("libcuda.so.1")


class State(ctypes.Structure):
    """Mirrors `simulator` in cuda.c.

    uncomputed: launches whose result nobody wrote. Any is a gap in the simulator.
    contexts: a bit for each device that this process has touched.
    values: whether results are computed. Without them, memory, launches and waits are still true.
    fault: an error code that every later call returns, as after a failed assertion in a kernel.
    """

    _fields_ = [
        (name, ctypes.c_long)
        for name in ("launches", "waits", "replays", "uncomputed", "contexts", "values", "fault")
    ]
    recording = None
    """The work of the graph that is being captured."""


state = State.in_dll(cuda, "simulator")


@contextmanager
def without_values():
    before, state.values = state.values, False
    try:
        yield
    finally:
        state.values = before


def on_host(value):
    """An operator's argument or result, with each CUDA tensor as a CPU tensor over the same bytes."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return value
        memory = value.untyped_storage()
        shared = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
        twin = torch.empty(0, dtype=value.dtype, device=_CPU)
        if not value.numel():
            return twin.new_empty(value.shape)
        return twin.set_(shared, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items()}
    return _CPU if isinstance(value, torch.device) else value


_CPU = torch.device("cpu")


@contextmanager
def unobserved():
    """The stand-in arithmetic must be hidden from autograd, autocast and whatever counts operators."""
    with torch.inference_mode(), torch._C._DisableAutocast(), torch._C._DisableTorchDispatch():
        yield


def submit(work, *operands):
    """Call `work` with the operands `on_host`: now, or at each replay of the graph being captured."""
    if not state.values:
        return
    with unobserved():
        twins = on_host(operands)
        if state.recording is None:
            work(*twins)
        else:
            state.recording.append((work, twins))
