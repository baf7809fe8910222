import shutil

from click.testing import CliRunner

from segrepro.cli.main import main
from segrepro.execution.work import Work
from segrepro.planning import estimate
from segrepro.store.store import Store
from small_training import make_dataset


def test_a_finished_job_is_recorded_with_its_speed_though_its_images_have_gone(tmp_path, monkeypatch):
    def run_then_lose_the_images(self):
        result = run(self)
        shutil.rmtree(folder / "images")
        return result

    folder, run = make_dataset(tmp_path / "data"), Work.run
    monkeypatch.setattr(Work, "run", run_then_lose_the_images)
    monkeypatch.setattr(estimate, "_LONG_ENOUGH_SECONDS", 0)
    options = [f"--dataset={folder}", f"--store={tmp_path / 'runs'}", "--profile=demo", "--set=steps=1"]
    CliRunner().invoke(main, ["train", "fcn-plus", *options, "--device=cpu"])
    (record,) = Store(tmp_path / "runs").records()
    assert record.kind == "train" and record.gflop_per_second > 0
