"""Check what the back ends may assume of a lowered module.

- It has one function, `@main`, from ranked tensors to ranked tensors, and besides only outlined ops to call.
- Its ops come from func, arith, math, tensor, linalg and scf, with `cf.assert` and `affine.apply`.
- Its values are scalars and ranked tensors of `i1`, `i8` to `i64`, `index`, `f16`, `bf16`, `f32` and `f64`.
- A generic marked `quantir.contraction` reduces into a `linalg.fill`, and its body ends in `acc + a * b`.
- `quantir.unrolled` on a generic lists loops whose iterations share work. A back end may ignore it.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import func

from quantir.dialects.outlined import is_outlined
from quantir.errors import CompilerError
from quantir.ir.locations import describe, node_name
from quantir.ir.traversal import ENTRY, name_of, producer, terminator, walk
from quantir.ir.types import is_float, shape_of, spelling_of
from quantir.passes.lowering import CONTRACTION
from quantir.passes.options import PipelineOptions
from quantir.runtime.program import Contraction

_DIALECTS = frozenset({"arith", "math", "tensor", "linalg", "scf"})
_OPS = frozenset({"builtin.module", "func.func", "func.call", "func.return", "cf.assert", "affine.apply"})
_ELEMENTS = frozenset({"i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64"})
_MOST_LISTED = 10


def is_allowed_op(name: str) -> bool:
    return name in _OPS or name.partition(".")[0] in _DIALECTS


def is_allowed_type(type_: ir.Type) -> bool:
    return spelling_of(type_.element_type if isinstance(type_, ir.RankedTensorType) else type_) in _ELEMENTS


def is_graph_or_lowered(op: ir.OpView) -> bool:
    """Whether an op may be left once another dialect has been lowered."""
    is_known = is_allowed_op(name_of(op)) or name_of(op).startswith("quantir.")
    return is_known and all(map(is_allowed_type, op.results.types))


def _is_contraction(op: ir.OpView) -> bool:
    if (
        name_of(op) != "linalg.generic"
        or len(op.results) != 1
        or producer(op.outputs[0], "linalg.fill") is None
    ):
        return False
    total = producer(terminator(op).operands[0], "arith.addi", "arith.addf")
    *_, accumulator = op.regions[0].blocks[0].arguments
    return (
        total is not None
        and accumulator in list(total.operands)
        and any(producer(term, "arith.muli", "arith.mulf") is not None for term in total.operands)
    )


def _violations(module: ir.Module) -> Iterator[str]:
    ops = walk(module)
    functions = [op for op in ops if isinstance(op, func.FuncOp)]
    if [function.sym_name.value for function in functions if not is_outlined(function)] != [ENTRY]:
        yield f"the module must hold one function, @{ENTRY}"
    for function in functions:
        for type_ in (*function.type.inputs, *function.type.results):
            if not (isinstance(type_, ir.RankedTensorType) and is_allowed_type(type_)):
                yield f"a function may not take or return {type_}"
    for op in ops:
        name = name_of(op)
        if not is_allowed_op(name):
            yield f"{name} is left, from {describe(op.location)}"
        elif not all(map(is_allowed_type, op.results.types)):
            yield f"{name} makes {op.results[0].type}, from {describe(op.location)}"
        elif CONTRACTION in op.attributes and not _is_contraction(op):
            yield f"{name} is marked as a contraction but is none, from {describe(op.location)}"


def contractions_of(module: ir.Module, kernel: str) -> tuple[Contraction, ...]:
    """The rows of a report, for a back end that runs each matmul and convolution as the module says it."""
    found = []
    for op in walk(module, "linalg.generic"):
        if CONTRACTION in op.attributes:
            note, sums = op.attributes[CONTRACTION], op.results[0]
            shape = "x".join(str(size or "?") for size in shape_of(sums))
            row = (
                node_name(op.location),
                note["op"].value,
                shape,
                not is_float(sums),
                kernel,
                note["why"].value,
            )
            found.append(Contraction(*row))
    return tuple(found)


def check_contract(module: ir.Module, options: PipelineOptions) -> None:
    """Refuse a module that a back end could not take."""
    if violations := list(_violations(module)):
        raise CompilerError("the back-end contract is broken:\n  " + "\n  ".join(violations[:_MOST_LISTED]))
