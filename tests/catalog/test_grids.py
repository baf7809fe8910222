import pytest

from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import RunDefinition
from segrepro.catalog.runs import Resolver, require_effect
from segrepro.catalog.settings import TRAINING, Settings
from segrepro.errors import InputError

SHARED = '[grids.g]\nmodel = "fcn-plus"\ndataset = "demo"\n'


@pytest.fixture
def study(tmp_path):
    def read(text):
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        return Catalog().paper(str(tmp_path / "study.toml"))

    return read


def resolved(paper, **settings):
    return [Resolver(Catalog(), paper, "demo", Settings.parse(settings)).named(name) for name in paper.runs]


def test_each_combination_is_a_run_a_row_and_a_claim(study):
    paper = study(
        SHARED
        + 'set = { lr = 1 }\nseeds = [2, 3, 4]\ncolumns = ["mIU"]\nlabels.loss = ["CE", "50% & Dice"]\n'
        'vary = { loss = ["ce", { dice = 0.5 }], crop = [[], [32, 32]] }'
    )
    assert [(run.name, run.recipe.loss, run.recipe.crop) for run in resolved(paper)] == [
        ("g-ce-none", "cross_entropy", None),
        ("g-ce-32-32", "cross_entropy", (32, 32)),
        ("g-50-dice-none", "0.5 * dice", None),
        ("g-50-dice-32-32", "0.5 * dice", (32, 32)),
    ]
    assert {(run.recipe.lr, run.options.seed, paper.runs[run.name].seeds) for run in resolved(paper)} == {
        (1, 2, 3)
    }
    assert paper.tables["g"].rows[3].label == "50% & Dice / crop=32/32"
    assert [(claim.higher[0].run, claim.lower[0].run) for claim in paper.claims] == [
        (name, "g-ce-none") for name in list(paper.runs)[1:]
    ]
    assert paper.claims[0].unequal == ("crop", "loss")


def test_runs_are_tested_only_against_one_on_their_dataset(study):
    paper = study('[grids.g.vary]\ndataset = ["demo", "demo-objects"]\nmodel = ["fcn-plus", "fcn-8s"]')
    assert [claim.lower[0].run for claim in paper.claims] == ["g-demo-fcn-plus", "g-demo-objects-fcn-plus"]


def test_a_study_defines_its_own_model(study, tmp_path):
    paper = study(
        'models.net.parameters = { factory = "net:Net", code_path = "net.py", arguments = { depth = 2 } }\n'
        '[grids.g]\nmodel = "net"\ndataset = "demo"\nvary.arguments.width = [-8, 8]'
    )
    assert list(paper.runs) == ["g-8", "g-8-2"]
    assert resolved(paper)[1].model.parameters == {
        "factory": "net:Net",
        "code_path": str(tmp_path / "net.py"),
        "arguments": {"depth": 2, "width": 8},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "vary: Field required"),
        ("vary.lr = 0.1", "vary.lr: Input should be a valid list"),
        ("vary.lr = []", "at least 1"),
        ("vary.lr = [1, 1.0]", "twice"),
        ("vary.seed = [0, 1]", "seeds = 3"),
        ("vary.lr = [1, 2]\nseeds = [1, 5]", "in a row"),
        ('vary.lr = [1, 2]\nlabels.lr = ["a"]', "label for each"),
        ('vary.los = ["dice"]', 'Did you mean "loss"'),
        ('vary.loss = ["dise"]', 'Did you mean "dice"'),
        ('vary.lr = [1]\ncolums = ["mIU"]', 'Did you mean "columns"'),
        (f"vary.lr = {list(range(40))}\nvary.steps = {list(range(40))}", "1,600 runs"),
        ("vary.lr = [1]\n[models.fcn-8s]", "name that the catalog lacks"),
    ],
)
def test_a_faulty_grid_is_refused(study, text, message):
    with pytest.raises(InputError, match=message):
        resolved(study(SHARED + text))


def test_a_command_cannot_make_the_rows_alike(study):
    with pytest.raises(InputError, match=r'varies "recipe.lr"'):
        resolved(study(SHARED + "vary.lr = [1, 2]"), **{"recipe.lr": 3})


def test_a_proposer_keeps_its_own_loss():
    def resolve(model, settings):
        return Resolver(Catalog(), None, "demo", settings).resolve(
            model, RunDefinition(model=model, dataset="demo")
        )

    dice = Settings.parse({"loss": "dice"})
    losses = {part.proposes: part.recipe.loss for part in resolve("oa-seg", dice).parts.values()}
    assert losses == {True: "cross_entropy", False: "dice"}
    with pytest.raises(InputError, match="boxes alone"):
        require_effect(dice, [resolve("opn", dice)], TRAINING)
