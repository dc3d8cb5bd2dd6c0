"""Vulkan cannot bind an empty range of a buffer, so a kernel gets a small spare buffer in its place.

Whether a tensor is empty may be known only at run time, and which kernels bind it only once IREE has formed
them. So this edits IREE's own `hal` stage, in which each dispatch lists its buffers, offsets and lengths.
"""

from __future__ import annotations

from itertools import accumulate

from torch_mlir import ir

from quantir.ir.scalars import compare, select
from quantir.ir.traversal import producer, walk

_SPARE_BYTES = 64

_BINDABLE = b"""
util.func private @bindable(%device: !hal.device, %buffer: !hal.buffer, %is_empty: i1) -> !hal.buffer {
  cf.cond_br %is_empty, ^empty, ^whole
^whole:
  util.return %buffer : !hal.buffer
^empty:
  %size = arith.constant SIZE : index
  %any_queue = arith.constant -1 : i64
  %type = hal.memory_type<"DeviceLocal"> : i32
  %usage = hal.buffer_usage<"DispatchStorage"> : i32
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %spare = hal.allocator.allocate<%allocator : !hal.allocator>
      affinity(%any_queue) type(%type) usage(%usage) : !hal.buffer{%size}
  util.return %spare : !hal.buffer
}
""".replace(b"SIZE", b"%d" % _SPARE_BYTES)
"""It is text because its ops are IREE's, whose attributes only IREE's parser can make."""


def _may_be_zero(length: ir.Value) -> bool:
    constant = producer(length, "arith.constant")
    return constant is None or constant.value.value == 0


def _rebind(dispatch: ir.OpView) -> None:
    *_, buffers, offsets, lengths, end = accumulate(dispatch.attributes["operandSegmentSizes"])
    device = dispatch.operands[0].owner.operands[0]
    for places in zip(range(buffers, offsets), range(offsets, lengths), range(lengths, end), strict=True):
        buffer, offset, length = (dispatch.operands[place] for place in places)
        if _may_be_zero(length):
            is_empty, callee = compare("eq", length, 0), {"callee": ir.FlatSymbolRefAttr.get("bindable")}
            call = ir.Operation.create("util.call", [buffer.type], [device, buffer, is_empty], callee)
            binding = call.result, select(is_empty, 0, offset), select(is_empty, _SPARE_BYTES, length)
            for place, value in zip(places, binding, strict=True):
                dispatch.operands[place] = value


def replace_empty_bindings(source: bytes) -> bytes:
    """`source` is a module at the `hal` stage, in MLIR's generic form."""
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(source)
        for dispatch in walk(module, "hal.command_buffer.dispatch"):
            with ir.InsertionPoint(dispatch), dispatch.location:
                _rebind(dispatch)
        head, _, tail = module.operation.get_asm(binary=True, print_generic_op_form=True).rpartition(b"\n})")
    return head + _BINDABLE + b"})" + tail
