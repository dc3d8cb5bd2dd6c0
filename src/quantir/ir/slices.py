"""Reading the offsets and sizes of the tensor dialect's slices and pads."""

from __future__ import annotations

from torch_mlir import ir

from quantir.ir.builders import Size


def mixed_sizes(op: ir.OpView, name: str) -> list[Size]:
    """A list that an op keeps partly in the attribute `static_<name>` and partly in the operands `<name>`."""
    dynamic = iter(getattr(op, name))
    unknown = ir.ShapedType.get_dynamic_size()
    return [next(dynamic) if size == unknown else size for size in op.attributes[f"static_{name}"]]


def slice_bounds(op: ir.OpView) -> list[list[Size]]:
    return [mixed_sizes(op, name) for name in ("offsets", "sizes", "strides")]


def kept_axes(op: ir.OpView, part: ir.Value) -> list[int]:
    """The axes of a slice op that remain in the type of `part`, which may leave out axes of size 1."""
    kept: list[int] = []
    for axis, size in enumerate(op.static_sizes):
        if len(kept) < part.type.rank and (size != 1 or part.type.shape[len(kept)] == 1):
            kept.append(axis)
    return kept
