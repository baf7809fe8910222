import pytest

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.deviations import deviations
from segrepro.catalog.runs import Resolver
from segrepro.catalog.settings import Settings
from segrepro.catalog.targets import select
from segrepro.errors import InputError
from user_folders import write

CATALOG = Catalog()
TABLE = '\n[tables.1]\nrows = [{ label = "A", run = "a" }]\n'
RUN = '[runs.a]\nmodel = "fcn-plus"\ndataset = "sift-flow"\n'


def resolved(run, profile="paper", paper="holistic", **settings):
    return Resolver(CATALOG, CATALOG.paper(paper), profile, Settings.parse(settings)).named(run)


@pytest.mark.parametrize("profile", ["demo", "quick", "fast", "paper"])
@pytest.mark.parametrize("paper", CATALOG.paper_sources)
def test_every_run_resolves_and_fills_something(paper, profile):
    definition = CATALOG.paper(paper)
    resolver = Resolver(CATALOG, definition, profile)
    needed = {need.run for needs in definition.exhibits().values() for need in needs}
    assert {stage.name for run in needed for stage in resolver.named(run).stages()} == definition.runs.keys()


def test_only_the_claims_target_doubles_schedules_and_a_proposer_keeps_its_own():
    assert not any("doubled" in need.run for target in select(CATALOG, []) for need in target.needs)
    (target,) = select(CATALOG, ["oaseg:claims"], ["oa-seg"])
    assert "oa-seg-doubled" in {need.run for need in target.needs}
    parts = resolved("oa-seg-doubled", paper="oaseg").parts
    assert (parts["segmenter"].recipe.epochs, parts["proposer"].recipe.steps) == (400, 80_000)
    assert resolved("light-224-doubled", paper="oaseg", steps=7).recipe.steps == 14
    assert resolved("light-224-doubled", paper="oaseg", schedule_factor=3).recipe.epochs == 240


@pytest.mark.parametrize("profile", ["demo", "quick", "fast", "paper"])
def test_a_baseline_and_its_holistic_twin_train_alike(profile):
    resolver = Resolver(CATALOG, CATALOG.paper("holistic"), profile)
    twins = [name for name in CATALOG.paper("holistic").runs if "holistic-" in name]
    assert len(twins) > 10
    for name in twins:
        twin, baseline = resolver.named(name), resolver.named(name.replace("holistic-", ""))
        assert twin.recipe == baseline.recipe
        assert baseline.model.parameters.items() <= twin.model.parameters.items()


def test_settings_reach_the_model_the_recipe_and_the_evaluation():
    run = resolved("sift-fcn-plus", **{"trunk": "resnet50", "recipe.steps": 7, "test_flip": True})
    assert run.model.parameters["trunk"] == "resnet50"
    assert (run.recipe.steps, run.recipe.epochs) == (7, None)
    assert run.evaluation.test_flip


def test_a_trunk_ablation_keeps_its_trunk():
    assert resolved("context-vgg-fcn-plus", trunk="resnet50").model.parameters["trunk"].startswith("vgg16")


def test_settings_reach_the_parts_of_a_composed_model():
    run = resolved("oa-seg", paper="oaseg", inherit=False)
    assert run.model.parts["segmenter"].parameters["inherit"] is False
    assert run.parts["segmenter"].proposals is run.parts["proposer"]


def test_each_change_from_the_paper_is_listed():
    faithful = resolved("sift-fcn-plus")
    changed = resolved("sift-fcn-plus", trunk="resnet50", lr=0.5, crf=True)
    assert set(deviations(changed, faithful)) - set(deviations(faithful, faithful)) == {
        "network: trunk resnet50 (paper: resnet152)",
        "recipe: lr 0.5 (paper: 2.5e-05)",
        "evaluation: crf true (paper: false)",
    }


def test_rows_match_labels_as_globs():
    (target,) = select(CATALOG, ["holistic:table6"], ["*fcn+"])
    assert {need.run for need in target.needs} == {"sift-fcn-plus", "sift-holistic-fcn-plus"}


