import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from segrepro.catalog.targets import select
from segrepro.errors import InputError
from segrepro.planning.estimate import Estimator
from segrepro.workflows.plan import make_plan
from segrepro.workflows.request import Request
from small_training import make_dataset
from user_folders import save, write

PAPER = """
[runs.{name}]
model = "fcn-plus"
dataset = "pets"
set = {{ steps = 20 }}

[tables.1]
rows = [{{ label = "{name}", run = "{name}" }}]
"""


@pytest.fixture
def plan(tmp_path):
    def make(*targets, rows=(), seeds=1, **options):
        request = Request.parse(store=tmp_path / "runs", **options)
        return make_plan(request, select(request.catalog, list(map(str, targets)), rows), seeds)

    return make


@pytest.fixture
def paper(tmp_path):
    make_dataset(tmp_path / "a" / "pets")
    return write(tmp_path / "a" / "mine.toml", PAPER.format(name="first"))


def keys(plan, kind):
    return {key for key, job in plan.jobs.items() if job.kind == kind}


def test_tables_share_their_runs(plan):
    two, seven, both = (
        plan("holistic:table2"),
        plan("holistic:table7"),
        plan("holistic:table2", "holistic:table7"),
    )
    assert len(keys(two, "train") & keys(seven, "train")) == 4
    assert len(keys(both, "train")) == 9


def test_narrowing_changes_no_key(plan):
    assert plan("holistic:table6", rows=["FCN+"]).jobs.keys() < plan("holistic").jobs.keys()


def test_one_pass_serves_every_scorer_of_a_run(plan):
    (evaluation,) = (job for job in plan("holistic:table2", rows=["FCN-8s"]).jobs.values() if job.scorers)
    assert evaluation.scorers == ("gallery", "plain", "sweep", "truth-filter")


def test_jobs_come_after_those_they_need_and_proposals_are_made_once_a_split(plan):
    jobs = plan("oaseg").jobs
    order = list(jobs)
    assert all(order.index(need) < order.index(key) for key, job in jobs.items() for need in job.needs)
    assert sorted(job.data.split for job in jobs.values() if job.kind == "propose") == [
        "test",
        "train",
        "val",
    ]


def test_convergence_sums_both_stages_of_oa_seg(plan):
    planned = plan("oaseg:table2", rows=["oa-seg"])
    assert [planned.jobs[key].model.name for key in planned.bindings[0].trainings[0]] == ["opn", "light-dcnn"]


def test_each_seed_is_its_own_job(plan):
    assert len(keys(plan("holistic:table6", rows=["FCN+"], seeds=3), "train")) == 3


def test_labels_and_paths_stay_out_of_keys(plan, paper, tmp_path):
    shutil.copytree(tmp_path / "a" / "pets", tmp_path / "b" / "pets")
    renamed = write(tmp_path / "b" / "other.toml", PAPER.format(name="second"))
    assert plan(renamed).jobs.keys() == plan(paper).jobs.keys()


@pytest.mark.parametrize(
    "settings", [{"max_steps": 2}, {"lr": 0.1}, {"head_channels": 8}, {"seed": 1}, {"precision": "float32"}]
)
def test_a_changed_definition_shares_no_job(plan, paper, settings):
    assert not plan(paper).jobs.keys() & plan(paper, settings=settings).jobs.keys()


@pytest.mark.parametrize(("changed", "kept"), [("train/001.png", []), ("val/010.png", ["train"])])
def test_changed_data_makes_the_jobs_that_read_it_stale(plan, paper, changed, kept):
    before = plan(paper)
    save(paper.parent / "pets" / "masks" / changed, np.ones((16, 12), np.uint8))
    assert [job.kind for key, job in plan(paper).jobs.items() if key in before.jobs] == kept


def test_changed_initial_weights_make_a_run_stale(plan, paper, tmp_path):
    settings = {"trunk_path": str(write(tmp_path / "trunk.safetensors", "one"))}
    before = plan(paper, settings=settings)
    write(tmp_path / "trunk.safetensors", "two")
    assert not before.jobs.keys() & plan(paper, settings=settings).jobs.keys()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, None),
        ({"lr": 0.1, "max_steps": 20}, None),
        ({"steps": 40, "batch_size": 4}, None),
        ({"max_steps": 19}, "training shortened to 19 steps"),
        ({"steps": 5}, "training shortened to 5 steps"),
        ({"max_images": 2}, "scored on a subset of 2 images"),
    ],
)
def test_a_shortened_run_is_a_stand_in(plan, paper, settings, reason):
    settings = {"batch_size": 8} | settings
    assert plan(paper, profile="quick", settings=settings).bindings[0].stand_in == reason


def test_a_larger_holdout_is_no_cut(plan, paper):
    paper.write_text(paper.read_text().replace("steps = 20", "epochs = 100, holdout = 1"))
    assert plan(paper, profile="quick", settings={"holdout": 2}).bindings[0].stand_in is None


