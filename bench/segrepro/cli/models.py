"""`segrepro models`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from segrepro.cli import options
from segrepro.errors import SegreproError


@click.group("models")
def command() -> None:
    """List and verify models."""


@command.command("list")
@options.profile
@options.catalog
@options.as_json
def list_command(profile: Any, catalogs: tuple[Path, ...], as_json: bool) -> None:
    """Show the catalog's models. --json adds the parameters that --set changes, in one profile."""
    from segrepro.adapters.support.listing import describe_models, list_models
    from segrepro.catalog.catalog import Catalog

    models = list_models(Catalog(catalogs), profile or "demo")
    options.show(as_json, lambda: models, lambda: describe_models(models))


@command.command("verify")
@click.argument("model")
@click.option("--classes", metavar="N_OR_FILE", help="A count or a class list.  [default: its own, or 21]")
@options.profile
@options.store
@options.settings
@options.catalog
@options.device
@options.as_json
def verify_command(model: str, as_json: bool, **arguments: Any) -> None:
    """Test a model against the adapter contract, on generated images. Exits 1 if a check fails.

    MODEL is a catalog name, a TOML file, or anything that `evaluate` takes. It need not be trained.
    """
    from segrepro.workflows.predict import verify_model

    checks = []
    for check in verify_model(model, **arguments):
        checks.append(check)
        if not as_json:
            click.echo(str(check))
    if as_json:
        options.print_json([asdict(check) for check in checks])
    if failed := [check.name for check in checks if check.status == "FAILED"]:
        raise SegreproError(f"{model} failed {len(failed)} of {len(checks)} checks: {'; '.join(failed)}.")
