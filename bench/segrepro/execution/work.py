"""What each kind of job does. Only this part of the execution touches a model."""

import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from segrepro.adapters.support.build import build
from segrepro.adapters.support.weights import (
    images_trained_on,
    load_weights,
    read_tensors,
    save_weights,
    weights_digest,
)
from segrepro.catalog.advice import SMALLER_MODEL
from segrepro.catalog.hooks import hook_identity
from segrepro.catalog.identity import paths_of
from segrepro.catalog.papers import Timing
from segrepro.errors import InputError, SegreproError
from segrepro.evaluation.evaluator import evaluate_shard
from segrepro.evaluation.leakage import refuse_training_images
from segrepro.evaluation.proposals import evaluate_proposals, propose_split
from segrepro.evaluation.shards import merge
from segrepro.evaluation.stored_masks import evaluate_stored_masks, is_stored_masks
from segrepro.execution.logs import note
from segrepro.files import digest, replacing, write_text
from segrepro.hardware import Hardware
from segrepro.networks.pretrained import Uninitialised
from segrepro.out_of_memory import advising
from segrepro.planning.jobs import Job
from segrepro.planning.pixels import image_megapixels
from segrepro.profiling.size import size_without_weights
from segrepro.progress import say
from segrepro.protocols import Proposer, Segmenter
from segrepro.readers.dataset import Split
from segrepro.scoring.protocol import sampled
from segrepro.store.features import FeatureCache
from segrepro.store.results import JobKind, Point
from segrepro.store.store import CHECKPOINT, PROPOSALS, TRAINED_HERE, WEIGHTS, Store
from segrepro.training.distributed import Ranks
from segrepro.training.features import cache_features, cache_mismatch
from segrepro.training.loop import train
from segrepro.training.trainer import check_trainable


