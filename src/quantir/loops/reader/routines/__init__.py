"""Reading a call of an outlined op as a routine with a good algorithm, in place of the function's body."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from torch_mlir import ir

from quantir.dialects.outlined import inline_calls, outlined_definition
from quantir.graph import Op
from quantir.graph.attention import Attention
from quantir.graph.bags import EmbeddingBag
from quantir.graph.detection import NonMaxSuppression
from quantir.graph.ordering import ArgScan, PartialArgsort
from quantir.graph.reductions import Argsort, Scan
from quantir.graph.selection import NonZero
from quantir.loops.reader.routines import attention, bags, detection, scans, sorting
from quantir.loops.reader.state import OpReader, Reader
from quantir.loops.tensors import Tensor

Routines = Mapping[type[Op], Callable[..., Tensor]]
"""Each takes the reader, the op's record and its operands, and gives the result."""

_ROUTINES: Routines = {
    ArgScan: scans.arg_scan,
    Argsort: sorting.argsort,
    Attention: attention.attention,
    EmbeddingBag: bags.embedding_bag,
    NonMaxSuppression: detection.non_max_suppression,
    NonZero: scans.nonzero,
    PartialArgsort: sorting.partial_argsort,
    Scan: scans.scan,
}


def _call(routines: Routines, reader: Reader, op: ir.OpView) -> Tensor:
    if reader.nested:
        raise reader.unsupported("a call for each element")
    definition = outlined_definition(op)
    return routines[type(definition)](reader, definition, *reader.all(op.operands))


def call_readers(module: ir.Module, own: Routines) -> dict[str, OpReader]:
    """`own` are the ops that a back end reads in its own way. One with no routine is inlined."""
    routines = {**_ROUTINES, **own}
    if len(module.body.operations) > 1:
        inline_calls(module, kept=routines)
    return {"func.call": partial(_call, routines)}
