"""`segrepro score`."""

from pathlib import Path
from typing import get_args

import click

from segrepro.cli import options
from segrepro.protocols import Average


def _parse_void(_ctx: click.Context, _param: click.Parameter, text: str) -> int | None:
    try:
        return None if text.strip().lower() == "none" else int(text)
    except ValueError:
        raise click.BadParameter(f'"{text}" is neither a whole number nor none.') from None


def _parse_map(_ctx: click.Context, _param: click.Parameter, pairs: tuple[str, ...]) -> dict[int, int]:
    mapping: dict[int, int] = {}
    for pair in (pair for given in pairs for pair in given.split(",")):
        try:
            source, target = map(int, pair.split("="))
        except ValueError:
            raise click.BadParameter(f'"{pair}" is not FROM=TO with two ids, such as 255=1.') from None
        if mapping.setdefault(source, target) != target:
            raise click.BadParameter(f"{source} is mapped to both {mapping[source]} and {target}. Keep one.")
    return mapping


@click.command("score")
@click.argument("predictions", metavar="PRED", type=options.FOLDER)
@click.argument("truths", metavar="[TRUTH]", type=options.FOLDER, required=False)
@click.option("--classes", metavar="N_OR_FILE", help="How many classes, or a class list or label map.")
@click.option(
    "--void",
    metavar="V",
    default="255",
    show_default=True,
    callback=_parse_void,
    help="The id of unlabelled pixels, or none.",
)
@click.option(
    "--map",
    "mapping",
    multiple=True,
    metavar="FROM=TO",
    callback=_parse_map,
    help="Renumber an id on both sides, before void is picked out. Repeatable.",
)
@click.option("--shift", type=int, default=0, metavar="N", help="Add N to the predicted ids.")
@click.option(
    "--average",
    type=click.Choice(get_args(Average)),
    help="Average the classes that are true or predicted, those that are true, or all.  "
    "[default: union, or the dataset's rule]",
)
@click.option("--dataset", metavar="D", help="Take the truth from a catalog name, a TOML file or a folder.")
@click.option("--split", metavar="S", help="train, val or test.  [default: the dataset's reported split]")
@click.option(
    "--allow-partial", is_flag=True, help="Score the images that have both a prediction and a truth."
)
@options.data
@options.catalog
@click.option("--out", type=options.FOLDER, help="Write the details here, in a form that `compare` takes.")
@options.as_json
@click.pass_context
def command(
    ctx: click.Context,
    predictions: Path,
    truths: Path | None,
    classes: str | None,
    void: int | None,
    mapping: dict[int, int],
    shift: int,
    average: Average | None,
    dataset: str | None,
    split: str | None,
    allow_partial: bool,
    data: Path | None,
    catalogs: tuple[Path, ...],
    out: Path | None,
    as_json: bool,
) -> None:
    """Score a folder of masks against another folder, or under a dataset's protocol.

    \b
      segrepro score PRED TRUTH --classes 21
      segrepro score PRED --dataset voc2012 --split val --data DIR

    Masks are paired by their path under each folder, whatever their extension.
    """
    from segrepro.progress import say
    from segrepro.scoring import folders
    from segrepro.scoring import result as summary

    void_given = ctx.get_parameter_source("void") != click.core.ParameterSource.DEFAULT
    if out:
        folders.refuse_output_among_masks(out, [predictions, truths] if truths else [predictions])
    if dataset:
        if truths or classes or void_given or mapping:
            raise click.UsageError(
                "--dataset gives the truth and its ids: drop TRUTH, --classes, --void and --map."
            )
        from segrepro.catalog.catalog import Catalog
        from segrepro.readers.dataset import open_dataset

        opened = open_dataset(Catalog(catalogs).dataset(dataset), data, allow_partial=allow_partial)
        evaluation = folders.score_split(predictions, opened, split, average, shift, allow_partial)
    elif truths and classes and not split:
        rules = folders.folder_rules(classes, void, void_given, mapping, shift)
        evaluation = folders.score_folders(predictions, truths, rules, average or "union", allow_partial)
    else:
        raise click.UsageError("Give either TRUTH and --classes, or --dataset and --split.")

    if out:
        from segrepro.reporting.scores.details import write_details

        evaluation.save(out)
        write_details(evaluation, out)
        say(f"Wrote {out / 'details.md'}")
    if as_json:
        facts = summary.summary(evaluation)
        options.print_json(facts)
        for hint in facts["hints"]:
            say(f"Hint: {hint}")
    else:
        click.echo(summary.describe(evaluation))
