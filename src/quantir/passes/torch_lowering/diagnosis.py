"""Finding out which ops torch-mlir cannot lower.

Its conversions stop at the first failure, and often blame a constant that the culprit kept alive. So after a
failure each op is lowered again by itself, and all that fail are reported together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.dialects import func

from quantir.dialects.emitter import finish_function
from quantir.errors import UnsupportedError
from quantir.ir.builders import copy_op
from quantir.ir.locations import describe
from quantir.ir.traversal import ENTRY, name_of, producer, torch_name, walk

_OPERAND_MAKERS = ("torch.constant.", "torch.vtensor.literal", "torch.prim.ListConstruct")
_MOST_NODES = 3


def _alone(op: ir.OpView) -> ir.Module:
    """A module that runs `op` with its own constant operands, and takes the others as arguments."""
    module = ir.Module.create()
    body = func.FuncOp(ENTRY, ([], []), ip=ir.InsertionPoint(module.body)).add_entry_block()

    def copy(original: ir.OpView) -> ir.Operation:
        return copy_op(original, {operand: rebuild(operand) for operand in original.operands})

    def rebuild(value: ir.Value) -> ir.Value:
        maker = producer(value)
        if maker is not None and name_of(maker).startswith(_OPERAND_MAKERS):
            return copy(maker).result
        return body.add_argument(value.type, ir.Location.unknown())

    with ir.InsertionPoint(body):
        finish_function(list(copy(op).results))
    return module


def unsupported_ops(root: ir.Operation, lowers: Callable[[ir.Module], bool]) -> UnsupportedError | None:
    """The error that lists every torch op in `root` of which `lowers` is false, or None if there is none."""
    verdicts: dict[str, bool] = {}
    nodes: dict[str, list[str]] = defaultdict(list)
    for op in walk(root):
        name = name_of(op)
        if not name.startswith("torch.") or name.startswith(_OPERAND_MAKERS):
            continue
        if name_of(op.operation.parent) != "func.func":
            continue
        if not len(op.regions):
            module = _alone(op)
            text = module.operation.get_asm(large_resource_limit=0, assume_verified=True)
            if text not in verdicts:
                verdicts[text] = lowers(module)
            if verdicts[text]:
                continue
        nodes[torch_name(op)].append(describe(op.location))
    if not nodes:
        return None
    lines = []
    for label, places in nodes.items():
        places = list(dict.fromkeys(places))
        more = f", and {len(places) - _MOST_NODES} more" if len(places) > _MOST_NODES else ""
        lines.append(f"  {label}: {', '.join(places[:_MOST_NODES])}{more}")
    return UnsupportedError(
        "These ops cannot be compiled, at least with the dtypes, shapes and options that they have here:\n"
        + "\n".join(lines)
        + "\nExpress them with other ops, or move them out of the compiled part of the model."
    )
