"""The window that convolutions and pools slide over their input, and the operators that only slide one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import coordinates_of, flat_index
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import along, narrow, put_along
from quantir.graph.pooling import Axis, average_pool, pool, positions_of_maxima, window_sizes
from quantir.shape_library import Window, show
from quantir.shape_library.symbolic import Extent, Extents, maximum, product


def share_padding(call: Call, total: Extent) -> tuple[Extent, Extent]:
    """The amounts before and after. SAME_UPPER puts an odd one at the end."""
    half = total // 2
    return (half, total - half) if call.get("auto_pad") == "SAME_UPPER" else (total - half, half)


def read_axes(call: Call, sizes: Extents, kernel: Sequence[Extent]) -> list[Axis]:
    rank, auto_pad = len(sizes), call.get("auto_pad") or "NOTSET"
    strides, dilations = call.get("strides") or [1] * rank, call.get("dilations") or [1] * rank
    pads = call.get("pads") or [0] * 2 * rank
    taps = [size for size in kernel if isinstance(size, int)]
    if len(taps) != len(kernel):
        raise UnsupportedError(f"its kernel {show(kernel)} must have a fixed size")
    if list(call.get("kernel_shape") or taps) != taps:
        raise ShapeError(
            f"its kernel_shape is {show(call.get('kernel_shape'))}, but its weight has {show(taps)}"
        )
    if not rank or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"its kernel, strides, dilations and pads do not all fit {rank} spatial axes")
    if min(*taps, *strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError("its kernel, strides and dilations must be positive, and its pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidModelError(f"{auto_pad!r} is not an auto_pad mode")
    pads = [0] * 2 * rank if auto_pad == "VALID" else pads
    axes = [Axis(*fields) for fields in zip(sizes, taps, strides, dilations, pads, pads[rank:], strict=False)]
    if auto_pad.startswith("SAME"):
        for i, axis in enumerate(axes):
            total = (axis.size - 1) // axis.stride * axis.stride + axis.span - axis.size
            low, high = share_padding(call, total if axis.span >= axis.stride else maximum(total, 0))
            axes[i] = dataclasses.replace(axis, low=low, high=high)
    return axes


def check_fits(g: OnnxBuilder, axes: Sequence[Axis]) -> None:
    for axis in axes:
        size = axis.size + axis.low + axis.high
        g.require_at_most(axis.span, size, f"a window of {axis.span} does not fit in a padded size of {size}")


def window_of(axes: Sequence[Axis], groups: int = 1) -> Window:
    """The window, without its padding unless all of that is fixed."""
    strides, dilations, low, high = zip(*((a.stride, a.dilation, a.low, a.high) for a in axes), strict=True)
    fixed = all(isinstance(amount, int) for amount in (*low, *high))
    return Window(strides, dilations, low if fixed else (), high if fixed else (), groups)


def pool_axes(g: OnnxBuilder, call: Call) -> tuple[list[Axis], list[Axis]]:
    """The axes as given, and with the padding that `ceil_mode` adds."""
    given = read_axes(call, call[0].shape[2:], call.need("kernel_shape"))
    padded = list(given)
    if call.get("ceil_mode", 0) and (call.get("auto_pad") or "NOTSET") == "NOTSET":
        padded = [axis.rounded_up() for axis in given]
    check_fits(g, padded)
    return given, padded


def _max_pool(g: OnnxBuilder, call: Call) -> list[Value]:
    """The indices count through the batches and channels too."""
    x, axes = call[0], pool_axes(g, call)[1]
    maxima, column_major = pool(g, "maximum", x, axes), call.choice("storage_order", 0, 1)
    if not call.wants(1):
        return [maxima]
    sizes, first = x.shape[2:], positions_of_maxima(g, x, maxima, axes, last_nan=False)
    if column_major:
        first = flat_index(coordinates_of(first, sizes)[::-1], sizes[::-1])
    planes = g.reshape(g.iota(product(x.shape[:2])), [*x.shape[:2], *[1] * len(axes)])
    return [maxima, planes * product(sizes) + first]


def average_pool_operator(g: OnnxBuilder, call: Call, whole_windows: bool = False) -> Value:
    """With `whole_windows`, `count_include_pad` also counts the padding that `ceil_mode` adds.

    The text leaves that open. PyTorch and ONNX Runtime do not count it. The standard's own test of a
    dilated window, which PyTorch lacks, does.
    """
    given, padded = pool_axes(g, call)
    whole_windows |= any(axis.dilation != 1 for axis in given)
    with_padding = call.get("count_include_pad", 0)
    given = padded if with_padding and whole_windows else given
    return average_pool(g, call[0], padded, window_sizes(g, given, padded, with_padding))


def _lp_pool(g: OnnxBuilder, call: Call) -> Value:
    if (power := call.get("p", 2)) <= 0:
        raise InvalidModelError(f"its p is {power}, but must be positive")
    total = pool(g, "add", g.op("Pow", abs(widened(g, call[0])), power), pool_axes(g, call)[1])
    return cast(g, g.op("Pow", total, 1 / power), call[0].dtype)


def _max_unpool(g: OnnxBuilder, call: Call) -> Value:
    """The indices count through the whole result, as MaxPool's do through its input."""
    x, axes = call[0], read_axes(call, call[0].shape[2:], call.need("kernel_shape"))
    require_shape(g, call[1], x.shape, "its index tensor")
    shape = [*x.shape[:2], *((a.size - 1) * a.stride + a.kernel - a.low - a.high for a in axes)]
    if (given := call.optional(2)) is not None:
        require_shape(g, given, [x.rank], "its output_shape")
        shape = g.extents(given)
    zeros = g.broadcast(g.constant(0, x.dtype), shape)
    target, updates, indices = (g.reshape(value, [value.count]) for value in (zeros, x, call[1]))
    return g.reshape(put_along(g, target, updates, indices, 0), zeros.shape)