@pytest.mark.parametrize(
    ("targets", "rows", "suggestion"),
    [
        (["holistik"], [], '"holistic"'),
        (["holistic:tabel6"], [], '"holistic:table6"'),
        (["holistic:table6"], ["Holistik FCN+"], '"Holistic FCN\\+"'),
    ],
)
def test_a_mistyped_target_gets_a_suggestion(targets, rows, suggestion):
    with pytest.raises(InputError, match=f"Did you mean {suggestion}"):
        select(CATALOG, targets, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            RUN.replace("fcn-plus", "holistic-fcn"),
            'runs.a: unknown model "holistic-fcn".*"holistic-fcn-plus"',
        ),
        (RUN.replace("sift-flow", "siftflow"), 'Did you mean "sift-flow"'),
        (RUN + 'recipie = "fcn"', 'runs.a.recipie: unknown field. Did you mean "recipe"'),
        (RUN + "set = { epocs = 3 }", 'unknown setting "epocs". Did you mean "epochs"'),
        (RUN + "set = { lr = -1 }", "runs.a, lr: Input should be greater than 0"),
        (RUN + 'set = { lr = "1  2" }', r"\(found '1  2'\)"),
        (RUN + f'set = {{ lr = "{"x" * 999}" }}', r"\(found 'x{199}\)"),
        (RUN + 'start_from = "a"', "runs depend on each other"),
        (RUN + 'recipe = "light-dcnn-proposals"', "trains on proposals"),
        (RUN + 'recipe = "mine"\n[recipes.mine]\nlr = 1', "give epochs or steps"),
        (RUN + "set = {", "is not valid TOML"),
    ],
)
def test_a_faulty_definition_names_its_file_and_the_fix(tmp_path, text, message):
    path = write(tmp_path / "mine.toml", text + TABLE)
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        resolved("a", paper=str(path))


def test_toml_as_windows_saves_it_reads_the_same(tmp_path):
    clean = write(tmp_path / "clean.toml", RUN + TABLE)
    saved = write(tmp_path / "saved.toml", "\ufeff" + (RUN + TABLE).replace("\n", "\r\n"))
    assert resolved("a", paper=str(saved)) == resolved("a", paper=str(clean))


def test_a_duplicate_name_is_an_error(tmp_path):
    write(tmp_path / "models" / "fcn-plus.toml", 'adapter = "mine:Model"')
    with pytest.raises(InputError, match='Two models are named "fcn-plus"'):
        Catalog([tmp_path]).model("opn")


def test_a_composed_runs_own_settings_reach_the_parts_that_it_trains(tmp_path):
    path = write(
        tmp_path / "mine.toml", RUN.replace("fcn-plus", "oa-seg") + "set = { heads = 5, steps = 7 }" + TABLE
    )
    run = resolved("a", paper=str(path))
    assert run.model.parts["segmenter"].parameters["heads"] == 5
    assert [stage.recipe.steps for stage in run.parts.values()] == [7, 7]


@pytest.mark.parametrize("key", ["heads", "steps"])
def test_a_setting_for_parts_that_other_runs_train_is_refused(tmp_path, key):
    parts = "".join(
        f'[runs.{name}]\nmodel = "{name}"\ndataset = "voc2012"\n' for name in ("opn", "light-dcnn")
    )
    own = f'parts = {{ proposer = "opn", segmenter = "light-dcnn" }}\nset = {{ top = 3, {key} = 5 }}'
    path = write(tmp_path / "mine.toml", parts + RUN.replace("fcn-plus", "oa-seg") + own + TABLE)
    with pytest.raises(InputError, match=f'runs.a: "{key}" would change nothing.*opn, light-dcnn'):
        resolved("a", paper=str(path))


def test_a_setting_that_breaks_a_run_names_it():
    with pytest.raises(InputError, match=r'run "sift-fcn-plus" with --set.*set holdout above 0'):
        resolved("sift-fcn-plus", holdout=0)
