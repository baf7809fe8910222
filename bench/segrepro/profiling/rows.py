"""One row of a profile. This is the format of profile.json and profile.csv: extend it, never redefine it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from segrepro.store.results import Record

Mode = Literal["eager", "compiled", "stock"]

OK = "ok"
FLOPS_UNIT = "a multiply-add counts as 2 FLOPs"


def quick(seconds: Sequence[float]) -> float:
    """What the work takes when nothing disturbs it, for other work only ever adds time."""
    return float(np.quantile(seconds, 0.05))


class Row(Record):
    """One model under one set of conditions. None means not measured; docs/profiling.md explains each."""

    model: str
    batch_size: int | None = None
    size: str | None = None
    """HEIGHTxWIDTH."""
    precision: str | None = None
    mode: Mode | None = None
    device: str | None = None
    path: Literal["fast", "stock"] | None = None
    """Whether the fast path or torch alone ran a torch model."""
    status: str = OK
    """Or `out of memory at batch N`, or `failed: ` and the cause."""

    parameters: int | None = None
    size_mib: float | None = None
    gflops: float | None = None
    """For each image."""
    latency_ms: float | None = None
    latency_p95_ms: float | None = None
    forward_images_per_second: float | None = None
    file_to_mask_images_per_second: float | None = None
    train_images_per_second: float | None = None
    file_to_mask_data_wait_share: float | None = None
    train_data_wait_share: float | None = None
    forward_peak_mib: float | None = None
    train_peak_mib: float | None = None
    matmul_peak_gflops: float | None = None
    matmul_peak_share: float | None = None
    forward_compile_seconds: float | None = None
    train_compile_seconds: float | None = None
    reference_ms: float | None = None
    stage_ms: dict[str, float] = {}

    classes: int | None = None
    weights: Literal["trained", "random", "given", "none"] = "given"
    profile: str | None = None
    """The form that a catalog model was built in."""
    run: str | None = None
    """The key of the train job, for a run in the store."""
    data: str | None = None
    notes: tuple[str, ...] = ()
    uncounted: tuple[str, ...] = ()
    """The operators that ran and add nothing to `gflops`."""
    settings: dict[str, Any] = {}

    samples: dict[str, tuple[float, ...]] = {}
    """Seconds of iterations, by measure (`forward`, `file_to_mask`, `train`) and by `measure/stage`."""
    mean_seconds: dict[str, float] = {}
    """Of all iterations, including those that `samples` leaves out, by measure."""
    rounds: dict[str, tuple[float, ...]] = {}
    """Seconds of an iteration in each round, by measure: the quickest forward pass, or the others' mean."""
    reference: dict[str, tuple[float, ...]] = {}
    """Seconds of a fixed workload around each round, by measure."""
