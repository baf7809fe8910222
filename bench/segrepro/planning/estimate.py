"""How long jobs will take, from their arithmetic and this machine's speed. It never builds a model."""

import math
import os
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path

from segrepro.cards import Card, cards, driver_fault, mixed_precision
from segrepro.catalog.models import ModelSpec
from segrepro.planning.gpu_memory import Need, gpu_need
from segrepro.planning.jobs import Job
from segrepro.planning.pixels import image_megapixels, input_megapixels, mean_sample_megapixels, number
from segrepro.readers.io.prefetch import worker_count
from segrepro.store.features import VALUE_BYTES
from segrepro.store.results import JobRecord
from segrepro.store.store import Store

_PASSES_PER_STEP = 3  # forward, and backward for both inputs and weights
_FROZEN_STAGE_SHARE = 0.1  # of the arithmetic, which then has no backward pass
_ASSUMED_GFLOP_PER_MEGAPIXEL = 400.0  # about a ResNet-50 with a decoder
_ASSUMED_VALUES_PER_PIXEL = 14.0  # the last three stages of a ResNet-50
_OVERHEAD_GFLOP_PER_IMAGE = 0.25  # the arithmetic that would fit in the time spent outside the network
_LABEL_GFLOP_PER_MEGAPIXEL = 15.0  # the same, for augmentation and the loss
_PROBE_HEAD_SHARE = 0.005  # of the arithmetic of a model whose whole trunk is always frozen
_SMALL_GFLOP_PER_IMAGE = 2.0
_THREAD_POWER = 0.8  # two threads train about 1.7 times as fast as one
_STARTUP_SECONDS = 0.3
_LONG_ENOUGH_SECONDS = 20.0
_BFLOAT16_CORE_RATE, _FLOAT32_CORE_RATE, _GPU_RATE = 250.0, 45.0, 50_000.0  # GFLOP/s, sustained
_APPLE_RATE = 3_000.0
_APPLE_CHIP = (platform.system(), platform.machine()) == ("Darwin", "arm64")


class Estimator:
    def __init__(self, store: Store, device: str) -> None:
        self._store = store
        self.card = _smallest_card(device)
        """The GPU that jobs must fit, if the driver shows one that torch can use."""
        self._on_apple = device.startswith("mps") or (device == "auto" and _APPLE_CHIP)
        self.on_gpu = bool(self.card) or self._on_apple or device.startswith("cuda")
        self._megapixels: dict[str, list[float]] = {}
        self._timed = [record for record in store.records() if self._is_like_this_machine(record)]

    @property
    def calibrated(self) -> bool:
        """Whether the store holds long jobs from this kind of device. If not, its speed is assumed."""
        return bool(self._timed)

    def seconds(self, job: Job) -> float:
        if job.data is None or job.kind == "speed":
            return _STARTUP_SECONDS
        return _STARTUP_SECONDS + _gflop(job, statistics.mean(self._images(job))) / self._rate(job)

    def is_small(self, job: Job) -> bool:
        """Whether its network does so little with an image that more threads would mostly wait."""
        return job.data is None or _image_gflop(job, max(self._images(job))) < _SMALL_GFLOP_PER_IMAGE

    def cache_bytes(self, job: Job) -> int | None:
        """What a features job will write, by the figures in the model's definition."""
        if job.kind != "features" or job.data is None or job.model.features is None:
            return None
        model, sizes = job.model, job.model.features.values_per_pixel
        names = (
            str(model.parameters.get("trunk")).partition(".")[0],
            f"frozen-{number(model, 'frozen_stages')}",
        )
        values = next(
            (sizes[name] for name in (*names, "default") if name in sizes), _ASSUMED_VALUES_PER_PIXEL
        )
        seen = math.prod(job.view.resize) / 1e6 if job.view.resize else statistics.mean(self._images(job))
        return round(job.data.images * input_megapixels(model, seen) * 1e6 * values * VALUE_BYTES)

    def gpu_need(self, job: Job) -> Need | None:
        """With no card to ask, as on a cluster's login node, `auto` is taken for mixed precision."""
        automatic = mixed_precision(self.card.capability) if self.card else "bfloat16"
        precision = job.precision if job.precision != "auto" else "float32" if self._on_apple else automatic
        return gpu_need(job, max(self._images(job)), precision) if job.data else None

    def _images(self, job: Job) -> list[float]:
        assert job.data is not None
        if job.data.fingerprint not in self._megapixels:
            self._megapixels[job.data.fingerprint] = image_megapixels(job.data.open(self._store))
        return self._megapixels[job.data.fingerprint]

    def _is_like_this_machine(self, record: JobRecord) -> bool:
        return bool(record.gflop_per_second) and record.device.endswith("threads") != self.on_gpu

    def _rate(self, job: Job) -> float:
        timed = [record for record in self._timed if record.kind == job.kind] or self._timed
        if timed:
            return statistics.median(map(self._rate_here, timed))
        if self.on_gpu:
            return _APPLE_RATE if self._on_apple else _GPU_RATE
        cpuinfo = Path("/proc/cpuinfo")
        bfloat16 = (
            job.precision not in ("float32", "int8")
            and cpuinfo.exists()
            and "avx512_bf16" in cpuinfo.read_text()
        )
        return _threads() ** _THREAD_POWER * (_BFLOAT16_CORE_RATE if bfloat16 else _FLOAT32_CORE_RATE)

    def _rate_here(self, record: JobRecord) -> float:
        """A job may have shared the cores with another, as under `--device cpu,cpu`."""
        rate = record.gflop_per_second or 0.0
        return rate if self.on_gpu else rate * (_threads() / int(record.device.split()[-2])) ** _THREAD_POWER


