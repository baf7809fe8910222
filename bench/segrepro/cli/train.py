"""`segrepro train`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.cli.resources import runs_jobs


@click.command("train")
@click.argument("model")
@options.dataset
@click.option("--recipe", help="How to train.  [default: the model's own]")
@click.option("--name", help="What later commands call this run.  [default: MODEL-DATASET]")
@options.request
@options.seeds
@options.fresh
@runs_jobs
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Train MODEL, a catalog name or a TOML file. The same command resumes an interrupted run."""
    from segrepro.workflows.train import describe_training

    run = segrepro.train(**arguments)
    options.show(as_json, run.as_json, lambda: describe_training(run))