@pytest.mark.parametrize(
    ("settings", "only_a_subset"),
    [({}, True), ({"max_images": 99}, True), ({"max_images": 2}, False), ({"max_steps": 2}, False)],
)
def test_a_declared_subset_may_test_a_claim_unless_it_is_also_cut(plan, paper, settings, only_a_subset):
    definition = 'reader = "auto"\nroot = "pets"\npartial = true\n[splits]\ntrain = 50\nval = 50'
    write(paper.with_name("some.toml"), definition)
    paper.write_text(paper.read_text().replace('"pets"', '"some.toml"'))
    (binding,) = plan(paper, profile="quick", settings=settings).bindings
    assert "trained on a subset of 10 images" in binding.stand_in
    assert binding.only_a_subset is only_a_subset


def test_a_users_own_run_departs_from_no_paper(plan, paper):
    listed = plan(paper, profile="quick").bindings[0].deviations
    assert listed[0].startswith("network: trunk resnet50.tv_in1k (in place of resnet152)")
    assert "paper" not in " ".join(listed)


def test_proposals_are_made_for_the_images_of_the_run_that_uses_them(plan, paper):
    runs = """
[runs.opn]
model = "opn"
dataset = "voc2012"

[runs.crops]
model = "light-dcnn"
dataset = "pets"
recipe = "light-dcnn-proposals"
proposals = "opn"

[runs.both]
model = "oa-seg"
dataset = "pets"
parts = { proposer = "opn", segmenter = "crops" }

[tables.1]
rows = [{ label = "Both", run = "both" }]
"""
    made = [job.data for job in plan(write(paper, runs)).jobs.values() if job.kind == "propose"]
    assert [(data.source.definition.name, data.images) for data in made] == [("pets", 10), ("pets", 3)]


def test_a_size_counts_the_network_that_set_asks_for(plan):
    planned = plan("oaseg:table5", rows=["OA-Seg"], settings={"heads": 5, "lr": 0.1})
    (binding,) = planned.bindings
    counted = planned.jobs[binding.size].model.parts["segmenter"].parameters
    assert (counted["heads"], counted["width"]) == (5, 1)
    assert binding.size_deviations == ("light-dcnn: heads 5 (paper: 3)",)


def test_sizes_need_no_data_and_are_of_the_full_width_networks(plan, tmp_path):
    missing, demo = plan("oaseg:table5", data=tmp_path), plan("oaseg:table5")
    assert missing.explain_missing()
    assert missing.jobs.keys() == keys(demo, "size") != set()


def test_a_setting_that_changes_nothing_is_refused(plan):
    with pytest.raises(InputError, match=r'--set: unknown setting "trunks"\. Did you mean "trunk"'):
        plan("holistic:table6", settings={"trunks": "resnet50"})


def test_estimates_grow_with_the_work(plan, paper, tmp_path):
    def seconds(**settings):
        jobs = plan(paper, profile="quick", settings={"steps": 10**5} | settings).jobs.values()
        return sum(map(Estimator(Request(tmp_path / "runs").store, "cpu").seconds, jobs))

    assert seconds(steps=3 * 10**5) == pytest.approx(3 * seconds(), rel=0.01)
    assert seconds(trunk="resnet152") > seconds()
    assert (seconds(zoom=3) - seconds()) / (seconds(zoom=2) - seconds()) == pytest.approx((9 - 1) / (4 - 1))
    assert seconds(frozen_stages=0) > seconds(frozen_stages=3)


@pytest.mark.parametrize("name", ["zoom", "frozen_stages", "input_size", "shorter_side"])
@pytest.mark.parametrize("value", ["auto", [1, 2], None, -1])
def test_a_parameter_that_only_shares_a_name_leaves_the_estimate_alone(plan, paper, tmp_path, name, value):
    def seconds(parameters):
        estimator = Estimator(Request(tmp_path / "runs").store, "cpu")
        jobs = plan(paper, profile="quick").jobs.values()
        models = [job.model.model_copy(update={"parameters": parameters}) for job in jobs]
        changed = [job.model_copy(update={"model": model}) for job, model in zip(jobs, models, strict=True)]
        return list(map(estimator.seconds, changed))

    assert seconds({name: value}) == seconds({})


def test_a_speed_learnt_on_two_threads_is_scaled_for_one(plan, paper, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    jobs = plan(paper, profile="quick", settings={"steps": 10**5}).jobs.values()
    store = Request(tmp_path / "runs").store

    def seconds(threads):
        record = SimpleNamespace(kind="train", gflop_per_second=100, device=f"CPU, {threads} threads")
        monkeypatch.setattr(type(store), "records", lambda _: [record])
        return sum(map(Estimator(store, "cpu").seconds, jobs))

    assert seconds(threads=2) == pytest.approx(1.74 * seconds(threads=1), rel=0.01)
