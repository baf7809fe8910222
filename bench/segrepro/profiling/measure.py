"""Profiles one model: a row for each combination of conditions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor, nn

from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, MissingDataError, first_line
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.out_of_memory import is_out_of_memory
from segrepro.outputs import Outputs
from segrepro.profiling import memory, pictures
from segrepro.profiling.conditions import DEFAULT_CLASSES, Case, Conditions
from segrepro.profiling.flops import count_flops
from segrepro.profiling.peak import matmul_peak
from segrepro.profiling.rows import FLOPS_UNIT, Row
from segrepro.profiling.size import MIB, size_of
from segrepro.profiling.timing import (
    Iteration,
    Timing,
    quickest_attempt,
    reference_workload,
    run,
    sample,
    stopwatch_for,
    time_once,
)
from segrepro.profiling.workloads import DATA, Workloads, compiled, has_stages
from segrepro.progress import STDERR, silenced
from segrepro.protocols import Modality, Proposer, Segmenter, Trainable, channels_of
from segrepro.readers.dataset import Dataset, Split
from segrepro.scoring.protocol import evenly_spaced

_DATASET_IMAGES = 64
_GIGA = 1e9
_SIGNS_OF_TOO_FEW_IMAGES = ("more than 1 value per channel", "one image at a time")


@dataclass(frozen=True)
class Subject:
    """An adapter, and what the harness must know to feed it."""

    model: Any
    name: str
    classes: int = DEFAULT_CLASSES
    modality: Modality = "rgb"
    recipe: Recipe | None = None
    """Without one, training is not timed."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Further fields for each of its rows."""


def profile_model(
    subject: Subject,
    conditions: Conditions,
    dataset: Dataset | None = None,
    measurement: "Callable[..., Measurement] | None" = None,
) -> list[Row]:
    """A row that runs out of memory or fails says so, and keeps what was measured before that.

    The model is moved to the device. Its weights, and torch's random state, end as they began.
    """
    model, chosen = subject.model, Hardware.choose(conditions.device)
    if not isinstance(model, Segmenter | Proposer):
        raise InputError(f"{subject.name} has no predict() or propose(), so there is nothing to time.")
    own = _own_files(dataset, subject.modality) if dataset else None
    pixel_range = getattr(model, "pixel_range", None)
    if own:
        own = own.within(pixel_range)
    elif channels_of("rgb", pixel_range) != 3:
        raise InputError(f"{subject.name} takes images that are not RGB. Give some with --dataset.")
    size = size_of(model)
    facts = {"model": subject.name, "classes": subject.classes, **subject.facts, **dict(size or ())}
    devices = [chosen.device] if chosen.device.type == "cuda" else []
    with TemporaryDirectory(prefix="segrepro-") as scratch, torch.random.fork_rng(devices):

        @cache
        def split_at(size: tuple[int, int]) -> Split:
            folder = Path(mkdtemp(dir=scratch))
            return own or pictures.generated_split(folder, size, subject.classes, subject.modality)

        rows = []
        for case in conditions.cases(chosen.precision):
            row = (measurement or Measurement)(subject, conditions, case, Path(scratch))
            row.take(split_at)
            rows.append(Row(**facts, **row.fields(), data=_described(own)))
        return rows


def _own_files(dataset: Dataset, modality: Modality) -> Split | None:
    """The dataset's images to time on, or None if the model needs depth that they lack."""
    try:
        split = dataset.split(dataset.report_split, modality)
    except MissingDataError:
        dataset.split(dataset.report_split)
        return None
    return split.take(evenly_spaced(len(split), _DATASET_IMAGES))


def _described(split: Split | None) -> str:
    if split is None:
        return pictures.DESCRIPTION
    source = "generated in memory, with no files to decode" if split.generated else "from files"
    return f"{len(split)} images of {split.dataset.name}/{split.name}, {source}"


