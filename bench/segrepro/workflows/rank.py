"""`rank`: train a probe on each of several backbones, and list them by mIU, size and speed."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from os import fspath
from typing import TYPE_CHECKING, Any

from segrepro.catalog.settings import EVALUATION, PRECISION
from segrepro.errors import InputError
from segrepro.formatting import percent, significant, span
from segrepro.networks.pretrained import check_timm_name, weights_file
from segrepro.table import Table
from segrepro.workflows.evaluate import evaluate
from segrepro.workflows.profile import profile_rows
from segrepro.workflows.request import Location, Request
from segrepro.workflows.train import train

if TYPE_CHECKING:
    from pandas import DataFrame

USUAL_TRUNKS = ("resnet50.tv_in1k", "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m")


@dataclass(frozen=True)
class Backbone:
    trunk: str
    run: str
    miou: float
    low: float
    high: float
    """The ends of the mIU's 95% interval."""
    size_mib: float | None
    gflops: float | None
    latency_ms: float | None


@dataclass(frozen=True)
class Ranking:
    backbones: tuple[Backbone, ...]
    """Highest mIU first."""
    conditions: str

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def to_frame(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(self.backbones)

    def __str__(self) -> str:
        header = "Backbone", "Run", "mIU", "95% interval", "Size (MiB)", "GFLOPs", "Latency (ms)"
        rows = [
            [each.trunk, each.run, percent(each.miou), span(each.low, each.high)]
            + [significant(cost) for cost in (each.size_mib, each.gflops, each.latency_ms)]
            for each in self.backbones
        ]
        return f"{Table(header, rows, labels=2).text()}\n\n{self.conditions}"


def rank(
    dataset: Location,
    trunks: str | Iterable[str] = USUAL_TRUNKS,
    *,
    model: Location = "probe",
    seeds: int = 1,
    **options: Any,
) -> Ranking:
    """Train, score and time `model` on each trunk: a timm name, or `NAME=FILE` for weights on disk.

    `options` are those of `train` and `evaluate`. Each run stays in the store, as MODEL-DATASET-TRUNK.
    """
    request = Request.parse(**options).on(dataset)
    chosen = _checked_trunks([trunks] if isinstance(trunks, str) else list(trunks) or USUAL_TRUNKS)
    settings = request.settings.as_dict()
    if any(key.rpartition(".")[2] in ("trunk", "trunk_path") for key in settings):
        raise InputError("List the trunks as arguments, each as NAME or NAME=FILE, and not with --set.")
    shared = {key: value for key, value in options.items() if key not in (*settings, "settings")}
    at_training = request.settings.without(EVALUATION).as_dict()
    at_testing = request.settings.only(EVALUATION | PRECISION).as_dict()
    prefix = f"{request.catalog.model(fspath(model)).name}-{request.dataset(dataset).name}"
    request.settings.evaluation_options()  # a bad one is refused before the training, and not after it
    results = {}
    for trunk, path in chosen.items():
        own = at_training | {"trunk": trunk, "trunk_path": path}
        run = train(model, dataset, name=f"{prefix}-{trunk}", seeds=seeds, settings=own, **shared)
        results[trunk] = run, evaluate(run, dataset, settings=at_testing, **shared)

    # Timed last and together, on images of the dataset's own size.
    device, precision = request.resources.device.partition(",")[0], request.settings.run_options().precision
    files = request.planner.dataset(request.dataset(dataset))
    size = files.split(files.report_split).stored_image(0).shape[:2]
    runs = [run for run, _ in results.values()]
    timed = profile_rows(
        runs, store=request.store.root, size=[size], measure=(), device=device, precision=precision
    )
    backbones = [
        Backbone(
            trunk, run.name, scores.miou, *scores.intervals["miou"], row.size_mib, row.gflops, row.latency_ms
        )
        for (trunk, (run, scores)), row in zip(results.items(), timed, strict=True)
    ]
    protocol = next(scores.protocol for _, scores in results.values())
    conditions = (
        f"Scored on {protocol}. The best of several scores on one split is a little optimistic.\n"
        f"Timed on one {size[1]}×{size[0]} image in {timed[0].precision}, on {timed[0].device}."
    )
    return Ranking(tuple(sorted(backbones, key=lambda each: -each.miou)), conditions)


def _checked_trunks(trunks: Iterable[str]) -> dict[str, str]:
    """Each one's weights file, if it was given. Every download happens here, before any training."""
    chosen: dict[str, str] = {}
    for name, _, path in (trunk.partition("=") for trunk in trunks):
        if chosen.setdefault(name, path) != path:
            raise InputError(f'"{name}" is listed with two weights files. Rank them one at a time.')
        if not name.startswith("narrow-"):
            check_timm_name(name)
            weights_file(name, path)
    return chosen
