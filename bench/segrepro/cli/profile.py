"""`segrepro profile`."""

from pathlib import Path
from typing import Any

import click

import segrepro
from segrepro.cli import options
from segrepro.errors import SegreproError
from segrepro.progress import say
from segrepro.protocols import MAX_CLASSES

_SHARED = ("profile", "data", "store", "settings", "catalogs", "allow_partial")
_FOR_CURVES = ("target", "tensorboard")


@click.command("profile")
@click.argument("models", nargs=-1, metavar="[MODEL_OR_RUN]...")
@click.option("--all", "everything", is_flag=True, help="Every model in the catalog, as with no argument.")
@click.option("--batch-size", type=click.IntRange(min=1), multiple=True, help="Repeatable.  [default: 1]")
@click.option("--size", multiple=True, metavar="SIDE|HxW", help="Of the images. Repeatable.  [default: 224]")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16", "float16", "int8"]),
    multiple=True,
    help="Repeatable.  [default: auto]",
)
@click.option(
    "--mode",
    type=click.Choice(["eager", "compiled", "stock"]),
    multiple=True,
    help="Stock is eager without the CPU's fast path. Repeatable.  [default: eager]",
)
@click.option(
    "--measure",
    type=click.Choice(["forward", "file_to_mask", "train"]),
    multiple=True,
    help="Time only these; the forward pass is always timed. Repeatable.  [default: all]",
)
@click.option("--seconds", type=float, help="The time budget of each measure in each row.  [default: 0.5]")
@click.option(
    "--patience",
    type=float,
    metavar="SECONDS",
    help="Repeat each measure for this long, and keep its best attempt. With --against, how long to go on "
    "while the timings cannot tell.  [default: 0; 60 with --against]",
)
@click.option("--against", metavar="OLD", help="Time one model in turns with this one, and gate its speed.")
@click.option(
    "--tolerance",
    type=float,
    metavar="PERCENT",
    help="With --against: how much slower it may be.  [default: 10]",
)
@click.option("--baseline", type=click.Path(dir_okay=False, path_type=Path), hidden=True)
@click.option(
    "--classes", type=click.IntRange(1, MAX_CLASSES), help="[default: 21, or the run's or dataset's]"
)
@click.option("--dataset", help="Read this dataset's images.  [default: generated JPEGs]")
@click.option("--workers", type=click.IntRange(min=0), help="Threads that read training data ahead.")
@click.option(
    "--size-only", is_flag=True, help="Count parameters without building weights, and time nothing."
)
@click.option("--trace", is_flag=True, help="Write torch profiler traces to OUT/traces.")
@click.option("--curves", is_flag=True, help="Time nothing: show how fast the stored runs converged.")
@click.option(
    "--target",
    type=float,
    help="With --curves: the held-out score to reach.  [default: the highest that all hold]",
)
@click.option("--tensorboard", type=options.FOLDER, help="With --curves: write TensorBoard events here.")
@options.request
@options.device
@options.out
@options.as_json
def command(
    models: tuple[str, ...],
    everything: bool,
    curves: bool,
    out: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure size, FLOPs, latency, throughput and memory, or with --curves, convergence.

    Takes catalog names, TOML files, stored runs and weights files. A model without weights is timed with
    random ones. Here --profile only picks the networks' form, and defaults to paper: the full width.

    Exit codes with --against: 0 passed; 1 slower or broken; 2 bad input; 3 the timings cannot tell.
    """
    if everything and models:
        raise click.UsageError("Give models or --all, not both.")
    shared = {name: given.pop(name) for name in _SHARED}
    given = {
        key: value for key, value in given.items() if not (value is None or value is False or value == ())
    }
    for key in given.keys() - {"device"}:
        if (key in _FOR_CURVES) != curves:
            relation = "does not go with" if curves else "needs"
            raise click.UsageError(f"--{key.replace('_', '-')} {relation} --curves.")
    if curves:
        _curves(models, given.get("target"), given.get("tensorboard"), out, as_json, shared)
    elif "against" in given:
        _against(models, out, as_json, given | shared)
    else:
        _profile(models, given, out, as_json, shared)


def _against(models: tuple[str, ...], out: Path | None, as_json: bool, given: dict[str, Any]) -> None:
    from segrepro.workflows.against import time_against  # Unlike `segrepro.profile`, it needs no torch here.

    if len(models) != 1:
        raise click.UsageError("Give one model: segrepro profile NEW --against OLD.")
    found = time_against(models[0], given.pop("against"), out=out, **given)
    options.show(as_json, found.as_json, lambda: found)
    raise click.exceptions.Exit(found.exit_code)


def _profile(
    models: tuple[str, ...], given: dict[str, Any], out: Path | None, as_json: bool, shared: dict[str, Any]
) -> None:
    from segrepro.reporting.profile import tables
    from segrepro.workflows.curves import default_folder
    from segrepro.workflows.request import Request

    if not given.get("size_only"):
        out = out or default_folder(Request.parse(**shared), models, "paper")
        given["trace"] = out / "traces" if given.get("trace") else None
    rows: Any = segrepro.profile(models, out=out, keep=True, **given, **shared)
    options.show(as_json, lambda: tables.as_json(rows), lambda: tables.tables(rows))
    if out:
        say(f"Wrote profile.md, profile.csv, profile.json and profile.png in {out}.")
    if failed := [row for row in rows if row.status.startswith("failed")]:
        raise SegreproError(f"{len(failed)} of {len(rows)} rows failed. {failed[0].model} {failed[0].status}")


def _curves(
    runs: tuple[str, ...],
    target: float | None,
    tensorboard: Path | None,
    out: Path | None,
    as_json: bool,
    shared: dict[str, Any],
) -> None:
    from segrepro.reporting.profile.curves import table
    from segrepro.workflows.curves import curves

    found = curves(runs, target=target, tensorboard=tensorboard, out=out, **shared)
    options.show(as_json, lambda: [run.summary(target) for run in found], lambda: table(found, target))
