"""`segrepro evaluate`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.cli.resources import runs_jobs


@click.command("evaluate")
@click.argument("model", metavar="MODEL_OR_RUN")
@options.dataset
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="[default: the reported one]")
@click.option(
    "--scorer",
    "scorers",
    multiple=True,
    help="Also score through truth-filter, crf, sweep or head:NAME, in the same pass. Repeatable.",
)
@click.option("--boundary", is_flag=True, help="Also measure boundary IoU.")
@click.option("--hd95", is_flag=True, help="Also measure the 95th-percentile Hausdorff distance, in pixels.")
@click.option("--name", help="What `compare` calls this evaluation.  [default: the run's name]")
@click.option("--out", type=options.FOLDER, help="Where the details go.  [default: the job's folder]")
@options.request
@options.fresh
@runs_jobs
@options.as_json
def command(as_json: bool, boundary: bool, hd95: bool, **arguments: Any) -> None:
    """Score a trained run, a weights file, or a model that is ready as it is.

    A model's name means its run on this dataset. Test-time options go through --set:
    test_scales=[0.75,1,1.25], test_flip=true, window=512, crf=true.
    """
    arguments |= {name: True for name, asked in {"boundary": boundary, "hd95": hd95}.items() if asked}
    scores = segrepro.evaluate(keep=True, **arguments)
    options.show(as_json, scores.as_json, scores.describe)
