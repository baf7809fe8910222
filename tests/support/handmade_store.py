"""Stores filled by hand, for testing reports without training anything."""

import csv
from itertools import count

import numpy as np
from PIL import Image

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.runs import Resolver
from segrepro.catalog.settings import Settings
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.report import write_reports
from segrepro.store.results import Binding, Evaluation, JobRecord, Point, Protocol, Training
from segrepro.store.store import Store

CLASSES = ("sky", "sea", "sand")


def counts(*correct, classes=3):
    """One image for each number: classes 0 and 1 have 100 pixels, that many right, the rest swapped."""
    found = np.zeros((len(correct), 3, classes), np.int64)
    found[:, 0, :2] = np.array(correct)[:, None]
    found[:, 1:, :2] = 100
    return found


def training(*scores):
    """A point every hour."""
    curve = [Point(step=10 * n, train_seconds=3600 * n, loss=1 / n, score=s) for n, s in enumerate(scores, 1)]
    steps, seconds = curve[-1].step, curve[-1].train_seconds
    return Training(steps=steps, images_per_step=1, train_seconds=seconds, selected_step=steps, curve=curve)


def sweep_arrays():
    """pAcc is 90, 60 and 0 as classes are removed, and 10 less with one added."""
    return {
        "sweep/counts": np.array([[counts(max(0, n - less))[0] for less in (0, 10)] for n in (90, 60, 0)]),
        "sweep/removed": np.array([0.0, 1, 2]),
        "sweep/added": np.array([0, 1]),
        "sweep/precision": np.array([[100, 50], [100, 40], [np.nan, 0]]),
        "sweep/recall": np.array([[100.0, 100], [50, 50], [0, 0]]),
    }


def draw_gallery(folder, number=0, label=1):
    (folder / "gallery").mkdir(exist_ok=True)
    mask = np.full((12, 16), label, np.uint8)
    mask[:4], mask[-1] = 0, 255
    for kind, pixels in {"image": np.dstack([90 * mask] * 3), "truth": mask, "prediction": mask}.items():
        Image.fromarray(pixels).save(folder / "gallery" / f"{number}-{kind}.png")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Study:
    """A paper, a store and a report, in one folder."""

    def __init__(self, root, definition=None, profile="paper", published=None):
        """The paper `mine` has the given TOML, and runs a to d. Without it, bind a built-in paper's runs."""
        self.root, self.profile, self.out = root, profile, root / "out"
        self.catalog, self.store = Catalog(), Store(root / "runs")
        self.source = root / "mine"
        self._keys = (f"{number:016x}" for number in count(1))
        if definition is not None:
            self.source.mkdir(parents=True)
            (root / "ready.toml").write_text('adapter = "none:None"\nrecipe = ""')
            runs = (f'[runs.{run}]\nmodel = "../ready.toml"\ndataset = "sift-flow"\n' for run in "abcd")
            (self.source / "runs.toml").write_text("".join(runs))
            (self.source / "tables.toml").write_text(definition, encoding="utf-8")
        if published:
            (self.source / "published.csv").write_text(published, encoding="utf-8")

    @property
    def paper(self):
        return self.catalog.paper(str(self.source))

    def job(self, kind, result=None, device="Test CPU", precision="float32", **identity):
        key = next(self._keys)
        fields = {
            "label": f"{kind} job",
            "identity": identity,
            "precision": precision,
            "finished": "2020-01-01",
        }
        self.store.finish(
            JobRecord(key=key, kind=kind, device=device, wall_seconds=2, result=result or {}, **fields)
        )
        return key

    def evaluation(self, plain=None, scorers=None, arrays=None, classes=CLASSES, **protocol):
        key, images = self.job("evaluate"), 2 if plain is None else len(plain)
        fields = {"dataset": "beach", "split": "test", "average": "union", "images": images} | protocol
        found = {} if plain is None else {"plain": plain} | (scorers or {})
        ids = tuple(f"image{number}" for number in range(images))
        Evaluation(ids, tuple(classes), Protocol(classes=len(classes), **fields), found, arrays or {}).save(
            self.store.folder(key)
        )
        return key

    def trained(self, *scores, device="Test CPU", **identity):
        return self.job("train", training(*scores).model_dump(), device, **identity)

    def sized(self, size_mib):
        return self.job("size", {"parameters": int(size_mib * 2**18), "size_mib": size_mib})

    def bind(self, run, *evaluations, paper=None, **fields):
        """Each evaluation is a key, or plain counts."""
        paper = paper or self.paper
        keys = [each if isinstance(each, str) else self.evaluation(each) for each in evaluations]
        digest = (
            Resolver(self.catalog, paper, self.profile, Settings.parse(fields.get("settings", {})))
            .named(run)
            .digest()
        )
        known = {"paper": paper.name, "run": run, "profile": self.profile, "digest": digest}
        self.store.bind(Binding(**known | fields, evaluations=keys))

    def report(self, *papers):
        return write_reports(
            Outcomes(self.catalog, self.store, self.profile), papers or [self.paper], self.out
        )

    def cells(self):
        """results.csv, by row and column."""
        self.report()
        return {(cell["row"], cell["column"]): cell for cell in read_csv(self.out / "results.csv")}

    def text(self, name):
        return (self.out / name).read_text(encoding="utf-8")
