import json
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from segrepro.adapters.support.weights import weights_digest
from segrepro.store.locks import job_locked, store_shared
from segrepro.store.store import CHECKPOINT, TRAINED_HERE, WEIGHTS, Store
from tiny_store import CATALOG, FIXTURE, contents, segrepro

WHOLE = Store(FIXTURE / "store").binding("demo", "tiny", "whole")
TRAINED, EVALUATED = WHOLE.weights[0], WHOLE.evaluations[0]
INTERRUPTED = Store(FIXTURE / "store").binding("demo", "tiny", "interrupted").weights[0]


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(FIXTURE / "store", tmp_path / "store"))


def runs(store, *arguments, exit_code=0):
    ran = segrepro("runs", *arguments, "--store", store.root, exit_code=exit_code)
    return json.loads(ran.stdout) if "--json" in arguments else ran.output


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def files(store):
    return {name: data for name, data in contents(store.root).items() if not name.endswith("lock")}


def results(root, tmp_path):
    segrepro("report", "tiny", *CATALOG, "--store", root, "--out", tmp_path / "report")
    return (tmp_path / "report" / "results.csv").read_bytes()


def test_list_gives_each_runs_state(store, tmp_path):
    def states(catalog):
        return {run["run"]: run["state"] for run in runs(store, "list", "--catalog", catalog, "--json")}

    assert states(CATALOG[1]) == {
        "tiny:interrupted@demo": "pending",
        "tiny:whole@demo": "done",
        "my run": "done",
    }
    changed = shutil.copytree(CATALOG[1], tmp_path / "catalog")
    edit(changed / "models" / "pixelwise.toml", "width = 4", "width = 5")
    store.fail(INTERRUPTED, "It diverged.")
    assert states(changed) == {
        "tiny:interrupted@demo": "failed",
        "tiny:whole@demo": "stale",
        "my run": "done",
    }
    assert "(stand-in)" in runs(store, "list")
    assert "It diverged." in runs(store, "show", "interrupted")


@pytest.mark.parametrize("name", ["tiny:whole@demo", "tiny:whole", "whole", "my run", EVALUATED[:6]])
def test_show_finds_a_run_and_its_weights(store, name):
    assert str(store.folder(TRAINED) / WEIGHTS) in runs(store, "show", name)


def test_a_run_that_is_trained_again_loses_its_earlier_score(store):
    def score():
        return runs(store, "show", "mine", "--json")["miou"]

    store.name("mine", "evaluate", EVALUATED)
    store.name("mine", "train", TRAINED)
    assert score() > 0
    store.name("mine", "train", WHOLE.weights[1])
    assert score() is None


def test_mistakes_get_messages(store):
    assert 'Did you mean "my run"' in runs(store, "show", "my rum", exit_code=2)
    write(store.folder(TRAINED) / "done.json", "{")
    assert "damaged" in runs(store, "list", exit_code=2)


def test_clean_deletes_only_leftovers_and_only_when_told(store):
    store.fail(INTERRUPTED, "The disk was full.")
    write(store.root / "notes.txt")
    write(store.root / "jobs" / "mine" / "notes.txt")
    kept = files(store)
    write(store.cache("decoded") / "a.pixels")
    write(store.folder(EVALUATED) / "gallery" / ".0-image.png.1-1.partial")
    write(store.folder(TRAINED) / CHECKPOINT)
    write(store.folder(INTERRUPTED) / "traceback.txt")
    store.fail("f" * 16, "Nothing refers to it.")
    everything = files(store)
    assert "Would delete 5 items" in runs(store, "clean")
    assert files(store) == everything
    runs(store, "clean", "--yes")
    assert files(store) == kept


def test_unreferenced_work_goes_only_on_request_and_never_if_needed(store):
    (store.root / "index" / "demo" / "tiny" / "whole.json").unlink()
    store.name("scored", "evaluate", WHOLE.evaluations[1])
    keys = set(store.keys())
    runs(store, "clean", "--yes")
    assert set(store.keys()) == keys
    assert f"{EVALUATED} (unreferenced)" in runs(store, "list")
    runs(store, "clean", "--unreferenced", "--yes")
    assert keys - set(store.keys()) == {EVALUATED, WHOLE.size}


