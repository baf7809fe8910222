"""`segrepro compare`."""

from typing import Any

import click

import segrepro
from segrepro.cli import options


@click.command("compare")
@click.argument("a")
@click.argument("b")
@options.store
@options.run_profile
@click.option("--out", type=options.FOLDER, help="Also write it here, with the images that changed most.")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Compare two evaluations of the same images: A − B with its 95% interval, overall and by class.

    Each is a run, with all its seeds, or a folder from `score --out` or `evaluate --out`.
    """
    comparison = segrepro.compare(**arguments)
    options.show(as_json, lambda: comparison, comparison.describe)
