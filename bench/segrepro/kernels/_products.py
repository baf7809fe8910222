"""The matrix product inside the convolution kernels, on operands that the caller has packed.

Packed operands are arrays of lines, each one lanes' worth and one cache line. A few rows of the result
stay in registers for the whole of the sum, and each element is summed in order whatever its row.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from segrepro.kernels._lanes import LANES, _element, _multiply_add, _read, _splat, _write, subroutine

CHUNK = 128
"""Values in a row of the left operand. A longer sum is taken a chunk at a time."""
CHUNK_LINES = CHUNK // LANES

_MANY_ROWS, _FEW_ROWS = (16, 8) if binding.get_host_cpu_features().get("avx512f") else (6, 4)
"""As many as the registers hold, and as few as keep the multipliers busy."""
SPARE_ROWS = 8
"""`multiply` may read and write this many rows past the last."""


def _prefetch(builder: Any, address: Any) -> None:
    byte, number = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, byte), number(0), number(3), number(1)])


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to fetch `array[index]` into the cache. The index may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch(builder, _element(context, builder, signature.args, args))

    return types.void(array, index), emit


def _row_product(rows: int, row_step: int, term_step: int) -> Any:
    """An intrinsic for `rows` lines of a product. The steps are through the left operand, in values."""

    @intrinsic
    def product(
        typing: Any, left: Any, at: Any, right: Any, start: Any, sums: Any, first: Any, terms: Any, adds: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            left, right, sums = (_element(context, builder, signature.args[i:], args[i:]) for i in (0, 2, 4))
            whole = args[6].type

            def after(address: Any, count: Any, step: int) -> Any:
                return builder.gep(address, [builder.mul(count, whole(step))])

            lines = [after(sums, whole(row), LANES) for row in range(rows)]
            zero = _splat(builder, ir.FloatType()(0))
            totals = [cgutils.alloca_once_value(builder, zero) for _ in lines]
            with builder.if_then(args[7]):
                for total, line in zip(totals, lines, strict=True):
                    builder.store(_read(builder, line), total)
            # The left operand is too large for the nearest caches, and is read from end to end.
            ahead, pace = (2 * rows * row_step, rows) if term_step == 1 else (64 * LANES, LANES)
            with cgutils.for_range(builder, args[6]) as loop:
                _prefetch(builder, after(after(left, whole(ahead), 1), loop.index, pace))
                line = _read(builder, after(right, loop.index, LANES))
                column = after(left, loop.index, term_step)
                for row, total in enumerate(totals):
                    factor = _splat(builder, builder.load(after(column, whole(row), row_step)))
                    builder.store(_multiply_add(builder, factor, line, builder.load(total)), total)
            for total, line in zip(totals, lines, strict=True):
                _write(builder, line, builder.load(total))

        return types.void(left, at, right, start, sums, first, types.intp, types.boolean), emit

    return product


_many_rows, _few_rows = (_row_product(rows, CHUNK, 1) for rows in (_MANY_ROWS, _FEW_ROWS))
_many_columns, _few_columns = (_row_product(rows, 1, LANES) for rows in (_MANY_ROWS, _FEW_ROWS))


@subroutine
def multiply(
    left: np.ndarray,
    left_line: int,
    right: np.ndarray,
    right_line: int,
    sums: np.ndarray,
    sum_line: int,
    rows: int,
    terms: int,
    adds: bool,
) -> None:
    """(rows, CHUNK) values times (terms, LANES), into `rows` lines of `sums` or, with `adds`, onto them."""
    for row in range(0, rows, _MANY_ROWS):
        at, first = (left_line + row * CHUNK_LINES, 0), (sum_line + row, 0)
        if rows - row > _FEW_ROWS:
            _many_rows(left, at, right, (right_line, 0), sums, first, terms, adds)
        else:
            _few_rows(left, at, right, (right_line, 0), sums, first, terms, adds)


@subroutine
def multiply_transposed(
    left: np.ndarray,
    left_line: int,
    right: np.ndarray,
    right_line: int,
    sums: np.ndarray,
    sum_line: int,
    terms: int,
) -> None:
    """The transpose of (terms, LANES) values times (terms, LANES), into LANES lines of `sums`."""
    for row in range(0, LANES, _MANY_ROWS):
        at, first = (left_line, row), (sum_line + row, 0)
        if LANES - row > _FEW_ROWS:
            _many_columns(left, at, right, (right_line, 0), sums, first, terms, False)
        else:
            _few_columns(left, at, right, (right_line, 0), sums, first, terms, False)
