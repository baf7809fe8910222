import shlex

import numpy as np
import pytest

from handmade_store import Study, counts, read_csv, sweep_arrays, training
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.targets import select
from segrepro.errors import InputError
from segrepro.reporting.paper.comparisons import PublishedValues
from segrepro.reporting.paper.layout import lay_out

TABLE = """
[tables.1]
columns = ["pAcc", "model_size_mib", "break_even_recall"]
rows = [{ label = "A", run = "a" }, { label = "B", run = "b" }, { label = "C", run = "c" }]

[[claims]]
text = "A wins."
"""
A_OVER_B = 'higher = "a"\nlower = "b"\nmetric = "pAcc"\n'
BASE = (10, 50, 80, 30, 70, 20) * 4


def shifted(by):
    """Its pAcc is 43.33 + by."""
    return counts(*(correct + by for correct in BASE))


def train(study, run, *gains, checks=2, first_seed=0, binding=None, **identity):
    """One seed for each gain, of 10 steps a check."""
    seeds = range(first_seed, first_seed + len(gains))
    trainings = [[study.trained(*[1] * checks, seed=seed, **identity)] for seed in seeds]
    evaluations = [shifted(gain) if isinstance(gain, int) else gain for gain in gains]
    study.bind(run, *evaluations, trainings=trainings, **binding or {})


def verdict(study):
    return study.report().verdicts[0]


def paper_study(tmp_path, profile="paper", claim=A_OVER_B + "published_effect = 4", head=""):
    """Runs a and b have the control c, and a paper behind them."""
    study = Study(tmp_path, f'citation = "A paper"\n{head}\n{TABLE}{claim}', profile)
    runs = study.source / "runs.toml"
    runs.write_text(runs.read_text().replace("\n[runs.", '\ncontrol = "c"\n[runs.', 2))
    return study


def settle(study, *gains, doubled=None, control=-5):
    train(study, "a", *gains)
    train(study, "b", *[0] * len(gains))
    train(study, "c", control)
    train(study, "a-doubled", gains[0] if doubled is None else doubled, checks=4)
    train(study, "b-doubled", 0, checks=4)


@pytest.mark.parametrize(
    ("gains", "finding"),
    [
        ((4, 5, 6), "supported"),
        ((-4, -5, -6), "contradicted"),
        ((-3, 5, 9), "inconclusive"),
        ((0, 0, 0), "inconclusive"),
        ((9,), "inconclusive"),
        ((9, 9), "inconclusive"),
    ],
)
def test_three_paired_seeds_decide_ones_own_study(tmp_path, gains, finding):
    study = Study(tmp_path, TABLE + A_OVER_B, "quick")
    train(study, "a", *gains)
    train(study, "b", *[0] * len(gains))
    assert verdict(study).finding == finding
    (row,) = read_csv(study.out / "claims.csv")
    assert (row["verdict"], int(row["seeds"])) == (finding, len(gains))
    assert float(row["effect"]) == pytest.approx(np.mean(gains))
    assert bool(row["reason"]) == bool(row["command"]) == (finding == "inconclusive")
    if finding == "supported":
        assert [float(row[end]) for end in ("low", "high")] == pytest.approx([2.516, 7.484], abs=1e-3)
        assert "48.33 ± 1.00" in study.text("mine/table1.md")  # 5 ± 4.303 / √3, from a deviation of 1
        assert (study.out / "claims.png").read_bytes().startswith(b"\x89PNG")


def test_the_interval_covers_images_and_seeds_together(tmp_path):
    noise = np.tile([4, -4], 12)
    study = Study(tmp_path, TABLE + A_OVER_B)
    train(study, "a", *(counts(*(BASE + noise + gain)) for gain in (1, 2, 2, 3, 2)))
    train(study, "b", *[0] * 5)
    effect = verdict(study).shown.effect
    assert effect.value - effect.below > 0
    assert effect.interval[0] < effect.value - effect.below - 0.2


def test_an_open_claim_says_why_and_gives_a_command_that_plans_its_runs(tmp_path):
    study = Study(tmp_path, TABLE + A_OVER_B, "quick")
    command = shlex.join(
        ["segrepro", "reproduce", f"{study.source}:table1", "--data", "my data", "--seeds", "1"]
    )
    train(study, "a", 9, binding={"command": command})
    train(study, "b", 0)
    found = verdict(study)
    assert found.reasons == ("1 seed a side, where 3 are needed",)
    _, _, target, *options = shlex.split(found.command)
    assert shlex.join(options) == "--rows a --rows b --seeds 5 --profile quick --data 'my data'"
    assert {need.run for need in select(study.catalog, [target], ["a", "b"])[0].needs} == {"a", "b"}
    assert str(tmp_path) not in study.text("README.md") + study.text("claims.csv")


