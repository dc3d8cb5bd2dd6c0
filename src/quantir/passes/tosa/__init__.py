"""Write a graph in fixed point as TOSA 1.0, op by op and with the same bits.

    %sum   = quantir.int_conv %x, %w, %zx, %zw
    %total = quantir.elementwise "add" %sum, %bias    =>    %total = tosa.conv2d %x, %w, %bias, %zx, %zw
    %codes = quantir.requantize %total, %m, %shift          %codes = tosa.rescale %total, %m, %shift, ...

Unsigned bytes are held less 128, and int64 becomes int32, in the function's type too. TOSA cannot report a
fault, so checks of values, such as that of an index, are dropped. The result is checked by `tosa-validate`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from quantir.dialects import definition_of
from quantir.dialects.emitter import IrBuilder
from quantir.errors import UnsupportedError, naming
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul
from quantir.graph.indexing import OUT_OF_BOUNDS
from quantir.ir.context import run_upstream
from quantir.ir.locations import describe, node_name
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import ENTRY, entry_function, name_of, producer, terminator
from quantir.ir.types import dtype_of, tensor_type
from quantir.passes.analysis.bounds import peak
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.analysis.static import describe_op, record_of, static_ops
from quantir.passes.clean_up import clean_up
from quantir.passes.fold_constants import fold_constants
from quantir.passes.lowering import decompose_ops
from quantir.passes.options import PipelineOptions
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa import elementwise, movement, quantization, windows
from quantir.passes.tosa.tensors import Tensors, narrowed
from quantir.tables import format_names

logger = logging.getLogger(__name__)

CONVERTERS = elementwise.CONVERTERS | movement.CONVERTERS | quantization.CONVERTERS | windows.CONVERTERS

VALIDATE = (
    "tosa-attach-target{specification_version=1.0 level=8k profiles=pro_int,pro_fp "
    "extensions=int16,doubleround},tosa-validate{strict-op-spec-alignment}"
)
"""What a result may use. The float profile is for its two ends."""


@replacement("quantir.select")
def drop_check_of_index(op: ir.OpView) -> list[ir.Value] | Declined:
    g, (_, *branches) = IrBuilder(), op.operands
    for failing, kept in (branches, branches[::-1]):
        if uniform_value(failing) == OUT_OF_BOUNDS:
            return [g.unwrap(g.broadcast(g.wrap(kept), op.output.type.shape))]
    return Declined("it does not make an index fail")


def _needed(ops: Sequence[ir.OpView]) -> list[ir.OpView]:
    """Those that compute the results, without the constants, which are read where they are used."""
    values, found = set(ops[-1].operands), []
    for op in reversed(ops[:-1]):
        if not values.isdisjoint(op.results) and name_of(op) != "arith.constant":
            values.update(x for x in record_of(op)[1] if isinstance(x, ir.Value))
            found.append(op)
    return found[::-1]


def _check_quantized(ops: Sequence[ir.OpView]) -> None:
    records = [(op, definition_of(op)) for op in ops]
    floats = [(op, record) for op, record in records if isinstance(record, Conv | Matmul)]
    if floats and not any(isinstance(record, IntConv | IntMatmul) for _, record in records):
        op, record = floats[0]
        raise UnsupportedError(
            "No matmul or convolution of the model runs on integers, and TOSA is written for integer "
            f"hardware. {describe(op.location)} stays in floats because {record.why}. "
            "Quantize the model statically, to int8."
        )
    if floats:
        names = format_names(node_name(op.location) for op, _ in floats)
        logger.warning(
            "These layers at an end of the model are not quantized, and stay in floats: %s.", names
        )


def _convert(t: Tensors, op: ir.OpView) -> None:
    record, operands = record_of(op)
    with naming(f"{describe_op(op)} cannot be written in TOSA", "."), op.location:
        if type(record) not in CONVERTERS:
            raise UnsupportedError("there is no such op. Cut the model there")
        if dtype_of(op.results[0]) == np.int64 and 2**31 <= peak(t.bounds.of(op.results[0])) < math.inf:
            raise UnsupportedError("its integers may need more than 32 bits")
        t.hold(op.results[0], CONVERTERS[type(record)](t, record, op.results[0], *operands))


def _separate_results(end: ir.OpView) -> None:
    """In a TOSA file, each input and each result is a tensor of its own."""
    results = list(end.operands)
    with ir.InsertionPoint(end):
        for at, x in enumerate(results):
            if x in results[:at] or producer(x) is None:
                end.operands[at] = tosa.apply("identity", x)


def _validate(module: ir.Module) -> None:
    """The target's attribute is not kept, since its syntax differs between versions of MLIR."""
    try:
        run_upstream(module, VALIDATE)
    except ir.MLIRError as error:
        problem = error.error_diagnostics[0]
        raise UnsupportedError(
            f"{describe(problem.location)} cannot be written in TOSA 1.0: {problem.message}"
        ) from error
    del module.operation.attributes["tosa.target_env"]


def convert_to_tosa(module: ir.Module, options: PipelineOptions) -> None:
    static_ops(module, "TOSA")  # For its errors.
    decompose_ops(module, lambda op: type(definition_of(op)) not in CONVERTERS)
    apply_patterns(module, [drop_check_of_index])
    clean_up(module, options)
    fold_constants(module, options)
    *_, end = everything = static_ops(module, "TOSA")
    _check_quantized(ops := _needed(everything))
    old, t = entry_function(module), Tensors(ops)
    arguments = list(old.regions[0].blocks[0].arguments)
    inputs, outputs = (
        [tensor_type(x.type.shape, narrowed(dtype_of(x))) for x in side] for side in (arguments, end.operands)
    )
    new = func.FuncOp(ENTRY, (inputs, outputs), loc=old.location, ip=ir.InsertionPoint(old))
    with ir.InsertionPoint(new.add_entry_block()):
        for own, argument in zip(arguments, new.arguments, strict=True):
            t.hold(own, argument)
        for op in ops:
            _convert(t, op)
        func.ReturnOp([tosa.value(t.get(x)) for x in end.operands])
    if "signature" in old.attributes:
        text = str(old.attributes["signature"]).replace('dtype = "int64"', 'dtype = "int32"')
        new.attributes["signature"] = ir.Attribute.parse(text)
    old.operation.erase()
    run_upstream(module, "cse")
    _separate_results(terminator(new))
    _validate(module)
