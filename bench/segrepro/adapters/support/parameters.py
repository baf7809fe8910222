"""Checks the values of an adapter's parameters against its own annotations."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, ValidationError, validate_call

from segrepro.errors import InputError

Function = TypeVar("Function", bound=Callable[..., None])


def checked(constructor: Function) -> Function:
    """Make a bad value from a definition or `--set` an InputError that names the parameter."""
    validating = validate_call(config=ConfigDict(allow_inf_nan=False, defer_build=True))(constructor)

    @wraps(constructor)
    def construct(*arguments: Any, **parameters: Any) -> None:
        try:
            validating(*arguments, **parameters)
        except ValidationError as error:
            name = error.errors()[0]["loc"][0]
            faults = [fault for fault in error.errors() if fault["loc"][0] == name]
            needs = ", or ".join(fault["msg"].removeprefix("Input ") for fault in faults)
            raise InputError(
                f"The model's parameter {name} is {faults[0]['input']!r}, but {needs}."
            ) from None

    return cast(Function, construct)