@pytest.mark.parametrize(
    ("other", "unequal", "reason", "setting"),
    [
        ({"checks": 4}, "steps", "20 training samples against 40", "--set steps=40"),
        ({"data": "more"}, "data", "different images", ""),
        ({"model": "other", "recipe": {"lr": 0.5}}, "lr", "differ in lr", "--set lr=0.5"),
        ({"model": "other", "recipe": {"lr": 0.5}}, "recipe", "differ in lr", ""),
        ({"first_seed": 1}, None, "not paired", "--set seed=0"),
    ],
)
def test_budgets_are_equal_unless_the_claim_is_about_them(tmp_path, other, unequal, reason, setting):
    for declared in [None, unequal] if unequal else [None]:
        study = Study(
            tmp_path / str(declared), TABLE + A_OVER_B + (f'unequal = "{declared}"' * bool(declared))
        )
        train(study, "a", 4, 5, 6)
        train(study, "b", 0, 0, 0, **other)
        found = verdict(study)
        assert found.finding == ("supported" if declared else "inconclusive")
        assert declared or (reason in found.evidence and found.command.endswith(setting))


def test_one_model_may_be_compared_under_two_recipes(tmp_path):
    study = Study(tmp_path, TABLE + A_OVER_B)
    train(study, "a", 4, 5, 6, recipe={"lr": 0.1})
    train(study, "b", 0, 0, 0, recipe={"lr": 0.5})
    assert verdict(study).finding == "supported"


@pytest.mark.parametrize(("scorer", "finding"), [("crf", "supported"), ("head:fine", "inconclusive")])
def test_one_seed_decides_a_switch_on_fixed_weights_but_not_between_heads(tmp_path, scorer, finding):
    study = Study(tmp_path, TABLE + f'higher = {{ run = "a", scorer = "{scorer}" }}\nlower = "a"')
    train(study, "a", study.evaluation(shifted(0), {scorer: shifted(2)}))
    assert verdict(study).finding == finding
    assert ("1 seed, on fixed weights" in verdict(study).basis) == (finding == "supported")


@pytest.mark.parametrize(("field", "finding"), [("", "inconclusive"), ("fixed_weights = true", "supported")])
def test_ready_models_are_compared_only_as_fixed_weights(tmp_path, field, finding):
    study = Study(tmp_path, TABLE + A_OVER_B + field)
    study.bind("a", shifted(5))
    study.bind("b", shifted(0))
    assert verdict(study).finding == finding


def test_a_verdict_must_survive_the_claims_judged_with_it(tmp_path):
    rival = '[[claims]]\ntext = "C wins."\nhigher = "c"\nlower = "b"\n'
    for name, others, finding in [("alone", "", "supported"), ("among", rival * 3, "inconclusive")]:
        study = Study(tmp_path / name, TABLE + A_OVER_B + others)
        train(study, "a", 2, 3, 4)  # t = 5.2, so p = 0.018 on one side
        train(study, "b", 0, 0, 0)
        train(study, "c", -1, 0, 1)
        assert verdict(study).finding == finding
    assert "Holm" in verdict(study).evidence


@pytest.mark.parametrize(
    ("profile", "head", "gains", "finding"),
    [
        ("paper", "", (4, 5, 6), "supported"),
        ("paper", "", (-2, -3, -4), "contradicted"),
        ("paper", "", (-1, 0, 1), "inconclusive"),
        ("quick", "", (4, 5, 6), "seen in a proxy"),
        ("paper", 'proxy = "other data"', (4, 5, 6), "seen in a proxy"),
        ("quick", "", (-1, 0, 1), "not seen in a proxy"),
        ("quick", "", (-2, 0, 2), "inconclusive"),
    ],
)
def test_only_the_papers_own_set_up_supports_or_contradicts_it(tmp_path, profile, head, gains, finding):
    study = paper_study(tmp_path, profile, head=head)
    settle(study, *gains)
    assert verdict(study).finding == finding
    assert read_csv(study.out / "claims.csv")[0]["published_effect"] == "4.0"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"control": 2}, "b does not beat its control, c"),
        ({"doubled": 7}, "moves the effect by 3.00, and 2.48 is allowed"),
    ],
)
def test_a_papers_claim_needs_a_control_and_a_plateau(tmp_path, fault, reason):
    study = paper_study(tmp_path)
    settle(study, 4, 5, 6, **fault)
    assert verdict(study).finding == "inconclusive"
    assert reason in verdict(study).evidence
    assert verdict(study).command.endswith("--set schedule_factor=2")