def test_clean_keeps_what_no_job_would_make_again(store):
    write(store.root / "cache" / "huggingface" / "model.bin")
    for key, name in ((INTERRUPTED, WEIGHTS), ("e" * 16, "server-plain.json")):
        store.fail(key, "It failed.")
        write(store.folder(key) / name)
    kept = files(store)
    runs(store, "clean", "--yes")
    assert files(store) == kept


def test_only_a_models_earlier_profiles_are_unreferenced(store):
    for key in ("a" * 16, "b" * 16):
        store.finish(store.record(WHOLE.size).model_copy(update={"key": key, "kind": "profile"}))
        store.name("net", "profile", key)
    assert f"{'b' * 16} (profile of net) " in runs(store, "list")
    assert [item["path"] for item in runs(store, "clean", "--unreferenced", "--json")["items"]] == [
        str(store.folder("a" * 16))
    ]


def test_a_committed_or_copied_store_reads_the_same(store):
    listed = runs(store, "list", "--json")
    for name in store.root.glob("names/*/*"):
        write(name, name.read_text() + "\r\n")
    write(store.root / "index" / "demo" / "tiny" / "._whole.json", "\0\5\26\7")
    assert runs(store, "list", "--json") == listed


def test_clean_follows_no_link(store, tmp_path):
    outside = tmp_path / "outside"
    write(outside / ".a.1-1.partial")
    write(outside / "failed.txt")
    store.cache("decoded").mkdir(parents=True)
    for link in (
        store.cache("decoded") / "x",
        store.cache("readable"),
        store.folder("e" * 16),
        store.folder(TRAINED) / "z",
    ):
        link.symlink_to(outside)
    runs(store, "clean", "--unreferenced", "--yes")
    shutil.rmtree(store.root / "cache")
    (store.root / "cache").symlink_to(outside)
    runs(store, "clean", "--yes")
    assert len(contents(outside)) == 2


def test_clean_refuses_a_store_in_use_and_a_folder_that_is_none(store, tmp_path):
    cached = write(store.cache("decoded") / "a.pixels")
    with store_shared(store):
        assert "Another command" in runs(store, "clean", "--yes", exit_code=2)
    assert cached.exists()
    write(tmp_path / "home" / "cache" / "mine")
    assert "not a store" in runs(Store(tmp_path / "home"), "clean", "--yes", exit_code=2)
    assert list(contents(tmp_path / "home")) == ["cache/mine"]


@pytest.mark.parametrize("name", ["export", "export.zip"])
def test_a_colleague_reports_the_same_results(store, tmp_path, name):
    theirs, expected = Store(tmp_path / "theirs"), results(store.root, tmp_path)
    runs(store, "export", "tiny", "--to", tmp_path / name)
    assert len(runs(theirs, "import", tmp_path / name, "--json")["added"]) == 5
    assert results(theirs.root, tmp_path) == expected
    assert runs(theirs, "import", tmp_path / name, "--json")["added"] == []
    if name == "export":
        assert results(tmp_path / name, tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "exported"),
    [("tiny:table1", "tiny:whole@demo"), ("whole", "tiny:whole@demo"), ("my run", "my run")],
)
def test_export_takes_only_what_was_named(store, tmp_path, name, exported):
    runs(store, "export", name, *CATALOG, "--to", tmp_path / "export")
    assert [run["run"] for run in runs(Store(tmp_path / "export"), "list", "--json")] == [exported]


def test_export_holds_no_data_logs_or_local_paths(tmp_path):
    store, secret = Store(tmp_path / "store"), write(tmp_path / "private place" / "notes.txt")
    settings = "--set", f"notes_path={secret}"
    segrepro(
        "reproduce", "tiny:table1", *CATALOG, *settings, "--store", store.root, "--out", tmp_path / "out"
    )
    binding = store.binding("demo", "tiny", "whole")
    for name in ("gallery/0-image.png", "submission-plain.tar.gz", "confusion.png", "log.txt"):
        write(store.folder(binding.evaluations[0]) / name)
    runs(store, "export", "--weights", "--to", tmp_path / "export")
    exported = contents(tmp_path / "export")
    allowed = {"store.json", "whole.json", "done.json", "evaluation.json", "evaluation.npz", WEIGHTS}
    assert {name.rpartition("/")[2] for name in exported} == allowed
    assert not any(
        word in data for data in exported.values() for word in (b"private", tmp_path.name.encode())
    )
    own, copy = (
        load_file(root / "jobs" / binding.weights[0] / WEIGHTS) for root in (store.root, tmp_path / "export")
    )
    np.testing.assert_equal(copy, own)
    assert runs(Store(tmp_path / "export"), "list", *CATALOG, "--json")[0]["state"] == "done"


