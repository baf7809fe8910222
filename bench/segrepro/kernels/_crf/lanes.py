"""A SIMD vector of float32 for numba, which LLVM lowers to whatever the processor has.

Numba's own vectoriser gives up on loops as short as a list of classes. Arrays are addressed here as rows of
WIDTH floats, must be C-contiguous, and are not bounds-checked.

Numba's cache watches only the file that defines a function: after an edit here, delete the `.nbi` files.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
# exp() is 0 below this, which keeps later products clear of denormal numbers: they are very slow.
LEAST_EXPONENT = -60.0

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
_ROW_BYTES = 4 * WIDTH


def zeros(*shape: int) -> np.ndarray:
    """(*shape, WIDTH) float32, placed so that no row straddles two cache lines."""
    size = math.prod(shape) * _ROW_BYTES
    memory = np.zeros(size + _ROW_BYTES, np.uint8)
    start = -memory.ctypes.data % _ROW_BYTES
    return memory[start : start + size].view(np.float32).reshape(*shape, WIDTH)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"Lanes{WIDTH}")


_LANES = Lanes()


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, _FLOATS.as_pointer()), [row])


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _INTEGERS(order))


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right, flags=["contract"])


def _subtract(builder: Any, left: Any, right: Any) -> Any:
    return builder.fsub(left, right, flags=["contract"])


def _multiply(builder: Any, left: Any, right: Any) -> Any:
    return builder.fmul(left, right, flags=["contract"])


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _define(function: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: lambda left, right: _LANES if left == right == _LANES else None)
    lower_builtin(function, Lanes, Lanes)(lambda _context, builder, _signature, pair: emit(builder, *pair))


_define(operator.add, _add)
_define(operator.sub, _subtract)
_define(operator.mul, _multiply)


@intrinsic
def load(_typing: Any, array: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4, typ=_FLOATS)

    return _LANES(array, row), emit


@intrinsic
def store(_typing: Any, array: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, row, vector), emit


@intrinsic
def spread(_typing: Any, number: Any) -> Any:
    """The number in every lane."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], cgutils.int32_t(0))
        return _shuffle(builder, first, [0] * WIDTH)

    return _LANES(types.float32), emit


@intrinsic
def maximum(_typing: Any, left: Any, right: Any) -> Any:
    return _LANES(left, right), lambda _context, builder, _signature, pair: _larger(builder, *pair)


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (vector,) = arguments
        for level in reversed(range(WIDTH.bit_length() - 1)):
            partners = [lane ^ (1 << level) for lane in range(WIDTH)]
            vector = combine(builder, vector, _shuffle(builder, vector, partners))
        return builder.extract_element(vector, cgutils.int32_t(0))

    return emit


@intrinsic
def largest(_typing: Any, vector: Any) -> Any:
    return types.float32(vector), _reduction(_larger)


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    return types.float32(vector), _reduction(_add)


@intrinsic
def exp(_typing: Any, vector: Any) -> Any:
    """e to a power of at most 0, as 2^n times a short series for the rest."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        def constant(value: float) -> Any:
            return _FLOATS([value] * WIDTH)

        power = _larger(builder, arguments[0], constant(LEAST_EXPONENT))
        # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the lowest bits with float32's bias.
        rounder = constant(1.5 * 2**23 + 127)
        shifted = _add(builder, _multiply(builder, power, constant(math.log2(math.e))), rounder)
        whole = builder.fsub(shifted, rounder)
        rest = _subtract(builder, power, _multiply(builder, whole, constant(math.log(2))))
        series = constant(1 / math.factorial(6))
        for term in reversed(range(6)):
            series = _add(builder, _multiply(builder, series, rest), constant(1 / math.factorial(term)))
        scale = builder.shl(builder.bitcast(shifted, _INTEGERS), _INTEGERS([23] * WIDTH))
        result = builder.fmul(series, builder.bitcast(scale, _FLOATS))
        return builder.select(builder.fcmp_ordered(">", power, constant(LEAST_EXPONENT)), result, constant(0))

    return _LANES(vector), emit
