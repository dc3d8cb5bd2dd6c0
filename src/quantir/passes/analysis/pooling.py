"""Max pooling, which commutes with any function that keeps the order of its values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.arithmetic import Storage
from quantir.ir import builders
from quantir.ir.traversal import producer
from quantir.ir.types import element_of, shape_of
from quantir.passes.analysis.evaluation import affine_value
from quantir.passes.analysis.movement import Pad, as_movement, mixed_sizes
from quantir.passes.analysis.quantized import code_constant
from quantir.passes.analysis.structured import Structured, loops_in, uniform_value


@dataclass(frozen=True)
class MaxPool:
    """The maximum over windows of `source`, which `pad` may first surround with minus infinity."""

    structured: Structured
    source: ir.Value
    pad: Pad | None

    def on_codes(self, codes: ir.Value, storage: Storage, *, ascending: bool) -> ir.Value:
        """Build the pooling of integer codes whose values rise with them, or else fall."""
        element, structured = element_of(codes), self.structured
        neutral = code_constant(storage.min if ascending else storage.max, element)
        choose = {
            (True, True): arith.maxsi,
            (True, False): arith.maxui,
            (False, True): arith.minsi,
            (False, False): arith.minui,
        }[ascending, storage.signed]
        window = codes if self.pad is None else self.pad.padded(codes, neutral)
        init = builders.filled(builders.sizes(structured.inits[0]), neutral)
        *inputs, output = zip([window, *structured.inputs[1:], init], structured.indices, strict=True)
        reductions = len(structured.reductions)
        return builders.generic(
            inputs,
            [output],
            lambda code, *others: choose(others[-1], code),
            parallel=structured.loop_count - reductions,
            reductions=reductions,
        ).result


def as_max_pool(op: ir.OpView | None) -> MaxPool | None:
    """The pooling that `op` is, provided that no window holds only padding, for no code stands for that."""
    structured = Structured.of(op)
    if structured is None or len(structured.inits) != 1 or not structured.reductions:
        return None
    maximum = producer(structured.yielded[0], "arith.maximumf")
    if maximum is None or {structured.position(x) for x in maximum.operands} != {0, len(structured.inputs)}:
        return None
    parallel_first = structured.reductions[0] + len(structured.reductions) == structured.loop_count
    if not parallel_first or uniform_value(structured.inits[0]) != -np.inf:
        return None
    source = structured.inputs[0]
    pad = as_movement(producer(source, "tensor.pad"))
    pool = MaxPool(structured, source, None)
    if isinstance(pad, Pad) and pad.filler == -np.inf:
        pool = MaxPool(structured, pad.source, pad)
    filled = all(structured.extents[loop] for loop in structured.reductions)
    return (
        pool
        if filled and all(_windows_reach_source(pool, axis) for axis in range(source.type.rank))
        else None
    )


def _windows_reach_source(pool: MaxPool, axis: int) -> bool:
    if pool.pad is None:
        return True
    low, high = (mixed_sizes(pool.pad.op, side)[axis] for side in ("low", "high"))
    if not isinstance(low, int) or not isinstance(high, int):
        return False
    if low == high == 0:
        return True
    structured, size = pool.structured, shape_of(pool.source)[axis]
    index = structured.indices[0][axis]
    taps = [loop for loop in loops_in(index) if loop in structured.reductions]
    steps = [loop for loop in loops_in(index) if loop not in taps]
    if len(taps) != 1 or len(steps) > 1:
        return False
    count = structured.extents[steps[0]] if steps else 1
    counters = [np.zeros((1, 1), np.int64)] * structured.loop_count
    counters[taps[0]] = np.arange(structured.extents[taps[0]] or 0)[None]
    for step in steps:
        counters[step] = np.arange(count or 1)[:, None]
    positions = affine_value(index, counters) - low
    if size is None or count is None:
        # A window without gaps that is wider than either border cannot miss the source.
        return bool((np.diff(positions) == 1).all()) and positions.shape[1] > max(low, high)
    return bool(((positions >= 0) & (positions < size)).any(axis=1).all())


POOLING_OPS = (
    "linalg.generic",
    *(f"linalg.pooling_{layout}_max" for layout in ("ncw", "nwc", "nchw", "nhwc", "ndhwc")),
)
