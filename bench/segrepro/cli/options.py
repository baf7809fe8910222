"""The options that commands share."""

import json
import tomllib
from pathlib import Path
from typing import Any

import click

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


profile = click.option(
    "--profile",
    type=click.Choice(["demo", "quick", "fast", "paper"]),
    help="Which data, networks and recipes.  [default: demo, or paper with --data]",
)
data = click.option("--data", type=FOLDER, help="The folder that holds the datasets.")
store = click.option(
    "--store", type=FOLDER, default="runs", show_default=True, help="Where finished work is kept."
)
out = click.option("--out", type=FOLDER, help="Where reports go.  [default: reports/PROFILE]")
device = click.option("--device", default="auto", show_default=True, help="cpu, cuda or cuda:N.")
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


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False, default=str))
