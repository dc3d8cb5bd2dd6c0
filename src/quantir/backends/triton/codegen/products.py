"""One step of a sum on matrix instructions."""

from __future__ import annotations

from collections.abc import Sequence

from quantir.backends.triton.codegen.emitter import Emitter, Value
from quantir.loops.expr import F32, F64, I8, DType, Expr
from quantir.loops.tensors import Load
from quantir.runtime.triton.targets import TritonTarget


def operand(emit: Emitter, element: Expr, summed: Value, kept: Value, float8: str = "") -> Value:
    """A tile of `element` along the lanes of two loops, which is zero past the end of the `summed` one.

    A tile that is used just as it was loaded can stay in shared memory. A cast would bring it to registers.
    """
    if isinstance(element, Load) and summed.lanes <= emit.value(element.indices[0]).lanes:
        value = emit.load(element, float8)
    else:
        value = emit.masked(emit.value(element), summed.lanes, element.like(0))
        value = emit.let(f"{value.text}.to(tl.{float8}, bitcast=True)", value) if float8 else value
    return emit.broadcast(value, summed.lanes | kept.lanes)


def multiply(
    a: str, b: str, total: str | None, dtype: DType, target: TritonTarget, float8: Sequence[str] = ()
) -> str:
    """`total + a @ b`, for operands of `dtype`.

    Hopper sums float8 products with fewer bits than float32, so each step's sum is added to the total by
    itself. Of float32, NVIDIA's instructions take 11 bits: three products of high and low parts make up the
    rest.
    """
    if float8:
        options = "max_num_imprecise_acc=DEPTH"
    elif dtype == F32:
        options = f"input_precision='{'tf32x3' if target.is_nvidia else 'ieee'}'"
    else:
        options = f"out_dtype=tl.{'int32' if dtype == I8 else 'float64' if dtype == F64 else 'float32'}"
    return f"tl.dot({a}, {b}, {total}, {options})"
