"""Sixteen float32 values as one numba value.

LLVM's own vectoriser leaves loops as short as a class list mostly scalar. These operations are vector
instructions from the start, and LLVM splits them to fit whatever registers the processor has. Lanes
support + - * and comparisons with other lanes; a comparison gives a mask, which supports & and |.

Nothing here checks bounds. numba notices edits only to a cached kernel's own file, so delete
`__pycache__` after changing a function that kernels in other files call.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
Lanes = Any

# Kernels allocate nothing, and compile sooner without numba's reference counting.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
subroutine = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_BOOLEANS = ir.VectorType(ir.IntType(1), LANES)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache the result if any folder can be written."""
    compiled = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # as in a container whose user has no home
        compiled.enable_caching()
    return compiled


class _LanesType(types.Type):
    pass


class _MaskType(types.Type):
    pass


_lanes, _mask = _LanesType("lanes"), _MaskType("lane_mask")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BOOLEANS))


def padded(count: int) -> int:
    """The least whole number of lanes' worth that holds `count`."""
    return -(-count // LANES) * LANES


def scratch(rows: int, columns: int) -> np.ndarray:
    """Uninitialised float32 rows of whole lanes, aligned to cache lines. A load may start at any element."""
    size = rows * padded(columns)
    memory = np.empty(size + 2 * LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + size].reshape(rows, padded(columns))


def _define(operation: Any, operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    type_callable(operation)(lambda context: lambda a, b: result if a == b == operand else None)
    lower_builtin(operation, type(operand), type(operand))(lambda _, builder, __, args: emit(builder, *args))


_define(operator.add, _lanes, _lanes, ir.IRBuilder.fadd)
_define(operator.iadd, _lanes, _lanes, ir.IRBuilder.fadd)
_define(operator.sub, _lanes, _lanes, ir.IRBuilder.fsub)
_define(operator.mul, _lanes, _lanes, ir.IRBuilder.fmul)
_define(operator.lt, _lanes, _mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.ge, _lanes, _mask, lambda builder, a, b: builder.fcmp_ordered(">=", a, b))
_define(operator.eq, _lanes, _mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_define(operator.ne, _lanes, _mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))
_define(operator.and_, _mask, _mask, ir.IRBuilder.and_)
_define(operator.or_, _mask, _mask, ir.IRBuilder.or_)


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, for code that needs only the builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _constant(value: float, kind: Any = _FLOATS) -> Any:
    return ir.Constant(kind, [value] * LANES)


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTEGERS, order))