class Measurement:
    """One row, filled in measure by measure."""

    def __init__(self, subject: Subject, conditions: Conditions, case: Case, scratch: Path) -> None:
        self._subject, self._conditions, self._case, self._scratch = subject, conditions, case, scratch
        self._model = subject.model
        self._hardware = Hardware.choose(conditions.device, case.precision)
        if case.mode == "stock":
            self._hardware = replace(self._hardware, fast_path=False)
        self._watch = stopwatch_for(self._hardware.device)
        self._size = "{}x{}".format(*case.size)
        self._found: dict[str, Any] = {}
        self._timings: dict[str, Timing] = {}
        self._notes: list[str] = []
        self._settings: dict[str, Any] = {
            "seconds": conditions.seconds,
            "attempts": {},
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "flops": FLOPS_UNIT,
            "model": dict(getattr(self._model, "settings", {})),
        }
        if self._hardware.device.type == "cuda":
            self._settings["cudnn_benchmark"] = torch.backends.cudnn.benchmark

    def take(self, split_at: Callable[[tuple[int, int]], Split]) -> None:
        case, measures = self._case, self._conditions.measure
        if self._hardware.is_broken:
            self._found["status"] = "failed: an earlier row's CUDA error has broken the GPU for this process"
            self._notes.append("Profile it without that row.")
            return
        with self._hardware.occupied(), self._guarded("The forward pass"), ExitStack() as modes:
            work = Workloads(
                self._model,
                self._subject.classes,
                split_at(case.size),
                case.batch_size,
                case.size,
                self._hardware,
            )
            self._forward(work, modes)
            if "file_to_mask" in measures:
                with self._guarded("File to mask"):
                    self._file_to_mask(work)
            if "train" in measures:
                with self._guarded("Training"):
                    self._train(work)
        if not self._hardware.is_gpu:
            self._hardware.release_memory()

    def fields(self) -> dict[str, Any]:
        samples, case = {}, self._case
        for name, timing in self._timings.items():
            samples[name] = timing.kept(timing.seconds)
            if len(timing.stages) > 1:
                samples |= {f"{name}/{stage}": timing.kept(each) for stage, each in timing.stages.items()}
        references = {name: timing.reference for name, timing in self._timings.items()}
        every_reference = [seconds for each in references.values() for seconds in each]
        return self._found | {
            "batch_size": case.batch_size,
            "size": self._size,
            "precision": case.precision,
            "mode": case.mode,
            "device": self._hardware.name,
            "notes": self._notes,
            "settings": self._settings,
            "samples": _to_the_nanosecond(samples),
            "mean_seconds": {name: fmean(each.seconds) for name, each in self._timings.items()},
            "rounds": _to_the_nanosecond({name: each.rounds for name, each in self._timings.items()}),
            "reference": _to_the_nanosecond(references),
            "reference_ms": 1000 * median(every_reference) if every_reference else None,
        }

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            with memory.within_available_memory(self._hardware.device):
                yield
        except Exception as error:
            if is_out_of_memory(error):
                status, note = f"out of memory at batch {self._case.batch_size}", "ran out of memory"
            else:
                status, note = f"failed: {type(error).__name__}: {first_line(error)}", "failed"
            self._found.setdefault("status", status)
            self._notes.append(f"{what} {note}.")

    def _forward(self, work: Workloads, modes: ExitStack) -> None:
        found, is_torch = self._found, isinstance(self._model, nn.Module)
        if self._case.mode == "compiled" and not is_torch:
            raise InputError("only a torch model can be compiled")
        forward = work.forward()
        with evaluating(self._model, self._hardware):
            with torch.inference_mode(False):
                flops = count_flops(lambda: run(forward))
            if self._case.mode == "compiled":
                modes.enter_context(compiled(self._model))
            timing = self._timed("forward", forward, _weights(self._model), cold=is_torch)
        latency = median(timing.seconds)
        found["latency_ms"] = 1000 * latency
        found["latency_p95_ms"] = 1000 * float(np.percentile(timing.seconds, 95))
        if has_stages(self._model):
            found["stage_ms"] = {stage: 1000 * median(seconds) for stage, seconds in timing.stages.items()}
        if not is_torch:
            del found["forward_peak_mib"]
            self._notes.append("It runs outside torch, at its own precision, so only its time is known.")
            return
        fast = self._hardware.fast_path and not self._hardware.is_gpu and self._case.mode == "eager"
        found["path"] = "fast" if fast else "stock"
        peak = matmul_peak(self._hardware)
        found["gflops"] = flops.total / self._case.batch_size / _GIGA
        found["uncounted"] = flops.uncounted
        found["matmul_peak_gflops"] = peak / _GIGA
        found["matmul_peak_share"] = flops.total / latency / peak

    def _file_to_mask(self, work: Workloads) -> None:
        if not isinstance(self._model, Segmenter):
            self._notes.append("It proposes boxes and makes no mask.")
            return
        # Beside a warm forward pass of several budgets, what is still cold is too little to see.
        is_slow = self._found["latency_ms"] / 1000 > 4 * self._conditions.seconds
        with evaluating(self._model, self._hardware), work.file_to_mask() as iteration:
            if not is_slow:
                run(iteration)
            timing = self._sample("file_to_mask", iteration, self._conditions.seconds if is_slow else 0.0)
        self._found["file_to_mask_data_wait_share"] = timing.share(DATA)

    def _train(self, work: Workloads) -> None:
        recipe = self._subject.recipe
        if recipe is None or not (isinstance(self._model, nn.Module) and isinstance(self._model, Trainable)):
            self._notes.append("It has no training step of its own.")
        elif not any(parameter.requires_grad for parameter in self._model.parameters()):
            self._notes.append("It has no parameter to train.")
        elif not work.split.labelled:
            self._notes.append("Training is not timed, because the images have no labels.")
        else:
            self._settings["recipe"] = work.recipe_as_timed(recipe).model_dump(mode="json")
            self._settings["workers"] = self._conditions.workers
            try:
                with work.training(recipe, self._scratch, self._conditions.workers) as (iteration, trainer):
                    timing = self._timed("train", iteration, lambda: trainer.state().values(), cold=True)
            except ValueError as refusal:
                if not any(sign in str(refusal) for sign in _SIGNS_OF_TOO_FEW_IMAGES):
                    raise
                self._notes.append(
                    "Its batch normalisation cannot train on so few images: raise the batch size."
                )
            else:
                self._found["train_data_wait_share"] = timing.share(DATA)

    def _timed(self, name: str, iteration: Iteration, held: Callable[[], Any], cold: bool) -> Timing:
        """The first call compiles and allocates for good, the second shows the peak, the rest are timed."""
        first = time_once(lambda: run(iteration), self._watch) if cold else None
        started = self._watch.now()
        added = memory.peak_bytes_added(lambda: run(iteration), self._hardware.device)
        self._found[f"{name}_peak_mib"] = (memory.bytes_held(held()) + added) / MIB
        timing = self._sample(name, iteration, self._watch.now() - started)
        if first is not None and self._case.mode == "compiled":
            self._found[f"{name}_compile_seconds"] = max(0.0, first - median(timing.seconds))
        return timing

    def _sample(self, name: str, iteration: Iteration, warm_seconds: float) -> Timing:
        attempt = partial(
            sample,
            iteration,
            self._conditions.seconds,
            self._watch,
            reference_workload(self._hardware.device),
            warm_seconds=warm_seconds,
            overlap=name != "forward",
        )
        timing, attempts = quickest_attempt(attempt, self._conditions.patience, self._watch)
        self._timings[name], self._settings["attempts"][name] = timing, attempts
        if attempts > 1:
            self._notes.append(f"Its {name} timing is the quickest of {attempts} attempts.")
        images = self._case.batch_size * len(timing.seconds)
        self._found[f"{name}_images_per_second"] = images / sum(timing.seconds)
        if self._conditions.trace:
            self._trace(self._conditions.trace, name, iteration)
        return timing

    def _trace(self, folder: Path, name: str, iteration: Iteration) -> None:
        """Trace one further iteration, apart from the timed ones, since tracing slows it."""
        case = self._case
        parts = self._subject.name, f"b{case.batch_size}", self._size, case.precision, case.mode, name
        with silenced(STDERR):
            with torch.profiler.profile(record_shapes=True) as profiler:
                time_once(lambda: run(iteration), self._watch)
            with (outputs := Outputs(folder)).replacing(f"{quote('-'.join(parts), safe='@+')}.json") as draft:
                profiler.export_chrome_trace(str(draft))
        outputs.close()


def _weights(model: Any) -> Callable[[], list[Tensor]]:
    return lambda: [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []


def _to_the_nanosecond(series: dict[str, list[float]]) -> dict[str, list[float]]:
    return {name: [round(each, 9) for each in seconds] for name, seconds in series.items()}