def test_a_papers_claim_waits_for_its_control_its_twins_and_its_common_classes(tmp_path):
    study = paper_study(tmp_path)
    blind = shifted(0)
    blind[:, :2, 1], blind[:, 1, 0] = 0, 200
    train(study, "a", 4, 5, 6)
    train(study, "b", blind, 0, 0)
    assert verdict(study).reasons == (
        "the control c: no result (not run yet)",
        "b never predicts 1 of the 2 common classes",
        "no run on a doubled schedule shows a plateau",
    )


@pytest.mark.parametrize(
    ("fields", "protocol", "finding"),
    [
        ({"stand_in": "generated data", "generated": True}, {}, "not tested"),
        ({"stand_in": "scored on a subset of 6 images"}, {}, "not tested"),
        ({"stand_in": "scored on a subset of 6 images", "only_a_subset": True}, {}, "supported"),
        ({}, {"fingerprint": "other images"}, "not tested"),
        ({"missing": "no images"}, {}, "not tested"),
    ],
)
def test_what_can_give_a_verdict(tmp_path, fields, protocol, finding):
    study = Study(tmp_path, TABLE + A_OVER_B)
    train(study, "a", *[study.evaluation(shifted(5), **protocol)] * 3, binding=fields)
    train(study, "b", 0, 0, 0)
    assert verdict(study).finding == finding
    assert ("subset" in verdict(study).basis) == (finding == "supported")


@pytest.mark.parametrize(
    ("third", "finding", "shown"),
    [(3, "supported", "c"), (9, "contradicted", "c"), (None, "inconclusive", "b")],
)
def test_every_comparison_must_hold_and_the_least_favourable_is_shown(tmp_path, third, finding, shown):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = ["b", "c"]\nmetric = "pAcc"')
    train(study, "a", 5, 5, 5)
    train(study, "b", 0, 0, 0)
    if third is not None:
        train(study, "c", *[third] * 3)
    assert (verdict(study).finding, verdict(study).shown.subject) == (finding, f"a against {shown}, pAcc")


@pytest.mark.parametrize(("miou", "finding"), [(42, "supported"), (43, "contradicted")])
def test_each_metric_meets_its_own_published_score(tmp_path, miou, finding):
    sides = f'higher = "a"\nlower.published = {{ pAcc = 59, mIU = {miou} }}\nmetric = ["pAcc", "mIU"]'
    study = Study(tmp_path, TABLE + sides)
    train(study, "a", *[counts(60, 60)] * 3)  # an mIU of 120 / 280
    assert verdict(study).finding == finding


@pytest.mark.parametrize(("ratio", "finding"), [(2.7, "supported"), (3, "contradicted")])
def test_sizes_are_judged_even_in_the_demo(tmp_path, ratio, finding):
    study = paper_study(
        tmp_path, "demo", f'higher = "a"\nlower = "b"\nmetric = "model_size_mib"\nratio = {ratio}'
    )
    for run, size in {"a": 513, "b": 180}.items():
        study.bind(run, shifted(0), size=study.sized(size), stand_in="generated data", generated=True)
    assert verdict(study).finding == finding
    assert "a ratio of 2.85" in verdict(study).evidence


@pytest.mark.parametrize(
    ("profile", "settings", "published", "finding"),
    [
        ("quick", {}, 20, "supported"),
        ("quick", {}, 80, "inconclusive"),
        ("paper", {}, 80, "contradicted"),
        ("paper", {}, 45, "inconclusive"),
        ("paper", {"test_flip": True}, 80, "inconclusive"),
        ("paper", {"seed": 1}, 80, "contradicted"),
    ],
)
def test_only_the_papers_recipe_refutes_a_published_score(tmp_path, profile, settings, published, finding):
    sides = f'higher = "a"\nlower = {{ published = {published} }}\nmetric = "pAcc"'
    study = Study(tmp_path, TABLE + sides, profile)
    train(study, "a", 0, 1, 2, binding={"settings": settings})
    assert verdict(study).finding == finding
    assert all(f"a with --set {key}=" in verdict(study).basis for key in settings)