def _splat(builder: Any, number: Any) -> Any:
    single = builder.insert_element(_constant(0), number, ir.IntType(32)(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [a, b, c])


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _first(builder: Any, values: Any) -> Any:
    return builder.extract_element(values, ir.IntType(32)(0))


def _fold(builder: Any, values: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        partners = _shuffle(builder, values, values, [lane ^ step for lane in range(LANES)])
        values = combine(builder, values, partners)
    return _first(builder, values)


def _element(context: Any, builder: Any, kinds: Any, args: Any) -> Any:
    """The address of `array[index]`, given those two as the first arguments."""
    array = context.make_array(kinds[0])(context, builder, args[0])
    if isinstance(kinds[1], types.BaseTuple):
        parts = list(zip(cgutils.unpack_tuple(builder, args[1]), kinds[1], strict=True))
    else:
        parts = [(args[1], kinds[1])]
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    return cgutils.get_item_pointer(context, builder, kinds[0], array, index)


def _read(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=1)


def _write(builder: Any, address: Any, values: Any) -> None:
    builder.store(values, builder.bitcast(address, values.type.as_pointer()), align=1)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The float32 values from `array[index]` onwards."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(builder, _element(context, builder, signature.args, args))

    return (_lanes(array, index), emit) if array.dtype == types.float32 else None


@intrinsic
def store(typing: Any, array: Any, index: Any, values: Any) -> Any:
    """Write from `array[index]` onwards, into a float32 or an integer array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        written = args[2]
        if array.dtype != types.float32:
            written = builder.fptosi(written, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        _write(builder, _element(context, builder, signature.args, args), written)

    return types.void(array, index, _lanes), emit


@intrinsic
def transpose(typing: Any, source: Any, start: Any, step: Any, count: Any, target: Any, corner: Any) -> Any:
    """Turn `count` runs of an array, `step` values apart, into the columns of a square of a 2-D array.

    The last run fills any columns that are left.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        origin = _element(context, builder, signature.args, args)
        whole = args[2].type
        last = builder.sub(args[3], whole(1))
        corner = _element(context, builder, signature.args[4:], args[4:])
        width = builder.extract_value(context.make_array(target)(context, builder, args[4]).shape, 1)
        quad = ir.VectorType(ir.FloatType(), 4).as_pointer()

        def shuffle(a: Any, b: Any, order: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), 8), order))

        def four(run: int, offset: int) -> Any:
            index = builder.select(builder.icmp_signed("<", whole(run), last), whole(run), last)
            address = builder.gep(origin, [builder.add(builder.mul(index, args[2]), whole(offset))])
            return builder.load(builder.bitcast(address, quad), align=1)

        # Squares of 4×4, two side by side: shuffles within 128 bits are the only cheap ones on AVX2.
        for column, row in product(range(0, LANES, 8), range(0, LANES, 4)):
            runs = range(column, column + 4)
            rows = [shuffle(four(run, row), four(run + 4, row), list(range(8))) for run in runs]
            for _ in range(2):
                rows = [
                    shuffle(rows[i], rows[i + 2], [lane + side for lane in (0, 8, 1, 9, 4, 12, 5, 13)])
                    for i in range(2)
                    for side in (0, 2)
                ]
            for i, values in enumerate(rows):
                offset = builder.add(builder.mul(whole(row + i), width), whole(column))
                _write(builder, builder.gep(corner, [offset]), values)

    return types.void(source, start, types.intp, types.intp, target, corner), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """One number in every lane."""
    return _instruction(_lanes(types.float32), _splat)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return _instruction(_lanes(), lambda builder: ir.Constant(_FLOATS, list(range(LANES))))


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _instruction(_lanes(_lanes, _lanes, _lanes), _multiply_add)


@intrinsic
def mix(typing: Any, a: Any, b: Any, share: Any) -> Any:
    """(1 − share) a + share b. Rounded this way, raising a or b never lowers the result."""

    def emit(builder: Any, a: Any, b: Any, share: Any) -> Any:
        return _multiply_add(builder, a, builder.fsub(_constant(1), share), builder.fmul(b, share))

    return _instruction(_lanes(_lanes, _lanes, _lanes), emit)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """`a` where either is NaN."""
    return _instruction(_lanes(_lanes, _lanes), _maximum)


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    return _instruction(_lanes(_mask, _lanes, _lanes), ir.IRBuilder.select)


@intrinsic
def first(typing: Any, values: Any) -> Any:
    return _instruction(types.float32(_lanes), _first)


@intrinsic
def largest(typing: Any, values: Any) -> Any:
    return _instruction(types.float32(_lanes), lambda builder, values: _fold(builder, values, _maximum))


@intrinsic
def total(typing: Any, values: Any) -> Any:
    return _instruction(types.float32(_lanes), lambda builder, x: _fold(builder, x, ir.IRBuilder.fadd))


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """A mask as an integer, lane 0 lowest."""

    def emit(builder: Any, mask: Any) -> Any:
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

    return _instruction(types.int64(_mask), emit)


@intrinsic
def lowest_bit(typing: Any, number: Any) -> Any:
    return _instruction(types.int64(types.int64), lambda builder, x: builder.cttz(x, cgutils.false_bit))


@intrinsic
def exp2(typing: Any, power: Any) -> Any:
    """2 ** power to within three float32 steps, for powers up to 127.

    Below −72 the result is 0, which keeps later products clear of slow subnormal numbers.
    """

    def emit(builder: Any, power: Any) -> Any:
        # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the low bits with the exponent's bias.
        rounder = _constant(1.5 * 2**23 + 127)
        rounded = builder.fadd(power, rounder)
        fraction = builder.fsub(power, builder.fsub(rounded, rounder))
        whole = builder.shl(builder.bitcast(rounded, _INTEGERS), _constant(23, _INTEGERS))
        series, *terms = (_constant(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
        for term in terms:
            series = _multiply_add(builder, series, fraction, term)
        result = builder.fmul(series, builder.bitcast(whole, _FLOATS))
        return builder.select(builder.fcmp_ordered("<", power, _constant(-72)), _constant(0), result)

    return _instruction(_lanes(_lanes), emit)
