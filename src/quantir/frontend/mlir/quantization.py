"""Turn the torch dialect's quantization ops into ours, as the PyTorch importer does for a model.

    %y, %mask = torch.aten.fake_quantize_per_tensor_affine_cachemask %x, ...
        =>    %y, %mask = quantir.fake_quantize_cachemask %x, ...

That covers ATen's fake-quantize ops, those of quantized tensors such as `quantize_per_tensor` and
`dequantize`, and the ops of `quantized_decomposed` and `torchao`. torch-mlir's own lowering of them rounds
differently from PyTorch, so this runs before any other of Quantir's passes, whether or not it is named.
"""

from __future__ import annotations

import re

from torch_mlir import ir

from quantir import dialects
from quantir.errors import UnsupportedError
from quantir.frontend.mlir.reading import bytecode
from quantir.ir import bridge, builders
from quantir.ir.locations import describe
from quantir.ir.traversal import entry_function, has_uses, name_of, producer, torch_name, walk
from quantir.passes.options import PipelineOptions

_QUANTIZATION = re.compile(r"quantized_decomposed\.|torchao\.|aten\.\w*(quant|int_repr$|fq_helper)(?!ile)")


def convert_torch_quantization(module: ir.Module, options: PipelineOptions) -> None:
    found = [
        op for op in walk(module) if name_of(op).startswith("torch.") and _QUANTIZATION.match(torch_name(op))
    ]
    for op in found:
        if all(map(_is_plain, op.results)):
            _convert(op)
    for op in reversed(found):
        if any(map(has_uses, op.results)):
            raise UnsupportedError(
                f"{describe(op.location)} ({torch_name(op)}): its result must be a tensor of known rank and "
                "dtype, or a quantized one that only `dequantize` and `int_repr` read."
            )
        op.operation.erase()


def _is_plain(value: ir.Value) -> bool:
    unpacked = bridge.unpack(value.type)
    return unpacked is not None and "torch" not in str(unpacked[1])


def _gather(op: ir.OpView, inputs: dict[ir.Value, None], ops: dict[ir.OpView, None]) -> None:
    """Add `op`, after the makers of its numbers, constants and quantized tensors. The rest are its inputs."""
    for operand in op.operands:
        maker = producer(operand)
        if maker is None or (_is_plain(operand) and name_of(maker) != "torch.vtensor.literal"):
            inputs[operand] = None
        elif maker not in ops:
            _gather(maker, inputs, ops)
    ops[op] = None


def _convert(op: ir.OpView) -> None:
    from quantir.frontend.mlir.torch_function import import_ops  # It loads PyTorch, which most IR can spare.

    inputs: dict[ir.Value, None] = {}
    ops: dict[ir.OpView, None] = {}
    _gather(op, inputs, ops)
    try:
        imported = import_ops(list(inputs), list(ops), list(op.results))
    except UnsupportedError as error:
        raise UnsupportedError(f"{describe(op.location)} ({torch_name(op)}): {error}") from error
    dialects.load(op.context)
    converted = ir.Module.parse(bytecode(imported.module), op.context)
    block = entry_function(converted).regions[0].blocks[0]
    *body, terminator = block.operations
    with ir.InsertionPoint(op), op.location:
        values = {
            argument: _cast(bridge.to_builtin(given), argument.type)
            for argument, given in zip(block.arguments, inputs, strict=True)
        }
        for each in body:
            builders.copy_op(each, values).location = op.location
        for old, new in zip(op.results, terminator.operands, strict=True):
            old.replace_all_uses_with(
                bridge.from_builtin(_cast(values[new], bridge.builtin_type(old.type)), old.type)
            )


def _cast(value: ir.Value, type_: ir.Type) -> ir.Value:
    if value.type == type_:
        return value
    cast = ir.Operation.create("tensor.cast", [type_], [value])
    try:
        cast.verify()
    except ir.MLIRError as error:
        raise UnsupportedError(
            f"{describe(cast.location)}: found {type_} in place of {value.type}."
        ) from error
    return cast.result
