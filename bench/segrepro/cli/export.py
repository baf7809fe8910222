"""`segrepro export`."""

from pathlib import Path
from typing import Any

import click

import segrepro
from segrepro.cli import options


@click.command("export")
@click.argument("model", metavar="MODEL_OR_RUN")
@click.option(
    "--to", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@click.option("--size", type=(int, int), metavar="HEIGHT WIDTH", help="Take images of this size alone.")
@options.profile
@options.store
@options.settings
@options.catalog
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Write a model as a file that works without segrepro.

    FILE.onnx and FILE.pt2 take (N, 3, H, W) float RGB from 0 to 1, give logits at that size, and hold the
    class names. FILE.safetensors is the network's own state dict.
    """
    path = segrepro.export(**arguments)
    options.show(as_json, lambda: {"file": path}, lambda: str(path))
