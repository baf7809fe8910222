"""`segrepro predict`."""

from pathlib import Path
from typing import Any

import click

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
def command(
    model: str,
    images: tuple[Path, ...],
    out: Path,
    classes: str | None,
    dataset: str | None,
    data: Path | None,
    profile: Any,
    store: Path,
    settings: dict[str, Any],
    catalogs: tuple[Path, ...],
    device: str,
    as_json: bool,
) -> None:
    """Write a palette mask of class indices, and an overlay, for each image or folder of images.

    Test-time options go through --set: test_scales=[0.75,1,1.25], test_flip=true, window=512, crf=true.
    """
    from segrepro.planning.bindings import Request
    from segrepro.workflows.predict import predict

    request = Request(store, catalogs, profile, data, settings)
    written = predict(request, model, images, classes, device, out, dataset)
    if as_json:
        options.print_json([{"mask": mask, "overlay": overlay} for mask, overlay in written])
    else:
        click.echo("\n".join(str(mask) for mask, _ in written))
    say(f"Wrote {len(written):,} masks and their overlays in {out}.")
