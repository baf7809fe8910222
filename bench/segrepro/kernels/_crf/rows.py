"""Tables whose rows are one SIMD vector each."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from segrepro.kernels._lanes import LANES, scratch

# The processor cannot foresee which lattice rows come next, so loops ask for them this many steps early.
LOOKAHEAD = 24


def table(*shape: int) -> np.ndarray:
    """Uninitialised (*shape, LANES) float32, aligned to cache lines."""
    return scratch(math.prod(shape), LANES).reshape(*shape, LANES)


@intrinsic
def prefetch(typing: Any, rows: Any, row: Any) -> Any:
    """Start to fetch a row, counted from the table's first. A row past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(rows)(context, builder, args[0]).data
        address = builder.gep(data, [builder.mul(args[1], args[1].type(LANES))])
        flag = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every cache level, as data.
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), flag(0), flag(3), flag(1)])

    return types.void(rows, types.intp), emit