def _columns_to_image(g: OnnxBuilder, call: Call) -> Value:
    """Adds each element to its place in a padded image. The block's size may be known only at run time."""
    x, image, block = widened(g, call[0]), g.extents(call[1]), g.extents(call[2])
    if x.rank != 3 or len(block) != len(image):
        raise ShapeError(
            f"{show(x.shape)} does not hold blocks of {show(block)} of an image of {show(image)}"
        )
    axes, places = read_axes(call, tuple(image), [1] * len(image)), []
    padded = [g.abbreviated(axis.size + axis.low + axis.high) for axis in axes]
    for i, (axis, taps, size) in enumerate(zip(axes, block, padded, strict=True)):
        span = axis.dilation * (taps - 1) + 1
        g.require_at_most(1, taps, "its blocks are empty")
        g.require_at_most(span, size, "a block does not fit in the padded image")
        offsets = along(g, g.iota(taps) * axis.dilation, i, 2 * len(axes))
        starts = g.iota((size - span) // axis.stride + 1) * axis.stride
        places.append(offsets + along(g, starts, len(axes) + i, 2 * len(axes)))
    at = flat_index(places, padded)
    elements, blocks = product(at.shape[: len(axes)]), product(at.shape[len(axes) :])
    g.require_zero(x.shape[1] % elements, "its input's second axis does not hold whole blocks")
    g.require_zero(x.shape[2] - blocks, "its input's last axis differs from the number of blocks")
    x = g.reshape(x, [x.shape[0], x.shape[1] // elements, at.count])
    zeros = g.broadcast(g.constant(0, x.dtype), [*x.shape[:2], product(padded)])
    total = put_along(g, zeros, x, g.broadcast(g.reshape(at, x.shape[2:]), x.shape), 2, "add")
    result = g.reshape(total, [*x.shape[:2], *padded])
    for i, axis in enumerate(axes, 2):
        result = narrow(g, result, i, axis.low, g.abbreviated(axis.size))
    return cast(g, result, call[0].dtype)


def _local_response_norm(g: OnnxBuilder, call: Call) -> Value:
    """Its window slides over the channels."""
    x, size = widened(g, call[0]), call.need("size")
    squares = g.reshape(x * x, [x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    axes = [Axis(x.shape[1], size, low=(size - 1) // 2, high=size // 2), Axis(squares.shape[3], 1)]
    base = g.reshape(pool(g, "add", squares, axes) / size, x.shape) * call.get("alpha", 1e-4)
    return cast(g, x / g.op("Pow", base + call.get("bias", 1), call.get("beta", 0.75)), call[0].dtype)


OPERATORS: dict[str, Operator] = {
    "AveragePool": average_pool_operator,
    "Col2Im": _columns_to_image,
    "LpPool": _lp_pool,
    "LRN": _local_response_norm,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
