"""`segrepro score`."""

import warnings
from typing import Any, get_args

import click

from segrepro.cli import options
from segrepro.protocols import Average


def _parse_void(_ctx: click.Context, _param: click.Parameter, text: str | None) -> int | str | None:
    if text is None:
        return "default"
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
@click.option(
    "--classes",
    metavar="N_OR_FILE",
    help="How many classes, a range of ids such as 1-3, or a class list or label map.",
)
@click.option(
    "--void",
    metavar="V",
    callback=_parse_void,
    help="The id of unlabelled pixels, or none.  [default: 255]",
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
    "--prediction-ids",
    metavar="HOW",
    help="How the predictions are numbered: truth, indices (train ids, from 0), or a class list's path.",
)
@click.option("--exclude", multiple=True, metavar="CLASS", help="Count a class, but in no mean. Repeatable.")
@click.option("--threshold", type=float, metavar="T", help="For soft binary masks: the object starts at T.")
@click.option("--palette", type=click.Choice(["indices"]), help="Ignore the colours of palette masks.")
@click.option("--truth-names", metavar="PATTERN", help='Such as "{}_manual1", where {} is the shared part.')
@click.option("--prediction-names", metavar="PATTERN", help='Such as "pred_{}_*".')
@click.option(
    "--average",
    type=click.Choice(get_args(Average)),
    help="Average the classes that are true or predicted, those that are true, or all.  "
    "[default: union, or the dataset's rule]",
)
@click.option("--boundary", is_flag=True, help="Also measure boundary IoU.")
@click.option("--hd95", is_flag=True, help="Also measure the 95th-percentile Hausdorff distance, in pixels.")
@click.option("--images", type=options.FOLDER, help="The photos, for the sheet of worst images in --out.")
@click.option("--dataset", metavar="D", help="Take the truth from a catalog name, a TOML file or a folder.")
@click.option("--split", metavar="S", help="train, val or test.  [default: the dataset's reported split]")
@click.option(
    "--allow-partial", is_flag=True, help="Score the images that have both a prediction and a truth."
)
@options.data
@options.catalog
@click.option("--out", type=options.FOLDER, help="Write the details here, in a form that `compare` takes.")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Score a folder of masks against another folder, or under a dataset's protocol.

    \b
      segrepro score PRED TRUTH --classes 21
      segrepro score PRED --dataset voc2012 --split val --data DIR

    Masks are paired by the part of the name that they share, whatever each side adds.
    """
    from segrepro.progress import say
    from segrepro.workflows.score import ScoreHint, score

    with warnings.catch_warnings(action="ignore", category=ScoreHint):
        scores = score(**arguments)
    if arguments["out"]:
        say(f"Wrote {arguments['out'] / 'details.md'}")
    if as_json:
        options.print_json(scores.as_json())
        for hint in scores.hints:
            say(f"Hint: {hint}")
    else:
        click.echo(scores.describe())
