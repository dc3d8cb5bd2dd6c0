"""Short spellings for ONNX cases: seeded arrays, quantization nodes, and a model made of a list of nodes."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from .framework import Example

f32, f16, u8, i8, i32, i64 = np.float32, np.float16, np.uint8, np.int8, np.int32, np.int64
node = helper.make_node


def microsoft(op, inputs, outputs=("y",), **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def ints(dtype, *shape, seed=1, lo=None, hi=None):
    info = ml_dtypes.iinfo(dtype)
    lo, hi = info.min if lo is None else lo, info.max if hi is None else hi
    return np.random.RandomState(seed).randint(lo, hi + 1, shape).astype(dtype)


def randn(*shape, seed=0):
    return np.asarray(np.random.RandomState(seed).randn(*shape), f32)


def pow2(n, first=-7):
    return (2.0 ** (first + np.arange(n) % 4)).astype(f32)


def halves(scale):
    return ((np.arange(-120, 120) + 0.5) * scale).astype(f32)


def Q(x, y, params="", **attributes):
    return node("QuantizeLinear", [x, "s" + params, "z" + params], [y], **attributes)


def DQ(x, y, params="", **attributes):
    return node("DequantizeLinear", [x, "s" + params, "z" + params], [y], **attributes)


def make_model(nodes, feeds, outputs=("y",), shapes=None, opset=21, **constants):
    """A model that declares its inputs, as `feeds` and `shapes` give them, and no other types."""
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(v.dtype), (shapes or {}).get(name, v.shape)
        )
        for name, v in arrays.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(
        nodes, "main", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], initializers
    )
    opsets = {"": opset} | {n.domain: 1 for n in nodes if n.domain}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()], ir_version=10
    )


@dataclass(frozen=True)
class Fixed:
    """An input of `use` that is an initializer."""

    array: object


@dataclass(frozen=True)
class Dynamic:
    """An input of `use` whose sizes are symbolic: all of them, or those on `axes`."""

    array: np.ndarray
    axes: tuple[int, ...] | None = None


def use(op, *inputs, outputs=1, **attributes):
    """One node for `side_by_side`. An input is an array, a `Fixed`, a `Dynamic` or None."""
    return op, inputs, outputs, attributes


def side_by_side(uses, opset=21):
    """A model of unconnected nodes, each named after its position and attributes, and its inputs."""
    nodes, feeds, shapes, constants = [], {}, {}, {}
    for number, (op, inputs, outputs, attributes) in enumerate(uses):
        names = ["" if given is None else f"x{number}_{i}" for i, given in enumerate(inputs)]
        for name, given in zip(names, inputs, strict=True):
            if isinstance(given, Fixed):
                constants[name] = given.array
            elif isinstance(given, Dynamic):
                feeds[name] = given.array
                shapes[name] = [
                    f"{name}_{axis}" if given.axes is None or axis in given.axes else size
                    for axis, size in enumerate(given.array.shape)
                ]
            elif given is not None:
                feeds[name] = np.asarray(given)
        label = f"{number} {op} {attributes}"
        nodes.append(node(op, names, [f"{label} [{i}]" for i in range(outputs)], label, **attributes))
    results = [name for each in nodes for name in each.output]
    return make_model(nodes, feeds, results, shapes, opset, **constants), tuple(feeds.values())


def input_names(model):
    initialized = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in initialized]


def reference(model):
    """The model as a function of its inputs, run by onnx.reference."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda *args: tuple(
        map(np.asarray, evaluator.run(None, dict(zip(input_names(model), args, strict=True))))
    )


def runtime(model):
    """The same, by ONNX Runtime, as the graph is written. See `runtime_saturates` for signed weights."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda *args: tuple(session.run(None, dict(zip(input_names(model), args, strict=True))))


def runtime_saturates():
    """Without VNNI, ONNX Runtime's sums of products are exact only if signed weights fit in 7 bits."""
    a, b = np.full((4, 64), 255, u8), np.full((64, 16), 127, i8)
    (sums,) = runtime(make_model([node("MatMulInteger", ["a", "b"], ["y"])], {"a": a}, b=b))(a)
    return bool((sums != 64 * 255 * 127).any())


def build(nodes, feeds, outputs=("y",), shapes=None, other_args=(), opset=21, oracle=None, **constants):
    """An example that is compiled once for its declared `shapes`. Contrib operators need ONNX Runtime."""
    model = make_model(nodes, feeds, outputs, shapes, opset, **constants)
    oracle = oracle or (runtime if any(n.domain for n in nodes) else reference)
    args = tuple(np.asarray(value) for value in feeds.values())
    return Example(model, args, other_args=other_args, specialize=False, reference=oracle(model))