def test_recall_against_precision(tmp_path):
    sides = """
    higher = { run = "a", metric = "mIU@precision=0.5" }
    lower = { run = "a", metric = "mIU@recall=0.5" }
    """
    study = Study(tmp_path, TABLE + sides)
    study.bind("a", study.evaluation(counts(70, 70), arrays=sweep_arrays()))
    assert verdict(study).finding == "supported"
    assert "66.67 against 42.86" in verdict(study).evidence  # 80 / 120 and 60 / 140


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ('higher = "a"\nlower = "b"\nunequal = "step"', 'Did you mean "steps"'),
        ('higher = "a"\nlower = "b"\npublished_effect.pAcc = 1', "metric in published_effect"),
        ('higher = "aa"\nlower = "b"', 'Did you mean "a"'),
        ('higher = "a"', "give both"),
        ('higher = "a"\nlower.published = { pAcc = 1 }', "published has no mIU"),
        ("higher.published = 2\nlower.published = { mIU = 1 }", "must be a run"),
    ],
)
def test_a_claim_that_could_never_be_judged_is_refused(tmp_path, sides, message):
    with pytest.raises(InputError, match=message):
        Study(tmp_path, TABLE + sides).report()


def published_effects(name):
    catalog = Catalog()
    paper = catalog.paper(name)
    values = PublishedValues(lay_out(catalog, paper))
    return {
        claim.text: [values.effect(claim, *sides) for sides in claim.comparisons()] for claim in paper.claims
    }


@pytest.mark.parametrize(("name", "without_figures"), [("holistic", 9), ("oaseg", 4)])
def test_every_claim_holds_on_the_papers_own_numbers(name, without_figures):
    effects = published_effects(name)
    printed = {text: [each for each in found if each is not None] for text, found in effects.items()}
    assert [text for text, found in printed.items() if found and min(found) <= 0] == []
    # The paper only plots or asserts the others.
    assert sum(not found for found in printed.values()) == without_figures


def test_published_effects_are_the_differences_of_the_printed_rows():
    holistic, oaseg = map(published_effects, ["holistic", "oaseg"])
    assert holistic["The learned filter raises FCN+'s mIU on NYUDv2."] == pytest.approx([38.76 - 37.19])
    assert oaseg["A dense CRF raises OA-Seg's mIoU."] == pytest.approx([70.3 - 69.6])
    assert oaseg["OA-Seg converges in about half the time of DeconvNet."] == pytest.approx([168 - 1.8 * 77])


@pytest.mark.parametrize(
    ("slow", "fields", "finding", "evidence"),
    [
        ((1, 2, 3, 4, 40, 40, 40), {}, "supported", "5 against 2"),
        ((1, 40, 2, 3, 4, 5, 6), {}, "supported", "not reached against 2"),
        ((1, 40, 40, 40), {}, "inconclusive", "includes 0"),
        ((1, 2, 3, 4, 40, 40, 40), {"recipe": {"schedule": "linear"}}, "inconclusive", "not constant"),
        ((1, 2, 3, 4, 40, 40, 40), {"device": "A GPU"}, "not tested", "hardware"),
    ],
)
def test_times_to_a_fixed_target_are_compared_to_within_a_check(tmp_path, slow, fields, finding, evidence):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = "b"\nmetric = "hours@mIU=30"')
    study.bind("a", *[shifted(0)] * 3, trainings=[[study.trained(*slow, **fields)] for _ in range(3)])
    study.bind("b", *[shifted(0)] * 3, trainings=[[study.trained(10, 45, 50, 60)] for _ in range(3)])
    assert verdict(study).finding == finding
    assert evidence in verdict(study).evidence


def test_a_target_that_the_runs_set_decides_nothing(tmp_path):
    study = Study(tmp_path, TABLE + 'higher = "a"\nlower = "b"\nmetric = "convergence_hours"')
    study.bind("a", *[shifted(0)] * 3, trainings=[[study.trained(1, 2, 3, 40, 40)] for _ in range(3)])
    study.bind("b", *[shifted(0)] * 3, trainings=[[study.trained(9, 9, 9, 9, 9)] for _ in range(3)])
    assert verdict(study).finding == "inconclusive"
    assert "fix one beforehand" in verdict(study).evidence


def test_the_mean_over_common_classes_leaves_out_those_with_few_training_images(tmp_path):
    study = Study(
        tmp_path, '[tables.1]\ncolumns = ["mIU", "mIU_common_classes"]\nrows = [{label="A", run="a"}]'
    )
    scored = counts(60, 60)
    scored[:, 0, 1] = 0
    trained = study.job("train", training(1).model_dump() | {"class_images": [20, 19, 50]})
    study.bind("a", scored, trainings=[[trained]])
    cells = study.cells()
    assert [float(cells["A", name]["measured"]) for name in ("mIU", "mIU_common_classes")] == pytest.approx(
        [300 / 14, 300 / 7]
    )
