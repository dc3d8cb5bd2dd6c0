"""ONNX graphs that compute with their own shapes, each compiled once and run at several sizes."""

from onnx import TensorProto, helper

from ..framework import FLOAT_SUMS, case
from ..onnx_builders import DQ, Q, build, f32, i8, i64, ints, node, randn, runtime, u8


def _sized(nodes, shape, sizes, outputs=("y",), **constants):
    first, *others = (randn(*size, seed=seed) for seed, size in enumerate(sizes))
    return build(nodes, {"x": first}, outputs, {"x": shape}, [(x,) for x in others], **constants)


@case(source="onnx")
def onnx_reshape_by_shape_chain():
    """Shape, Gather, Unsqueeze and Concat give a Reshape its target, and heads merge with the batch."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "zero"], ["b"]),
        node("Unsqueeze", ["b"], ["bs"], axes=[0]),
        node("Concat", ["bs", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["heads"]),
        node("Transpose", ["heads"], ["t"], perm=[0, 2, 1, 3]),
        node("Flatten", ["t"], ["flat"], axis=2),
        node("Reshape", ["flat", "shape"], ["y"]),
    ]
    sizes = [(2, 5, 6), (1, 1, 6), (3, 2, 6)]
    return _sized(
        nodes,
        ["batch", "seq", 6],
        sizes,
        ("y", "flat", "target"),
        opset=11,
        zero=i64(0),
        rest=i64([-1, 2, 3]),
    )


@case(source="onnx")
def onnx_unrelated_symbols_broadcast():
    """Two sizes with different names may be equal, or either may be 1."""
    pairs = [((4, 3), (4, 3)), ((1, 3), (5, 3)), ((5, 1), (1, 3)), ((1, 1), (1, 3))]
    first, *others = ((randn(*a), randn(*b, seed=1)) for a, b in pairs)
    shapes = {"a": ["m", None], "b": ["n", 3]}
    return build(
        [node("Sub", ["a", "b"], ["y"])], dict(zip("ab", first, strict=True)), ("y",), shapes, others
    )


@case(source="onnx")
def onnx_position_table_slice():
    """A table sliced to the sequence's length is added to it, as in BERT's embeddings."""
    nodes = [
        node("Shape", ["x"], ["length"], start=1, end=2),
        node("Slice", ["table", "zero", "length", "zero"], ["positions"]),
        node("Add", ["x", "positions"], ["y"]),
    ]
    return _sized(
        nodes, ["batch", "seq", 4], [(2, 3, 4), (1, 1, 4), (2, 8, 4)], table=randn(8, 4), zero=i64([0])
    )


@case(source="onnx")
def onnx_slices_of_a_symbolic_axis():
    """Bounds clamp, count from the end and step backwards on an axis of any size."""
    bounds = [
        (1, 2**63 - 1, 1),
        (-1, 2**31 - 1, 1),
        (0, -1, 1),
        (2, 5, 2),
        (-1, -(2**63), -1),
        (-2, 0, -2),
        (-3, 9, 1),
    ]
    constants = {
        f"{name}{i}": i64([n]) for i, row in enumerate(bounds) for name, n in zip("abc", row, strict=True)
    }
    nodes = [node("Slice", ["x", f"a{i}", f"b{i}", "axis", f"c{i}"], [f"y{i}"]) for i in range(len(bounds))]
    sizes = [(2, 7), (2, 1), (2, 2), (2, 4)]
    return _sized(
        nodes, [2, "n"], sizes, [n.output[0] for n in nodes], oracle=runtime, axis=i64([1]), **constants
    )


@case(source="onnx")
def onnx_expand_as_torch_exports_it():
    """`x.expand(batch, -1, seq, -1)` arrives as ConstantOfShape, Equal and Where on a shape."""
    one = helper.make_tensor("one", TensorProto.INT64, [1], [1])
    nodes = [
        node("Shape", ["x"], ["b"], end=1),
        node("Shape", ["x"], ["s"], start=1),
        node("Concat", ["b", "keep", "s", "keep"], ["asked"], axis=0),
        node("Shape", ["asked"], ["rank"]),
        node("ConstantOfShape", ["rank"], ["ones"], value=one),
        node("Equal", ["asked", "keep"], ["kept"]),
        node("Where", ["kept", "ones", "asked"], ["target"]),
        node("Unsqueeze", ["x", "axes"], ["mask"]),
        node("Expand", ["mask", "target"], ["y"]),
    ]
    return _sized(nodes, ["batch", "seq"], [(2, 3), (1, 1), (1, 4)], keep=i64([-1]), axes=i64([1, 2]))


@case(source="onnx")
def onnx_cache_with_causal_mask():
    """A cache that starts empty grows, and Range and Trilu follow its size."""
    nodes = [
        node("Concat", ["past", "x"], ["present"], axis=0),
        node("Shape", ["past"], ["p"], end=1),
        node("Shape", ["present"], ["t"], end=1),
        node("Squeeze", ["p"], ["start"]),
        node("Squeeze", ["t"], ["limit"]),
        node("Range", ["start", "limit", "one"], ["positions"]),
        node("Trilu", ["present", "start"], ["lower"], upper=0),
    ]
    shapes = {"past": ["past_length + 1", 6], "x": ["seq", 6]}
    others = [(randn(0, 6), randn(3, 6)), (randn(4, 6), randn(1, 6))]
    return build(
        nodes,
        {"past": randn(2, 6), "x": randn(2, 6, seed=1)},
        ("present", "positions", "lower"),
        shapes,
        others,
        one=i64(1),
    )


@case(source="onnx", integer=True)
def onnx_same_padding_of_any_image():
    """SAME padding with a stride depends on the image's size, and pads with the zero point."""
    nodes = [
        Q("x", "q"),
        node(
            "QLinearConv",
            ["q", "s", "z", "w", "sw", "zw", "sy", "zy"],
            ["c"],
            auto_pad="SAME_UPPER",
            strides=[2, 2],
        ),
        node("MaxPool", ["c"], ["p"], kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        DQ("p", "y", "y"),
    ]
    constants = {
        "s": f32(2**-4),
        "z": u8(120),
        "sw": f32(2**-6),
        "zw": i8(0),
        "sy": f32(0.125),
        "zy": u8(128),
    }
    sizes = [(1, 2, 8, 9), (2, 2, 5, 6)]
    return _sized(
        nodes, ["n", 2, "h", "w"], sizes, oracle=runtime, w=ints(i8, 3, 2, 3, 3, lo=-40, hi=40), **constants
    )


@case(source="onnx", allowance=FLOAT_SUMS)
def onnx_resize_pad_and_pool_any_image():
    """Index arithmetic that folds for a fixed size is done at run time for a symbolic one."""
    nodes = [
        node("Resize", ["x", "", "scales"], ["up"], mode="linear"),
        node("Resize", ["x", "", "scales"], ["near"], mode="nearest"),
        node("Pad", ["x", "pads"], ["mirrored"], mode="reflect"),
        node(
            "AveragePool",
            ["x"],
            ["mean"],
            kernel_shape=[3, 2],
            strides=[2, 2],
            pads=[1, 0, 1, 1],
            ceil_mode=1,
        ),
    ]
    outputs, sizes = ("up", "near", "mirrored", "mean"), [(1, 2, 4, 5), (1, 2, 7, 3)]
    constants = {"scales": f32([1, 1, 2, 1.5]), "pads": i64([0, 0, 2, 1, 0, 0, 1, 2])}
    return _sized(nodes, [1, 2, "h", "w"], sizes, outputs, oracle=runtime, **constants)


@case(source="onnx")
def onnx_branch_on_a_rank():
    """An If that the shapes decide is replaced by its branch, which reads values from outside."""

    def branch(op):
        return helper.make_graph(
            [node(op, ["x"], ["inner"])], op, [], [helper.make_empty_tensor_value_info("inner")]
        )

    nodes = [
        node("Shape", ["x"], ["width"], start=1),
        node("Equal", ["width", "three"], ["wide"]),
        node("If", ["wide"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    return _sized(nodes, ["n", 3], [(2, 3), (5, 3)], three=i64([3]))


@case(source="onnx")
def onnx_untidy_file():
    """Nodes out of order, an initializer listed as an input, and names that are not identifiers."""
    odd = 'a "b"\n%0 é/:0'
    nodes = [
        node("Add", [odd, "w"], ["y"], name=odd),
        node("Constant", [], ["2"], value_float=2.0),
        node("Mul", ["x:0", "2"], [odd]),
    ]
    example = build(
        nodes,
        {"x:0": randn(2, 3)},
        ("y", "x:0", "w"),
        {"x:0": ["batch size?", 3]},
        [(randn(1, 3),)],
        oracle=runtime,
        w=randn(3),
    )
    example.model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    return example
