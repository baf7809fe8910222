"""Finds bad definitions, weights and files before any training starts."""

import shutil
from collections.abc import Callable, Iterable
from typing import Any

import torch

from segrepro.adapters import live
from segrepro.adapters.support.build import build
from segrepro.errors import InputError
from segrepro.execution.backends.slurm import check_slurm
from segrepro.execution.devices import listed_devices
from segrepro.execution.resources import Resources
from segrepro.files import write_text
from segrepro.formatting import in_units
from segrepro.hardware import Hardware
from segrepro.planning.jobs import Job
from segrepro.progress import track
from segrepro.readers.dataset import Split
from segrepro.readers.io.prefetch import in_threads
from segrepro.store.features import FeatureCache
from segrepro.store.store import Store
from segrepro.training.batches import augmentation
from segrepro.training.decoded import Decoded
from segrepro.training.distributed import check_batch
from segrepro.training.features import cache_bytes
from segrepro.training.loop import needs_objects, sampling_recipe
from segrepro.training.losses import Losses
from segrepro.training.trainer import check_trainable


def preflight(jobs: Iterable[Job], store: Store, resources: Resources) -> None:
    """Raise InputError for the first fault. A plan that trains nothing finds its own soon enough."""
    _check_resources(store, resources)
    pending = [job for job in jobs if job.data]
    if resources.slurm and any(map(holds_objects, pending)):
        raise InputError(
            "Slurm's jobs cannot reach a Python object of this process. Put the network and the hooks in "
            'a file, and name each as "module:name".'
        )
    for job in pending:
        if job.recipe and resources.ranks:
            check_batch(job.recipe, resources.ranks.world, job.label)
    built = _latest_model()
    _check_disk([job for job in pending if job.kind == "features"], store, built)
    if not any(job.recipe for job in pending):
        return
    checked = set()
    for job in pending:
        assert job.data is not None
        needs = job.recipe and (job.recipe.regions, job.recipe.aux_weight > 0, job.recipe.hooks)
        what = (job.kind, job.model.model_dump_json(), job.data.fingerprint, needs)
        if what in checked:
            continue
        checked.add(what)
        if "weights" not in job.upstream and job.kind != "features":
            model = built(job)
            if job.recipe:
                check_trainable(model, job.model.name)
                Losses(model, job.recipe)  # Building these two imports the recipe's hooks.
                augmentation(job.recipe, job.classes)
                split = job.data.open(store)
                if not split.labelled:
                    raise InputError(f"{split.dataset.name}/{split.name} has no masks to train on.")
                decoded = Decoded(split, store.cache("decoded"), objects=needs_objects(model, job.recipe))
                sampling_recipe(model, job.recipe, decoded)
        marker = store.cache("readable") / job.data.fingerprint
        if job.kind == "evaluate" and not marker.exists():
            _read_all(job.data.open(store))
            write_text(marker, "")


def holds_objects(job: Job) -> bool:
    """Whether it names a network or a hook that only this process has."""
    names = [
        job.model.adapter,
        job.model.parameters.get("factory"),
        *(job.recipe.hooks if job.recipe else ()),
    ]
    return any(str(name).startswith(f"{live.__name__}:") for name in names)


def _latest_model() -> Callable[[Job], Any]:
    """Builds each job's model, and keeps the latest, which the next job often shares."""
    kept: dict[tuple[str, int], Any] = {}

    def built(job: Job) -> Any:
        if (key := (job.model.model_dump_json(), job.classes)) not in kept:
            kept.clear()
            torch.manual_seed(job.seed)  # as the job will, whose own build is then quicker
            try:
                kept[key] = build(job.model, job.classes, pretrained=True)
            except InputError as error:
                raise InputError(f"{job.label}, with the model {job.model.name}.toml: {error}") from error
        return kept[key]

    return built


def _check_disk(caching: list[Job], store: Store, built: Callable[[Job], Any]) -> None:
    needed = 0
    for job in caching:
        assert job.data is not None
        whole = cache_bytes(built(job), job.data.open(store), job.view, Hardware.choose("cpu", "float32"))
        needed += whole - FeatureCache(store.folder(job.key)).offsets[-1]
    if caching and needed > (free := shutil.disk_usage(store.root).free):
        raise InputError(
            f"Caching the features needs {in_units(needed)} more in {store.root}, which has "
            f"{in_units(free)} free. Free some with `segrepro runs clean`, choose another --store or a "
            "smaller input size, or train with --set cache_features=false."
        )


def _check_resources(store: Store, resources: Resources) -> None:
    if not resources.slurm:
        listed_devices(resources.device)
    elif resources.device in ("auto", "cpu", "cuda"):
        check_slurm(store, resources.slurm)
    else:
        raise InputError(f"--device {resources.device}: Slurm chooses each job's GPU. Use auto, cuda or cpu.")


def _read_all(split: Split) -> None:
    def read(index: int) -> None:
        split.image(index)
        if split.labelled:
            split.labels(index)  # the split refuses a mask of another size than its image

    samples = in_threads(read, range(len(split)))
    for _ in track(samples, f"Checking {split.dataset.name}/{split.name}", len(split)):
        pass
