"""`segrepro rank`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.cli.resources import runs_jobs


@click.command("rank")
@click.argument("trunks", nargs=-1, metavar="[TRUNK]...")
@options.dataset
@click.option("--model", default="probe", show_default=True, help="Any model with a `trunk` parameter.")
@options.request
@options.seeds
@options.fresh
@runs_jobs
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Rank backbones on a dataset by mIU, with their size and speed.

    Each TRUNK is a timm name, or NAME=FILE for weights on disk. By default they are ResNet-50, ConvNeXt-T
    and DINOv2-S.
    """
    ranking = segrepro.rank(**arguments)
    options.show(as_json, ranking.as_json, lambda: ranking)
