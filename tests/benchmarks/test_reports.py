"""A report that has not changed must not slow a second `reproduce`."""

import numpy as np

from benchmarking import sized
from handmade_store import Study

IMAGES, CLASSES = sized(2000, 4), 60


def test_an_unchanged_report_of_both_papers(timed, tmp_path):
    study, generator = Study(tmp_path), np.random.default_rng(0)
    papers = [study.catalog.paper(name) for name in ("holistic", "oaseg")]
    true = generator.integers(50_000, size=(IMAGES, CLASSES)) * (generator.random((IMAGES, CLASSES)) < 0.1)
    for paper in papers:
        for run in paper.runs:
            correct = (true * generator.random(true.shape)).astype(np.int64)
            key = study.evaluation(np.stack([correct, true, true], 1), classes=list(map(str, range(CLASSES))))
            study.bind(run, key, paper=paper, trainings=[[study.trained(*range(10))]])
    assert sum(cell.status == "measured" for cell in study.report(*papers).cells) > 200
    timed("An unchanged report of both papers", lambda: study.report(*papers), 1, note=f"{IMAGES:,} images")
