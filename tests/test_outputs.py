import os
import shutil
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

import segrepro
from segrepro.cli.main import main
from segrepro.errors import InputError
from segrepro.files import replacing
from segrepro.outputs import LEDGER, LOCAL_LEDGER, Outputs
from user_folders import IDS, make_folder, save, write

QUICK = Path(__file__).parents[1] / "reports/quick"
NETWORK = "import torch\n\ndef make():\n    torch.manual_seed(0)\n    return torch.nn.Conv2d(3, 3, 1)\n"
MODEL = (
    'adapter = "segrepro.adapters.module:Module"\nrecipe = ""\n[parameters]\nfactory = "guarded_net:make"\n'
)
MASKS = 'adapter = "segrepro.adapters.masks:Masks"\nrecipe = ""\n[parameters]\npath = "pred"\n'


def run(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    make_folder(tmp_path / "pets")
    save(tmp_path / "pred/c.png", IDS)
    for name, text in {"guarded_net.py": NETWORK, "net.toml": MODEL, "masks.toml": MASKS}.items():
        write(tmp_path / name, text)
    segrepro.score("pred", dataset="pets", out="scored")
    write(tmp_path / "scores.json", (tmp_path / "scored/summary.json").read_text())


COMMANDS = {
    "score pred --dataset pets --out OUT": "classes.csv",
    "evaluate masks.toml --dataset pets --out OUT": "details.md",
    "compare scored scored --out OUT": "comparison.csv",
    "predict net.toml pets/images --classes 3 --out OUT": "overlays/val/c.png",
    "profile net.toml --classes 3 --size-only --out OUT": "profile.md",
    "check scores.json --baseline scores.json --junit OUT/gate.xml --markdown OUT/gate.md": "gate.md",
    f"report holistic:table6 --profile quick --store {QUICK / 'runs'} --out OUT": "README.md",
}


@pytest.mark.parametrize(("command", "name"), COMMANDS.items(), ids=[each.split()[0] for each in COMMANDS])
def test_a_command_replaces_only_its_own_unchanged_files(project, command, name):
    write(Path("mine", name), "my own")
    before = files_in(".")
    refused = run(command.replace("OUT", "mine"))
    assert refused.exit_code == 2 and name in refused.stderr
    assert files_in(".") == before

    again = command.replace("OUT", "out")
    assert [run(again).exit_code, run(again).exit_code] == [0, 0]
    with Path("out", name).open("ab") as file:
        file.write(b"\nMy remarks.")
    before = files_in("out")
    assert run(again).exit_code == 2 and files_in("out") == before


@pytest.mark.parametrize(
    "out", ["pets/details", "pets/test", "pets/val/mine", "pets/masks/mine", "pets/images"]
)
@pytest.mark.parametrize("command", list(COMMANDS)[1:4:2])
def test_outputs_inside_a_dataset_leave_it_reading_the_same(project, command, out):
    before = run("data check pets --json").stdout
    assert run(command.replace("OUT", out)).exit_code == 0
    assert run("data check pets --json").stdout == before


def test_an_earlier_output_that_is_now_an_input_is_safe(project):
    Path("names.csv").symlink_to("scored/classes.csv")
    with pytest.raises(InputError, match=r"the input names\.csv"):
        segrepro.score("pred", "pred", "names.csv", out="scored")
    write(Path("listed.toml"), MASKS + 'label_map_path = "scored/classes.csv"')
    write(
        Path("data.toml"), 'reader = "auto"\nroot = "pets"\n[options]\nclass_list = "../scored/classes.csv"'
    )
    for model, dataset in (("listed.toml", "pets"), ("masks.toml", "data.toml")):
        with pytest.raises(InputError, match=r"the input .*classes\.csv"):
            segrepro.evaluate(model, dataset, out="scored")
    for out, cause in (
        ("pets", "dataset's folder"),
        ("pred/details", "the input pred"),
        ("net.toml/x", "is a file"),
    ):
        with pytest.raises(InputError, match=cause):
            segrepro.score("pred", dataset="pets", out=out)


def test_a_report_with_no_ledger_is_known_by_its_contents(tmp_path):
    shutil.copytree(QUICK, tmp_path / "quick", ignore=shutil.ignore_patterns("runs", f"{LEDGER}*"))
    names = [str(path.relative_to(tmp_path / "quick")) for path in tmp_path.glob("quick/*/*")]
    Outputs(tmp_path / "quick", ["README.md", "results.csv", "claims.csv", *names])
    with pytest.raises(InputError, match="NOTES"):
        Outputs(tmp_path / "quick", ["NOTES.txt"])


def test_a_checkout_may_change_line_endings_and_the_tracked_files(tmp_path):
    def report(text):
        outputs = Outputs(tmp_path)
        outputs.private.add("page")
        outputs.write({"table": text, "page": text})

    report("old\n")
    tracked = {name: (tmp_path / name).read_bytes().replace(b"\n", b"\r\n") for name in ("table", LEDGER)}
    report("new\n")
    for name, content in tracked.items():
        (tmp_path / name).write_bytes(content)
    report("newer\n")
    assert [len((tmp_path / name).read_text().splitlines()) for name in (LEDGER, LOCAL_LEDGER)] == [1, 1]


def test_only_an_unchanged_file_of_ours_is_removed(tmp_path):
    Outputs(tmp_path).write({"stale": "ours", "edited": "ours"})
    for name in ("edited", "foreign"):
        write(tmp_path / name, "mine")
    Outputs(tmp_path).write(dict.fromkeys(["stale", "edited", "foreign", "absent"]))
    assert {path.name for path in tmp_path.iterdir()} == {LEDGER, "edited", "foreign"}


def test_a_command_that_was_killed_can_run_again(tmp_path):
    for content in (b"first", b"second"):
        with Outputs(tmp_path, ["a b/é"]).replacing("a b/é") as draft:
            draft.write_bytes(content)
    assert (tmp_path / "a b/é").read_bytes() == b"second"


def test_weights_get_the_umasks_mode(tmp_path):
    from safetensors.numpy import save_file

    earlier = os.umask(0o027)
    try:
        with replacing(tmp_path / "weights") as draft:
            save_file({"ids": IDS}, draft)
    finally:
        os.umask(earlier)
    assert stat.S_IMODE((tmp_path / "weights").stat().st_mode) == 0o640
