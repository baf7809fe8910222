"""The fields that the gate reads from each command's output. One record serves its JSON and its CSV."""

import json
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo

from segrepro.store.results import Protocol, Record


def _plain_number(value: Any, info: ValidationInfo) -> Any:
    """A spreadsheet may write decimal commas. The context collects the marks that the file has used."""
    if not isinstance(value, str):
        return value
    marks = [each for each in value if each in ".,"]
    if len(marks) > 1:
        raise ValueError("save numbers without thousands separators")
    if info.context is not None:
        info.context.update(marks)
        if len(info.context) > 1:
            raise ValueError("save numbers with one decimal mark, and no thousands separators")
    try:
        return Decimal(value.lower().replace("−", "-").replace(",", ".").replace("snan", "nan"))
    except InvalidOperation:
        raise ValueError("it is not a plain number, such as 41.2") from None


def _json_cell(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("it is cut short, as spreadsheets do to long cells: use profile.json") from None


_NUMBER, _JSON = BeforeValidator(_plain_number), BeforeValidator(_json_cell)
_CASELESS = BeforeValidator(lambda value: value.casefold() if isinstance(value, str) else value)
_LISTED = BeforeValidator(lambda text: str(text).replace("|", " ").split())

Printed = Annotated[Decimal, Field(allow_inf_nan=True), _NUMBER]
"""A number with the digits that the file shows, which tell how it was rounded."""
_Status = Literal["measured", "stand-in", "quoted", "missing", "failed", "awaiting-server"]
_Count = Annotated[PositiveInt, _NUMBER]
_Amount = Annotated[float, Field(ge=0, lt=1e18)]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class CellRecord(Record):
    """A line of results.csv."""

    paper: str
    table: str
    dataset: str = ""
    row: str
    column: str
    status: Annotated[_Status, _CASELESS]
    measured: Annotated[Printed | Literal["not reached"] | None, _CASELESS] = None
    note: str = ""
    profile: str = ""
    protocol: str = ""
    device: str = ""
    arithmetic: str = ""
    run: str = ""
    weights: Annotated[tuple[str, ...], _LISTED] = ()
    seeds: _Count = 1
    seed_sd: Annotated[_Amount, _NUMBER] | None = None
    seed_values: Annotated[tuple[_Amount, ...], _LISTED] = ()


class ScoresRecord(Record):
    """What `score` and `evaluate` print with --json."""

    protocol: Protocol
    pacc: float | None = None
    macc: float | None = None
    miou: float | None = None
    fwiou: float | None = None
    mdice: float | None = None
    boundary_iou: float | None = None
    hd95: float | None = None
    device: str = ""
    precision: str = ""
    weights: Annotated[tuple[str, ...], _LISTED] = ()


class ProfileRecord(Record):
    """A row of profile.json or profile.csv."""

    model: str
    batch_size: _Count | None = None
    size: str = ""
    precision: str = ""
    mode: str = ""
    path: str = ""
    device: str = ""
    status: str = "ok"
    classes: _Count | None = None
    profile: str = ""
    parameters: Printed | None = None
    size_mib: Printed | None = None
    gflops: Printed | None = None
    latency_ms: Printed | None = None
    forward_images_per_second: Printed | None = None
    file_to_mask_images_per_second: Printed | None = None
    train_images_per_second: Printed | None = None
    samples: Annotated[dict[str, tuple[_Amount, ...]], _JSON] = {}
    mean_seconds: Annotated[dict[str, _Seconds], _JSON] = {}
    rounds: Annotated[dict[str, tuple[_Seconds, ...]], _JSON] = {}
    reference: Annotated[dict[str, tuple[_Seconds, ...]], _JSON] = {}
