"""A loop that updates tensors, as a kernel of one thread that works in place.

IREE would step through the loop on the host, and its `flow.dispatch.region` would give the kernel a new
tensor to write. So the loop moves into a `flow.executable`, and each result is tied to an operand.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import builtin, func

from quantir.backends.gpu.exact import fence
from quantir.backends.gpu.long_loops import Piece
from quantir.backends.gpu.nests import FOR_BOUNDS, Nest, captured
from quantir.ir import builders
from quantir.ir.rewriting import replace_results
from quantir.ir.scalars import convert
from quantir.ir.traversal import producer, walk
from quantir.ir.types import element_of, shape_of, tensor_type


def _create(name: str, results: Sequence[ir.Type], *groups: Sequence[ir.Value], **attributes: Any) -> Any:
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    return ir.Operation.create(
        name, list(results), [value for group in groups for value in group], attributes
    )


def _transfer(kind: str, type_: ir.Type, leading: Sequence[ir.Value], sizes: Sequence[ir.Value]) -> Any:
    """Load or store all of a tensor that has these dynamic sizes."""
    return _create(
        f"iree_tensor_ext.dispatch.tensor.{kind}",
        [type_] if kind == "load" else [],
        *[*([value] for value in leading), sizes, [], sizes, []],
        static_offsets=ir.DenseI64ArrayAttr.get([0] * type_.rank),
        static_sizes=ir.DenseI64ArrayAttr.get(type_.shape),
        static_strides=ir.DenseI64ArrayAttr.get([1] * type_.rank),
    )


def _executable(module: ir.Block, inputs: Sequence[ir.Type]) -> tuple[ir.Attribute, ir.Block]:
    """Add an executable of one workgroup to the module, and return its entry point and the empty body."""
    name = f"serial_loop_{len(module.operations)}"
    symbol = {"sym_name": ir.StringAttr.get(name)}
    private = symbol | {"sym_visibility": ir.StringAttr.get("private")}
    executable = ir.Operation.create(
        "flow.executable", [], [], private, regions=1, ip=ir.InsertionPoint(module)
    )
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        attributes = symbol | {"function_ref": ir.FlatSymbolRefAttr.get(name)}
        export = ir.Operation.create("flow.executable.export", [], [], attributes, regions=1)
        with ir.InsertionPoint(export.regions[0].blocks.append()):
            ir.Operation.create("flow.return", [], [builders.index(1)] * 3)
        with ir.InsertionPoint(builtin.ModuleOp().body):
            body = func.FuncOp(name, (list(inputs), [])).add_entry_block()
        ir.Operation.create("flow.executable_end")
    return ir.SymbolRefAttr.get([name, name]), body


def dispatch_serial_loop(loop: ir.OpView, pieces: Sequence[Piece], module: ir.Block) -> None:
    """If there are `pieces`, the kernel takes the bounds of the loops that they cut, and runs for each."""
    used, inits = dict.fromkeys([*list(loop.operands)[:FOR_BOUNDS], *captured(loop)]), list(loop.initArgs)
    read = [value for value in used if isinstance(value.type, ir.ShapedType)]
    constants = [value for value in used if value not in read and producer(value, "arith.constant")]
    scalars = [value for value in used if value not in read and value not in constants]
    tensors = [*inits, *read]
    with ir.InsertionPoint(loop), loop.location:
        sizes = [[size for size in builders.sizes(each) if not isinstance(size, int)] for each in tensors]
        dims, result_dims = list(chain(*sizes)), list(chain(*sizes[: len(inits)]))
        accesses = ["readwrite"] * len(inits) + ["readonly"] * len(read)
        bindings = [
            ir.Type.parse(f"!iree_tensor_ext.dispatch.tensor<{access}:{each.type}>")
            for access, each in zip(accesses, tensors, strict=True)
        ]
        bounds = [
            [builders.index(end) for part in piece if part for end in (part.start, part.stop)]
            for piece in pieces or [[]]
        ]
        entry, body = _executable(module, [*bindings, *(each.type for each in (*scalars, *dims, *bounds[0]))])
        tied = ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), i) for i in range(len(inits))])
        results = inits
        for ends in bounds:
            results = _create(
                "flow.dispatch",
                list(loop.results.types),
                *([], [*results, *read, *scalars, *dims, *ends], dims, result_dims),
                entry_points=ir.ArrayAttr.get([entry]),
                tied_operands=tied,
            ).results
    with ir.InsertionPoint(body), loop.location:
        arguments = iter(body.arguments)
        bound = [next(arguments) for _ in tensors]
        values = {value: next(arguments) for value in scalars}
        for value in constants:
            builders.copy_op(value.owner, values)
        places, loaded = [], []
        for each, binding in zip(tensors, bound, strict=True):
            own = [next(arguments) for _ in range(shape_of(each).count(None))]
            shaped = ir.Operation.create("flow.dispatch.tie_shape", [binding.type], [binding, *own]).result
            places.append((shaped, own))
            loaded.append(_transfer("load", each.type, [shaped], own).result)
        copy = builders.copy_op(loop, values | dict(zip(read, loaded[len(inits) :], strict=True)))
        if pieces and (nest := Nest.of(copy)) is not None:
            for block, part in zip(nest.blocks, pieces[0], strict=True):
                if part:
                    block.owner.operands[0], block.owner.operands[1] = next(arguments), next(arguments)
        for position, (result, (shaped, own)) in enumerate(zip(copy.results, places, strict=False)):
            copy.operands[FOR_BOUNDS + position] = loaded[position]
            _transfer("store", result.type, [result, shaped], own)
        func.ReturnOp([])
    replace_results(loop, results)


def start_from_copies(loop: ir.OpView, zeros: Iterator[ir.Value]) -> None:
    """Give the loop tensors of its own to write: copies, each fenced by a zero of its own.

    IREE can neither drop nor merge those. Its copy on write lets a kernel overwrite a tensor that the same
    kernel reads, or that another starts from.
    """
    with ir.InsertionPoint(loop), loop.location:
        for position, init in enumerate(loop.initArgs, FOR_BOUNDS):
            copy = builders.elementwise([init], element_of(init), partial(fence, zero=next(zeros)))
            loop.operands[position] = copy


def carry_bools_as_bytes(loop: ir.OpView) -> None:
    """IREE stores a bool in a byte, but cannot insert one into a tensor."""
    nest, bit, byte = Nest.of(loop), ir.IntegerType.get_signless(1), ir.IntegerType.get_signless(8)
    if nest is None or element_of(loop.result) != bit:
        return
    uses, type_ = list(loop.result.uses), tensor_type(shape_of(loop.result), byte)
    with ir.InsertionPoint(loop), loop.location:
        loop.operands[FOR_BOUNDS] = builders.elementwise(
            list(loop.initArgs), byte, lambda x: convert(x, byte, signed=False)
        )
        for block in nest.blocks:
            block.arguments[1].set_type(type_)
            block.owner.result.set_type(type_)
        for op in walk(loop, "tensor.extract", "tensor.insert"):
            with ir.InsertionPoint(op):
                if op.operands[0] in nest.initial:
                    element = builders.extract(op.operands[0], list(op.indices))
                    replace_results(op, [convert(element, bit)])
                elif op.name == "tensor.insert":
                    op.operands[0] = convert(op.operands[0], byte, signed=False)
                    op.result.set_type(type_)
    with ir.InsertionPoint.after(loop), loop.location:
        result = builders.elementwise([loop.result], bit, lambda x: convert(x, bit))
    for use in uses:
        use.owner.operands[use.operand_number] = result
