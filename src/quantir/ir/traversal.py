"""Finding ops, their producers and their users."""

from __future__ import annotations

from torch_mlir import ir

ENTRY = "main"
"""The name of the function that a compiled model runs."""


def walk(root: ir.Module | ir.Operation | ir.OpView, *names: str) -> list[ir.OpView]:
    """The ops in `root`, itself included, inner ones before their parents; with `names`, only those."""
    found, wanted, advance = [], set(names), ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not wanted or op.name in wanted:
            found.append(op.opview)
        return advance

    root.operation.walk(visit)
    return found


def op_names(root: ir.Module) -> set[str]:
    """The names of all ops in `root`, which is quicker to find than the ops."""
    names, advance = set(), ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        names.add(op.name)
        return advance

    root.operation.walk(visit)
    return names


def name_of(op: ir.Operation | ir.OpView) -> str:
    """The op's own name, such as "func.func", even where the view has a `name` attribute."""
    return str(op.operation.name)


def torch_name(op: ir.OpView) -> str:
    """An op of the torch dialect as PyTorch names it, such as "aten.add.Tensor", be it a `torch.operator`."""
    name = op.attributes["name"].value if name_of(op) == "torch.operator" else name_of(op)
    return str(name).removeprefix("torch.")


def entry_function(module: ir.Module) -> ir.OpView:
    return ir.SymbolTable(module.operation)[ENTRY]


def terminator(op: ir.OpView) -> ir.OpView:
    """The last op of the body of `op`."""
    return op.regions[0].blocks[0].operations[-1]


def producer(value: ir.Value, *names: str) -> ir.OpView | None:
    """The op that defines `value`, if it has one of `names`, or by default any."""
    if not isinstance(value, ir.OpResult):
        return None
    op = value.owner.operation
    return op.opview if not names or op.name in names else None


def users(value: ir.Value) -> list[ir.OpView]:
    """The op behind each use of `value`."""
    return [use.owner.operation.opview for use in value.uses]


def data_users(value: ir.Value) -> list[ir.OpView]:
    """The ops that need the elements of a tensor, and not just its shape."""
    return [op for op in users(value) if name_of(op) != "tensor.dim"]


def has_uses(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None
