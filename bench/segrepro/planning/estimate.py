"""How long jobs will take, from their arithmetic and this machine's speed. It never builds a model."""

import math
import os
import shutil
import statistics
from pathlib import Path

from segrepro.catalog.definitions import Recipe
from segrepro.catalog.models import ModelSpec
from segrepro.planning.jobs import Job
from segrepro.readers.io.prefetch import worker_count
from segrepro.scoring.protocol import evenly_spaced
from segrepro.store.results import JobRecord
from segrepro.store.store import Store

_PASSES_PER_STEP = 3  # forward, and backward for both inputs and weights
_FROZEN_STAGE_SHARE = 0.1  # of the arithmetic, which then has no backward pass
_SAMPLED_IMAGES = 5
_ASSUMED_GFLOP_PER_MEGAPIXEL = 400.0  # about a ResNet-50 with a decoder
_OVERHEAD_GFLOP_PER_IMAGE = 0.25  # the arithmetic that would fit in the time spent outside the network
_LABEL_GFLOP_PER_MEGAPIXEL = 15.0  # the same, for augmentation and the loss
_THREAD_POWER = 0.8  # two threads train about 1.7 times as fast as one
_STARTUP_SECONDS = 0.3
_LONG_ENOUGH_SECONDS = 20.0
_BFLOAT16_CORE_RATE, _FLOAT32_CORE_RATE, _GPU_RATE = 250.0, 45.0, 50_000.0  # GFLOP/s, sustained


class Estimator:
    def __init__(self, store: Store, device: str) -> None:
        self._store = store
        self._on_gpu = device.startswith("cuda") or (device == "auto" and bool(shutil.which("nvidia-smi")))
        self._megapixels: dict[str, float] = {}
        self._timed = [record for record in store.records() if self._is_like_this_machine(record)]

    @property
    def calibrated(self) -> bool:
        """Whether the store holds long jobs from this kind of device. If not, its speed is assumed."""
        return bool(self._timed)

    def seconds(self, job: Job) -> float:
        if job.data is None:
            return _STARTUP_SECONDS
        if job.data.fingerprint not in self._megapixels:
            self._megapixels[job.data.fingerprint] = _mean_megapixels(job, self._store)
        return _STARTUP_SECONDS + _gflop(job, self._megapixels[job.data.fingerprint]) / self._rate(job)

    def _is_like_this_machine(self, record: JobRecord) -> bool:
        return bool(record.gflop_per_second) and record.device.endswith("threads") != self._on_gpu

    def _rate(self, job: Job) -> float:
        timed = [record for record in self._timed if record.kind == job.kind] or self._timed
        if timed:
            return statistics.median(map(self._rate_here, timed))
        if self._on_gpu:
            return _GPU_RATE
        cpuinfo = Path("/proc/cpuinfo")
        bfloat16 = job.precision != "float32" and cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
        return _threads() ** _THREAD_POWER * (_BFLOAT16_CORE_RATE if bfloat16 else _FLOAT32_CORE_RATE)

    def _rate_here(self, record: JobRecord) -> float:
        """A job may have shared the cores with another, as under `--device cpu,cpu`."""
        rate = record.gflop_per_second or 0.0
        return rate if self._on_gpu else rate * (_threads() / int(record.device.split()[-2])) ** _THREAD_POWER


def _threads() -> int:
    """As torch will choose, without importing it."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), worker_count()) if asked.isdecimal() and int(asked) else worker_count()


def learned_rate(job: Job, store: Store, seconds: float) -> float | None:
    """The speed that a finished job shows, unless start-up or a guessed cost could explain it."""
    if seconds < _LONG_ENOUGH_SECONDS or job.data is None or job.model.gflop_per_megapixel is None:
        return None
    return _gflop(job, _mean_megapixels(job, store)) / seconds


def _mean_megapixels(job: Job, store: Store) -> float:
    assert job.data is not None
    split = job.data.open(store)
    sampled = evenly_spaced(len(split), _SAMPLED_IMAGES)
    return statistics.mean(math.prod(split.image(index).shape[:2]) for index in sampled) / 1e6


def _gflop(job: Job, megapixels: float) -> float:
    assert job.data is not None
    recipe, options, images = job.recipe, job.options, job.data.images
    if job.kind != "train":
        views = sum(scale**2 for scale in options.test_scales) * (1 + options.test_flip)
        seen = math.prod(options.warp) / 1e6 if options.warp else megapixels
        reads_boxes = "proposals" in job.upstream and not job.model.parts
        each = _OVERHEAD_GFLOP_PER_IMAGE if reads_boxes else _prediction(job.model, seen)
        return min(images, options.max_images or images) * views * each
    if recipe is None:
        return 0.0
    frozen = min(1, _FROZEN_STAGE_SHARE * _number(job.model, "frozen_stages"))
    network = (_PASSES_PER_STEP * (1 - frozen) + frozen) * _cost(job.model)
    sample = (network + _LABEL_GFLOP_PER_MEGAPIXEL) * _sample_megapixels(recipe, megapixels)
    steps = recipe.total_steps(images)
    validated = min(steps, recipe.validations) * recipe.held_out(images)
    seen = math.prod(recipe.resize) / 1e6 if recipe.resize else megapixels
    return steps * recipe.batch_size * (sample + _OVERHEAD_GFLOP_PER_IMAGE) + validated * _prediction(
        job.model, seen
    )


def _cost(model: ModelSpec) -> float:
    own = model.gflop_per_megapixel or sum(map(_cost, model.parts.values())) or _ASSUMED_GFLOP_PER_MEGAPIXEL
    return own * _number(model, "zoom", 1) ** 2


def _number(model: ModelSpec, name: str, default: float = 0) -> float:
    """A user's model may give one of these names to a parameter of another kind."""
    value = model.parameters.get(name)
    return value if isinstance(value, int | float) and value > 0 else default


def _prediction(model: ModelSpec, megapixels: float) -> float:
    """GFLOP for one image, for the usual ways in which a model chooses its own input size."""
    if "segmenter" in model.parts:
        return (1 + _number(model, "top")) * _prediction(model.parts["segmenter"], megapixels)
    if side := _number(model, "input_size"):
        megapixels = side**2 / 1e6
    elif side := _number(model, "shorter_side"):
        megapixels = _four_by_three(side)
    return _cost(model) * megapixels + _OVERHEAD_GFLOP_PER_IMAGE


def _sample_megapixels(recipe: Recipe, megapixels: float) -> float:
    if recipe.resize:
        megapixels = math.prod(recipe.resize) / 1e6
    elif recipe.shorter_side:
        megapixels = _four_by_three(recipe.shorter_side)
    if recipe.crop:
        return min(megapixels, math.prod(recipe.crop) / 1e6)
    return megapixels * statistics.mean(scale**2 for scale in recipe.scales)


def _four_by_three(shorter_side: float) -> float:
    return shorter_side**2 * 4 / 3 / 1e6
