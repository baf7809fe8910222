"""`segrepro predict`."""

from pathlib import Path
from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.progress import say


@click.command("predict")
@click.argument("model", metavar="MODEL_OR_RUN")
@click.argument("images", nargs=-1, required=True, metavar="IMAGE...", type=click.Path(path_type=Path))
@click.option("--out", type=options.FOLDER, default="predicted", show_default=True, help="Where files go.")
@click.option("--classes", metavar="N_OR_FILE", help="A count or a class list, if the model has none.")
@click.option("--dataset", metavar="D", help="Write this dataset's own ids and colours, for `score`.")
@options.data
@options.profile
@options.store
@options.settings
@options.catalog
@options.device
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Write a palette mask of class indices, and an overlay, for each image or folder of images.

    Test-time options go through --set: test_scales=[0.75,1,1.25], test_flip=true, window=512, crf=true.
    """
    written = segrepro.predict(**arguments)
    files = [{"mask": mask, "overlay": overlay} for mask, overlay in written]
    options.show(as_json, lambda: files, lambda: "\n".join(str(mask) for mask, _ in written))
    say(f"Wrote {len(written):,} masks and their overlays in {arguments['out']}.")
