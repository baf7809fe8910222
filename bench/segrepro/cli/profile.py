from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from segrepro.cli import options
from segrepro.cli.request import with_request
from segrepro.progress import say
from segrepro.protocols import MAX_CLASSES

if TYPE_CHECKING:
    from segrepro.planning.bindings import Request

_FOR_CURVES = ("target", "tensorboard")


@click.command("profile")
@click.argument("models", nargs=-1, metavar="[MODEL_OR_RUN]...")
@click.option("--all", "everything", is_flag=True, help="Every model in the catalog, as with no argument.")
@click.option("--batch-size", type=click.IntRange(min=1), multiple=True, help="Repeatable.  [default: 1]")
@click.option("--size", multiple=True, metavar="SIDE|HxW", help="Of the images. Repeatable.  [default: 224]")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    multiple=True,
    help="Repeatable.  [default: auto]",
)
@click.option(
    "--mode", type=click.Choice(["eager", "compiled"]), multiple=True, help="Repeatable.  [default: eager]"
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
    help="Repeat each measure for this long, and keep its best attempt.  [default: 0]",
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
    "--target", type=float, help="With --curves: the held-out score to reach.  [default: 99% of best]"
)
@click.option("--tensorboard", type=options.FOLDER, help="With --curves: write TensorBoard events here.")
@with_request
@options.device
@options.out
@options.as_json
def command(
    request: "Request",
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
    """
    if everything and models:
        raise click.UsageError("Give models or --all, not both.")
    given = {
        key: value for key, value in given.items() if not (value is None or value is False or value == ())
    }
    for key in given.keys() - {"device"}:
        if (key in _FOR_CURVES) != curves:
            relation = "does not go with" if curves else "needs"
            raise click.UsageError(f"--{key.replace('_', '-')} {relation} --curves.")
    if curves:
        _curves(request, models, given.get("target"), given.get("tensorboard"), out, as_json)
    else:
        _profile(request, models, given, out, as_json)


def _profile(
    request: "Request", models: tuple[str, ...], given: dict[str, Any], out: Path | None, as_json: bool
) -> None:
    from segrepro.catalog.definitions import validated
    from segrepro.errors import SegreproError
    from segrepro.profiling.conditions import Conditions
    from segrepro.reporting.profile import tables as speed
    from segrepro.workflows import profile as profiles

    classes, dataset = given.pop("classes", None), profiles.open_named(request, given.pop("dataset", None))
    if given.pop("size_only", False):
        rows = profiles.sizes(request, models, classes, dataset)
    else:
        out = out or speed.default_folder(request.store, models, request.chosen_profile, profiles.FULL_WIDTH)
        trace = {"trace": out / "traces" if given.get("trace") else None}
        conditions = validated(Conditions, given | trace, "segrepro profile")
        speed.spare_baseline(conditions.baseline, out)
        rows = profiles.profile(request, models, classes, dataset, conditions)
    if as_json:
        options.print_json(speed.as_json(rows))
    else:
        click.echo(speed.tables(rows))
    if out:
        speed.write_profile(rows, request.store, out)
        say(f"Wrote profile.md, profile.csv, profile.json and profile.png in {out}.")
    if failed := [row for row in rows if row.status.startswith("failed")]:
        raise SegreproError(f"{len(failed)} of {len(rows)} rows failed. {failed[0].model} {failed[0].status}")


def _curves(
    request: "Request",
    runs: tuple[str, ...],
    target: float | None,
    tensorboard: Path | None,
    out: Path | None,
    as_json: bool,
) -> None:
    from segrepro.reporting.profile import curves as speed_curves
    from segrepro.reporting.profile import tables as speed
    from segrepro.reporting.profile.tensorboard import write_events

    if target is not None and not 0 < target <= 100:
        raise click.BadParameter(f"{target:g} is not a percentage above 0.", param_hint="--target")
    found = speed_curves.families(request.store, runs)
    names = [run.name for run in found]
    out = out or speed.default_folder(request.store, names, request.chosen_profile, request.profile)
    if as_json:
        options.print_json([run.summary(target) for run in found])
    else:
        click.echo(speed_curves.table(found, target))
    speed_curves.write_curves(found, target, out)
    say(f"Wrote curves.md, curves.csv and curves.png in {out}.")
    if tensorboard:
        write_events(found, tensorboard)
        say(f"Wrote TensorBoard events in {tensorboard}.")
