"""`segrepro runs`."""

from dataclasses import asdict
from pathlib import Path

import click

from segrepro.cli import options


@click.group("runs")
def command() -> None:
    """List, show, clean, export and import finished work."""


@command.command("list")
@options.store
@options.catalog
@options.as_json
def list_command(store: Path, catalogs: tuple[Path, ...], as_json: bool) -> None:
    """Show each run, its state and its size on disk."""
    from segrepro.catalog.catalog import Catalog
    from segrepro.store.store import Store
    from segrepro.workflows.runs.listing import describe_runs, list_runs

    runs = list_runs(Catalog(catalogs), Store(store))
    options.show(as_json, lambda: runs, lambda: describe_runs(runs))


@command.command()
@click.argument("run")
@options.store
@options.run_profile
@options.catalog
@options.as_json
def show(run: str, store: Path, profile: str | None, catalogs: tuple[Path, ...], as_json: bool) -> None:
    """Show one run and its jobs. RUN is a name from `runs list`, or the start of a job's key."""
    from segrepro.catalog.catalog import Catalog
    from segrepro.store.runs import existing_store, find_run
    from segrepro.workflows.runs.listing import describe_run, show_run

    facts = show_run(Catalog(catalogs), find_run(existing_store(store), run, profile))
    options.show(as_json, lambda: facts, lambda: describe_run(facts))


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="RUN...")
@options.store
@options.run_profile
def forget(names: tuple[str, ...], store: Path, profile: str | None) -> None:
    """Remove runs' names. Their jobs stay until `runs clean --unreferenced`."""
    from segrepro.store import runs

    for run in [runs.find_run(runs.existing_store(store), name, profile) for name in names]:
        runs.forget(run)
        click.echo(f"Forgot {run.name}.")


@command.command()
@options.store
@click.option("--unreferenced", is_flag=True, help="Also the jobs that no run needs, even finished ones.")
@click.option("--yes", is_flag=True, help="Delete. Without it, only show what would go.")
@options.as_json
def clean(store: Path, unreferenced: bool, yes: bool, as_json: bool) -> None:
    """Delete caches, partial files and what failed jobs left."""
    from segrepro.workflows.runs import cleaning

    found = cleaning.clean(store, unreferenced, yes)
    options.show(
        as_json,
        lambda: {"deleted": yes, "items": [asdict(leftover) for leftover in found]},
        lambda: cleaning.describe_cleaning(found, yes),
    )


@command.command()
@click.argument("names", nargs=-1, metavar="[RUN|TARGET]...")
@click.option("--to", required=True, type=click.Path(path_type=Path), help="A new folder, or a .zip file.")
@click.option("--weights", is_flag=True, help="Include the trained weights.")
@options.store
@options.run_profile
@options.catalog
@options.as_json
def export(
    names: tuple[str, ...],
    to: Path,
    weights: bool,
    store: Path,
    profile: str | None,
    catalogs: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Write runs for a colleague to import or report on, with no images, logs or local paths.

    The default is every run.
    """
    from segrepro.catalog.catalog import Catalog
    from segrepro.store.runs import existing_store
    from segrepro.workflows.runs import exporting

    exported = exporting.export(Catalog(catalogs), existing_store(store), names, profile, to, weights)
    options.show(as_json, lambda: asdict(exported), lambda: exporting.describe_export(exported))


@command.command("import")
@click.argument("export", type=click.Path(path_type=Path))
@options.store
@options.as_json
def import_command(export: Path, store: Path, as_json: bool) -> None:
    """Add an export's runs to the store. Finished work is never replaced."""
    from segrepro.store.store import Store
    from segrepro.workflows.runs.importing import describe_import, import_runs

    destination = Store(store)
    imported = import_runs(export, destination)
    options.show(as_json, lambda: asdict(imported), lambda: describe_import(imported, destination))
