"""The options that commands share."""

import json
import tomllib
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

FOLDER = click.Path(file_okay=False, path_type=Path)


def _parse_settings(_ctx: click.Context, _param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise click.BadParameter(f'"{pair}" is not KEY=VALUE.')
        settings[key.strip()] = _setting_value(text.strip())
    return settings


def _setting_value(text: str) -> Any:
    """A TOML value, `none`, or else a bare string."""
    if text.lower() in ("none", "true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


_PROFILES = click.Choice(["demo", "quick", "fast", "paper"])

run_profile = click.option("--profile", type=_PROFILES, help="Of a paper's runs, only this profile's.")
profile = click.option(
    "--profile",
    type=_PROFILES,
    help="Which data, networks and recipes.  [default: paper with --data, quick on your own data, else demo]",
)
data = click.option("--data", type=FOLDER, help="The folder that holds the datasets.")
store = click.option(
    "--store", type=FOLDER, default="runs", show_default=True, help="Where finished work is kept."
)
out = click.option("--out", type=FOLDER, help="Where reports go.  [default: reports/PROFILE]")
device = click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N or mps.")
seeds = click.option("--seeds", type=click.IntRange(min=1), default=1, help="Train each run with N seeds.")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_settings,
    help="Change a model parameter, recipe field or evaluation option. Repeatable.",
)
catalog = click.option(
    "--catalog",
    "catalogs",
    multiple=True,
    type=FOLDER,
    help="A folder with more models/, datasets/ or reproductions/. Repeatable.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
allow_partial = click.option(
    "--allow-partial", is_flag=True, help="Accept a dataset with files missing, as a labelled subset."
)
fresh = click.option("--fresh", is_flag=True, help="Run again what the store already holds.")
dataset = click.option("--dataset", required=True, help="A catalog name, a TOML file or a folder.")


def combined(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda decorated, add: add(decorated), reversed(decorators), command)


request = combined(profile, data, store, settings, catalog, allow_partial)
targets = combined(
    click.argument("targets", nargs=-1, metavar="[TARGET]..."),
    click.option(
        "--rows", multiple=True, metavar="GLOB", help="Only the rows whose label or run matches. Repeatable."
    ),
)


def show(as_json: bool, value: Callable[[], object], text: Callable[[], object]) -> None:
    """Print a result to stdout. Only the form that was asked for is worked out."""
    if as_json:
        print_json(value())
    else:
        click.echo(text())


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False, default=str))
