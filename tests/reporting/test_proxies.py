from pathlib import Path

import pandas as pd
import pytest

import segrepro
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.runs import Resolver
from segrepro.catalog.targets import select


def test_the_study_runs_only_on_request_and_then_with_its_controls_and_twins():
    catalog = Catalog()
    assert "proxies" not in {target.paper.name for target in select(catalog, [])}
    (target,) = select(catalog, ["proxies"], ["oa-seg-opn"])
    assert {"voc-linear", "opn", "fixed-boxes", "oa-seg-opn-doubled"} <= {need.run for need in target.needs}


@pytest.mark.parametrize("data", ["sift", "nyu"])
def test_the_four_rows_share_one_trunk_size_and_schedule(data):
    catalog = Catalog()
    resolver = Resolver(catalog, catalog.paper("proxies"), "quick")
    rows = [resolver.named(f"{data}-{row}") for row in ("fcn", "holistic-fcn", "dilated", "holistic-dilated")]
    shared = ("trunk", "head_channels", "frozen_stages")
    assert len({(run.recipe, run.evaluation, *map(run.model.parameters.get, shared)) for run in rows}) == 1


@pytest.mark.slow
def test_the_box_controls_run_through_oa_seg(tmp_path):
    places = {"store": tmp_path / "runs", "out": tmp_path / "out"}
    summary = segrepro.reproduce(
        "proxies:table-boxes", "proxies:table-proposals", rows="*boxes", profile="demo", max_steps=2,
        max_images=4, holdout=0, shorter_side=64, input_size=32, resize=[32, 32], **places
    )  # fmt: skip
    cells = {(cell.row, cell.column): cell.measured for cell in summary.cells}
    assert cells["True boxes", "recall@20"] == cells["True boxes", "matchable_recall@20"] == 100
    assert cells["Fixed boxes", "recall@20"] < 100
    assert cells["Tested on the true boxes", "mIU"] >= 0


@pytest.mark.slow
def test_the_committed_runs_give_the_committed_verdicts_and_commands_that_accept_the_subset(tmp_path):
    committed = Path(__file__).parents[2] / "reports/proxies"
    segrepro.report("proxies", profile="quick", store=committed / "runs", out=tmp_path)
    old, new = (pd.read_csv(folder / "claims.csv") for folder in (committed, tmp_path))
    assert list(new.verdict) == list(old.verdict)
    on_voc = new.command[new.needs == "voc2012"]
    assert len(on_voc) == 3 and on_voc.str.contains("--allow-partial").all()