def test_a_servers_scores_travel(store, tmp_path):
    scores = json.dumps(dict.fromkeys(store.evaluation(EVALUATED).classes, 50.0))
    write(store.folder(EVALUATED) / "server-head%3Amain.json", scores)
    runs(store, "export", "--to", tmp_path / "export.zip")
    runs(Store(tmp_path / "theirs"), "import", tmp_path / "export.zip")
    assert (tmp_path / "theirs" / "jobs" / EVALUATED / "server-head%3Amain.json").read_text() == scores


def test_export_overwrites_nothing(store, tmp_path):
    taken = write(tmp_path / "taken" / "mine.zip")
    for to in (taken, taken.parent):
        assert "already exists" in runs(store, "export", "--to", to, exit_code=2)
    runs(store, "export", "interrupted", "--to", tmp_path / "nothing", exit_code=3)
    runs(store, "export", "tony", "--to", tmp_path / "nothing", exit_code=2)
    assert contents(taken.parent) == {"mine.zip": b"x"}
    assert not (tmp_path / "nothing").exists()


def test_weights_can_follow_later_and_are_never_trusted(store, tmp_path):
    theirs = Store(tmp_path / "theirs")
    runs(store, "export", "--to", tmp_path / "export")
    runs(theirs, "import", tmp_path / "export")
    assert not list(theirs.root.rglob(WEIGHTS))
    runs(theirs, "import", store.root)
    assert (theirs.folder(TRAINED) / WEIGHTS).read_bytes() == (store.folder(TRAINED) / WEIGHTS).read_bytes()
    assert not list(theirs.root.rglob(TRAINED_HERE))
    segrepro("evaluate", "my run", "--dataset", "tiny", *CATALOG, "--store", theirs.root)


def test_a_job_without_weights_is_trained_again_only_when_they_are_needed(store, tmp_path):
    theirs = Store(tmp_path / "theirs")
    runs(store, "export", "--to", tmp_path / "export")
    runs(theirs, "import", tmp_path / "export")
    shared = *CATALOG, "--store", theirs.root, "--set", "precision=float32"
    segrepro("reproduce", "tiny:table1", *shared, "--out", tmp_path / "out")
    assert not list(theirs.root.rglob(WEIGHTS))
    assert "weights" in segrepro("evaluate", "my run", "--dataset", "tiny", *shared, exit_code=2).stderr
    segrepro("reproduce", "tiny:table1", *shared, "--out", tmp_path / "out", "--set", "test_flip=true")
    assert (theirs.folder(TRAINED) / WEIGHTS).exists()


def test_an_imported_score_never_stays_beside_weights_that_are_trained_again(store, tmp_path):
    theirs = Store(tmp_path / "theirs")
    elsewhere = {"result": store.record(EVALUATED).result | {"weights": "w-elsewhere"}}
    store.finish(store.record(EVALUATED).model_copy(update=elsewhere))
    runs(store, "export", "--to", tmp_path / "export")
    runs(theirs, "import", tmp_path / "export")
    command = "reproduce", "tiny:table1", *CATALOG, "--store", theirs.root, "--set", "precision=float32"
    assert "Set aside" in segrepro(*command, "--out", tmp_path / "flip", "--set", "test_flip=true").stderr
    assert theirs.state(EVALUATED) == "pending"

    assert EVALUATED in runs(theirs, "import", tmp_path / "export", "--json")["other_weights"]
    trained = theirs.record(TRAINED)
    segrepro(*command, "--out", tmp_path / "out")
    assert theirs.record(TRAINED) == trained
    digest = weights_digest(theirs.folder(TRAINED) / WEIGHTS)
    scored = theirs.binding("demo", "tiny", "whole").evaluations[0]
    assert theirs.record(scored).result["weights"] == f"w-{digest}"


