"""`segrepro data`."""

from dataclasses import asdict
from pathlib import Path

import click

from segrepro.cli import options
from segrepro.errors import InputError


@click.group("data")
def command() -> None:
    """List, check and fetch datasets."""


@command.command("list")
@options.data
@options.catalog
@options.as_json
def list_datasets(data: Path | None, catalogs: tuple[Path, ...], as_json: bool) -> None:
    """Show each dataset, and how much of it is on disk."""
    from segrepro.catalog.catalog import Catalog
    from segrepro.readers.inventory import take_inventory
    from segrepro.readers.summary import describe_inventory

    holdings = take_inventory(Catalog(catalogs), data)
    if as_json:
        options.print_json([asdict(holding) for holding in holdings])
    else:
        click.echo(describe_inventory(holdings))


@command.command()
@click.argument("dataset")
@options.data
@options.catalog
@options.allow_partial
@options.as_json
def check(
    dataset: str, data: Path | None, catalogs: tuple[Path, ...], allow_partial: bool, as_json: bool
) -> None:
    """Find every faulty file in a dataset.

    DATASET is a catalog name, a TOML file or a folder. Also shows class frequencies, images that splits
    share, and rotated photos. Exits 2 if there is a fault.
    """
    from segrepro.catalog.catalog import Catalog
    from segrepro.readers.check import check_dataset
    from segrepro.readers.dataset import open_dataset
    from segrepro.readers.summary import describe_findings

    findings = check_dataset(
        open_dataset(Catalog(catalogs).dataset(dataset), data, allow_partial=allow_partial)
    )
    if as_json:
        options.print_json(asdict(findings))
    else:
        click.echo(describe_findings(findings))
    if findings.faults:
        raise InputError(
            f"{findings.dataset} has faults ({len(findings.faults):,}). The first: {findings.faults[0]}"
        )


@command.command()
@click.argument("dataset")
@click.option("--data", type=options.FOLDER, default="data", show_default=True, help="Where datasets go.")
@click.option(
    "--archive",
    "archives",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file you already have, in place of its download. Repeatable.",
)
@options.catalog
def fetch(dataset: str, data: Path, archives: tuple[Path, ...], catalogs: tuple[Path, ...]) -> None:
    """Download, verify and unpack a dataset, after showing its terms."""
    from segrepro.catalog.catalog import Catalog
    from segrepro.readers.download import fetch as fetch_dataset

    fetch_dataset(Catalog(catalogs).dataset(dataset), data, list(archives))