def _threads() -> int:
    """The number of threads that torch will choose, found without importing it."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), worker_count()) if asked.isdecimal() and int(asked) else worker_count()


def _smallest_card(device: str) -> Card | None:
    names = {"cuda:0" if name.strip() == "cuda" else name.strip() for name in device.split(",")}
    if names == {"cpu"} or driver_fault():
        return None
    chosen = [card for card in cards() if names & {"auto", f"cuda:{card.index}"}]
    try:
        return min(chosen, key=lambda card: card.memory_bytes, default=None)
    except AttributeError:  # A stand-in for the driver need not have each of its functions.
        return None


def learned_rate(job: Job, megapixels: Sequence[float], seconds: float) -> float | None:
    """The speed that a finished job shows, unless start-up or a guessed cost could explain it."""
    if (
        job.kind == "speed"
        or seconds < _LONG_ENOUGH_SECONDS
        or not megapixels
        or job.model.gflop_per_megapixel is None
    ):
        return None
    return _gflop(job, statistics.mean(megapixels)) / seconds


def _gflop(job: Job, megapixels: float) -> float:
    assert job.data is not None
    recipe, options, images = job.recipe, job.options, job.data.images
    if job.kind != "train":
        views = sum(scale**2 for scale in options.test_scales) * (1 + options.test_flip)
        size = options.warp or job.view.resize
        seen = math.prod(size) / 1e6 if size else megapixels
        reads_boxes = "proposals" in job.upstream and not job.model.parts
        each = _OVERHEAD_GFLOP_PER_IMAGE if reads_boxes else _image_gflop(job, seen)
        return min(images, options.max_images or images) * views * each
    if recipe is None:
        return 0.0
    frozen = min(1, _FROZEN_STAGE_SHARE * number(job.model, "frozen_stages"))
    network = (
        (_PASSES_PER_STEP * (1 - frozen) + frozen) * _cost(job.model) * number(job.model, "zoom", 1) ** 2
    )
    sample = (network + _LABEL_GFLOP_PER_MEGAPIXEL) * mean_sample_megapixels(recipe, megapixels)
    seen = math.prod(recipe.resize) / 1e6 if recipe.resize else megapixels
    if recipe.cache_features:
        sample = _PASSES_PER_STEP * (_image_gflop(job, seen) - _OVERHEAD_GFLOP_PER_IMAGE)
    steps = recipe.total_steps(images)
    validated = min(steps, recipe.validations) * recipe.held_out(images)
    return steps * recipe.batch_size * (sample + _OVERHEAD_GFLOP_PER_IMAGE) + validated * _image_gflop(
        job, seen
    )


def _image_gflop(job: Job, megapixels: float) -> float:
    """One forward pass of what the job runs: the frozen layers, the layers after them, or all."""
    network = _prediction(job.model, megapixels) - _OVERHEAD_GFLOP_PER_IMAGE
    frozen = _FROZEN_STAGE_SHARE * number(job.model, "frozen_stages") or 1 - _PROBE_HEAD_SHARE
    share = frozen if job.kind == "features" else 1 - frozen if "features" in job.upstream else 1
    return share * network + _OVERHEAD_GFLOP_PER_IMAGE


def _cost(model: ModelSpec) -> float:
    """GFLOP for a megapixel of the network's own input."""
    return model.gflop_per_megapixel or sum(map(_cost, model.parts.values())) or _ASSUMED_GFLOP_PER_MEGAPIXEL


def _prediction(model: ModelSpec, megapixels: float) -> float:
    """GFLOP for one image."""
    if "segmenter" in model.parts:
        return (1 + number(model, "top")) * _prediction(model.parts["segmenter"], megapixels)
    return _cost(model) * input_megapixels(model, megapixels) + _OVERHEAD_GFLOP_PER_IMAGE