def test_import_replaces_no_work(store, tmp_path):
    other = Store(shutil.copytree(store.root, tmp_path / "other"))
    edit(other.folder(TRAINED) / "done.json", '"finished": "2', '"finished": "3')
    other.finish(other.record(TRAINED).model_copy(update={"key": INTERRUPTED}))
    other.finish(other.record(TRAINED).model_copy(update={"key": "a" * 16}))
    other.bind(WHOLE.model_copy(update={"evaluations": WHOLE.evaluations[1:]}))
    other.name("my run", "train", WHOLE.weights[1])
    (store.folder(TRAINED) / WEIGHTS).unlink()
    before = files(store)
    with job_locked(store, "a" * 16):
        imported = runs(store, "import", other.root, "--json")
    assert files(store) == before
    assert set(imported["in_progress"]) == {INTERRUPTED, "a" * 16}
    assert imported["kept_runs"] == ["tiny:whole@demo", "my run"]


def test_import_takes_no_name_from_a_training_here(store, tmp_path):
    other = Store(shutil.copytree(store.root, tmp_path / "other"))
    other.bind(WHOLE.model_copy(update={"run": "interrupted"}))
    store.name("mine", "train", WHOLE.weights[1])
    other.name("mine", "evaluate", EVALUATED)
    before = files(store)
    assert runs(store, "import", other.root, "--json")["kept_runs"] == ["tiny:interrupted@demo", "mine"]
    assert files(store) == before


def test_an_interrupted_import_leaves_no_job_half_done(store, tmp_path, monkeypatch):
    theirs, copy = Store(tmp_path / "theirs"), shutil.copyfile

    def interrupted(source, target):
        if source.name == "evaluation.npz":
            raise KeyboardInterrupt
        copy(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(shutil, "copyfile", interrupted)
        runs(theirs, "import", store.root, exit_code=130)
    assert {theirs.state(key) for key in WHOLE.evaluations} == {"pending"}
    runs(theirs, "import", store.root)
    assert results(theirs.root, tmp_path) == results(store.root, tmp_path)


def link_a_file(root):
    (root / "jobs" / EVALUATED / "server-plain.json").symlink_to(root / "store.json")


DAMAGE = {
    "store format 2": lambda root: write(root / "store.json", '{"format": 2}'),
    "not an export": lambda root: (root / "store.json").unlink(),
    "no job's key": lambda root: edit(root / "index/demo/tiny/whole.json", EVALUATED, "../../elsewhere"),
    "holds the record of": lambda root: edit(root / "jobs" / TRAINED / "done.json", TRAINED, "0" * 16),
    "done.json is damaged": lambda root: write(root / "jobs" / TRAINED / "done.json", "{"),
    f"{TRAINED} is damaged": lambda root: write(root / "jobs" / TRAINED / WEIGHTS),
    "Object arrays": lambda root: np.savez(
        root / "jobs" / EVALUATED / "evaluation.npz", **{"counts/plain": [{}]}
    ),
    "is a link": link_a_file,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_faulty_export_imports_nothing(store, tmp_path, cause):
    DAMAGE[cause](store.root)
    assert cause in runs(Store(tmp_path / "theirs"), "import", store.root, exit_code=2)
    assert not (tmp_path / "theirs").exists()


def test_zip_files(store, tmp_path):
    theirs = Store(tmp_path / "theirs")
    by_hand = tmp_path / shutil.make_archive(tmp_path / "by hand", "zip", tmp_path, "store")
    (tmp_path / "cut.zip").write_bytes(by_hand.read_bytes()[:2000])
    assert "not a whole zip" in runs(theirs, "import", tmp_path / "cut.zip", exit_code=2)
    with zipfile.ZipFile(shutil.copyfile(by_hand, tmp_path / "escaping.zip"), "a") as archive:
        archive.writestr("../outside.txt", "x")
    assert "leads outside" in runs(theirs, "import", tmp_path / "escaping.zip", exit_code=2)
    assert not theirs.root.exists()
    assert len(runs(theirs, "import", by_hand, "--json")["added"]) == 5