@dataclass
class Work:
    """One job in progress. Each method leaves its files in the job's folder and returns its `result`."""

    job: Job
    store: Store
    hardware: Hardware
    workers: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    """Of several, only the first writes, and only its result counts."""
    model: Any = None
    """Only while the job runs."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the model chose for itself, for the job's record."""
    megapixels: list[float] = field(default_factory=list)
    """Of a few of its images. Taken before the work, so that no finished job can fail on its files."""

    @property
    def divisible(self) -> bool:
        """Whether several ranks can share the job."""
        return self.job.recipe is not None or self.job.kind == "evaluate"

    def run(self) -> dict[str, Any]:
        kinds: dict[JobKind, Callable[[], dict[str, Any]]] = {
            "features": self._cache_features,
            "train": self._train,
            "propose": self._propose,
            "evaluate": self._evaluate,
            "size": self._size,
            "speed": self._speed,
        }
        with advising(self.hardware, "this job", SMALLER_MODEL), self.hardware.occupied():
            try:
                return kinds[self.job.kind]()
            finally:
                self.settings, self.model = getattr(self.model, "settings", {}), None

    @property
    def _folder(self) -> Path:
        return self.store.folder(self.job.key)

    def _cache_features(self) -> dict[str, Any]:
        job = self.job
        torch.manual_seed(job.seed)
        self.model = build(job.model, job.classes, pretrained=True)
        cache = cache_features(self.model, self._split(), job.view, self.hardware, self._folder)
        size = {"images": len(cache), "size_bytes": cache.offsets[-1]}
        return size | {"seconds": cache.seconds, "cpu_seconds": cache.cpu_seconds}

    def _features(self, split: Split) -> list[FeatureCache]:
        """The caches that the job reads: none, the plain view's, or that and the flipped view's."""
        keys = [
            self.job.upstream[role] for role in ("features", "flipped_features") if role in self.job.upstream
        ]
        caches = [FeatureCache(self.store.folder(key)) for key in keys]
        for cache, flip in zip(caches, (False, True), strict=False):
            view = self.job.view.model_copy(update={"flip": flip})
            if mismatch := cache_mismatch(self.model, split, view, self.hardware, cache):
                if self.job.kind == "train":
                    raise SegreproError(
                        f"{mismatch}. Delete the cached features with `segrepro runs clean --yes`, "
                        "and run the command again."
                    )
                say(f"{mismatch}, so the whole network runs instead.")
                return []
        return caches

    def _train(self) -> dict[str, Any]:
        job, split = self.job, self._split()
        torch.manual_seed(job.seed)
        self.model = build(job.model, job.classes, pretrained=True)
        for role, key in job.upstream.items():
            if role.startswith("parts."):
                load_weights(getattr(self.model, role.removeprefix("parts.")), self._weights(key))
        if "start_from" in job.upstream:
            _start_from(self.model, self._weights(job.upstream["start_from"]))
        result = {}
        if job.recipe:
            check_trainable(self.model, job.model.name)
            if hook_identity(job.recipe).get("hooks") != job.identity.get("hooks"):
                raise InputError("The code of a hook changed after planning. Run the command again.")
            training = train(
                self.model,
                split,
                job.recipe,
                self.hardware,
                seed=job.seed,
                cache=self.store.cache("decoded"),
                checkpoint=self._folder / CHECKPOINT,
                proposals=self._proposals(),
                features=self._features(split),
                workers=self.workers,
                on_point=self._report,
                ranks=self.ranks,
            )
            result = training.model_dump(mode="json")
        if self.ranks.leads:
            seen = set() if split.generated or not job.recipe else set(split.image_digests)
            if "start_from" in job.upstream:
                seen |= images_trained_on(self._weights(job.upstream["start_from"]))
            colours = split.dataset.colours.tolist() if split.dataset.reader.colours else ()
            save_weights(self.model, self._folder / WEIGHTS, job.model, split.dataset.classes, seen, colours)
            paths = {
                label: os.path.relpath(path, self.store.root) for label, path in paths_of(job.model).items()
            }
            write_text(self._folder / TRAINED_HERE, json.dumps(paths))
        return result

    def _report(self, point: Point) -> None:
        """Every point is logged, and those of a long training are shown too."""
        score = "" if point.score is None else f", held-out score {point.score:.2f}"
        named = ", ".join(f"{name} {loss:.4f}" for name, loss in point.losses.items())
        loss = f"{point.loss:.4f}" + (f" ({named})" if named else "")
        line = f"step {point.step}: {point.train_seconds:.0f} s, loss {loss}{score}"
        if point.train_seconds >= 20:
            say(f"  {line}")
        elif self.ranks.leads:
            note(self._folder, line)

    def _propose(self) -> dict[str, Any]:
        model, split = self._trained(), sampled(self._split(), self.job.options)
        boxes = propose_split(model, split, self.hardware, *self._features(split))
        with replacing(self._folder / PROPOSALS) as draft, draft.open("wb") as file:
            np.savez(file, boxes=np.concatenate(boxes), counts=[len(each) for each in boxes])
        return {"images": len(boxes)}

    def _evaluate(self) -> dict[str, Any]:
        job, split, model, proposals = self.job, self._split(), self._trained(), self._proposals()
        refuse_training_images(model, split)
        if isinstance(model, Proposer) and not isinstance(model, Segmenter):
            if not self.ranks.leads:
                return {}
            split = sampled(split, job.options)
            proposals = proposals or propose_split(model, split, self.hardware, *self._features(split))
            evaluation = evaluate_proposals(proposals, split, job.options, folder=self._folder)
        elif is_stored_masks(model):
            if not self.ranks.leads:
                return {}
            evaluation = evaluate_stored_masks(model, split, job.options, job.scorers)
        else:
            shard = evaluate_shard(
                model,
                split,
                job.options,
                self.hardware,
                scorers=job.scorers,
                proposals=proposals,
                features=next(iter(self._features(split)), None),
                shard=self.ranks.shard,
            )
            shards = self.ranks.gather(shard)
            if not self.ranks.leads:
                return {}
            evaluation = merge(shards)
        evaluation.save(self._folder)
        return {"images": len(evaluation.ids), "weights": self._weights_digest()}

    def _weights_digest(self) -> str:
        """A digest of the evaluated tensors, since one key trains to other weights on another machine.

        The prefix keeps a spreadsheet from reading it as a number.
        """
        key = self.job.upstream.get("weights")
        path = self._weights(key) if key else self.job.model.weights
        return "w-" + (weights_digest(path) if path else digest(self.job.identity["model"]))

    def _size(self) -> dict[str, Any]:
        size = size_without_weights(self.job.model, self.job.classes)
        if size is None:
            raise InputError(f'Model "{self.job.model.name}" runs outside torch, so it has no size to count.')
        return size.model_dump()

    def _speed(self) -> dict[str, Any]:
        from segrepro.profiling.table_speed import forward_speed

        assert self.job.data is not None
        timing, dataset = Timing(**self.job.identity["timing"]), self.job.data.source.open(self.store)
        return forward_speed(
            self._trained(), self.job.model.name, dataset, self._split(), timing, self.hardware
        )

    def _split(self) -> Split:
        assert self.job.data is not None
        split = self.job.data.open(self.store)
        if self.job.model.gflop_per_megapixel and not self.megapixels:
            self.megapixels = image_megapixels(split)
        return split

    def _trained(self) -> Any:
        key = self.job.upstream.get("weights")
        # On cached features, drawing a large trunk's random weights would be much of the job.
        with Uninitialised() if key and "features" in self.job.upstream else nullcontext():
            self.model = build(self.job.model, self.job.classes, pretrained=key is None)
        if key:
            load_weights(self.model, self._weights(key))
        return self.hardware.place(self.model)

    def _weights(self, key: str) -> Path:
        return self.store.folder(key) / WEIGHTS

    def _proposals(self) -> list[np.ndarray] | None:
        if "proposals" not in self.job.upstream:
            return None
        with np.load(self.store.folder(self.job.upstream["proposals"]) / PROPOSALS) as stored:
            return np.split(stored["boxes"], np.cumsum(stored["counts"])[:-1])


def _start_from(model: nn.Module, weights: Path) -> None:
    """Take every tensor that the earlier stage has under the same name and shape."""
    own = model.state_dict()
    shared = {
        name: t for name, t in read_tensors(weights).items() if name in own and own[name].shape == t.shape
    }
    if not shared.keys() & dict(model.named_parameters()).keys():
        raise InputError(f"start_from: {weights} shares no weights with this model. Name a run of its kind.")
    model.load_state_dict(shared, strict=False)
