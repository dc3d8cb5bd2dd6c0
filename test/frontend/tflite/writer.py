"""Writes .tflite files with the schema that LiteRT ships, and runs them on its reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quantir

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
NONE, RELU, RELU1, RELU6 = range(4)
_OPTIONS = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"], "POOL2D"),
    **dict.fromkeys(
        ["MEAN", "SUM", *(f"REDUCE_{f}" for f in ("MAX", "MIN", "PROD", "ANY", "ALL"))], "REDUCER"
    ),
    "L2_NORMALIZATION": "L2NORM",
}
_RECORDS = {name.upper(): name for name in vars(schema.BuiltinOptions)}


class Graph:
    """Tensors are numbers. Those that are given no parameters get random ones that suit `dtype`."""

    def __init__(self, dtype="int8", seed=0, parent=None):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)
        self.tensors, self.operators, self.inputs, self.outputs, self.arrays = [], [], [], [], []
        self.model = parent.model if parent else schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(schema.SubGraphT(self.tensors, self.inputs, self.outputs, self.operators))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def random(self, shape, dtype):
        if (dtype := np.dtype(dtype)).kind in "fb":
            return (
                self.rng.normal(size=shape) * 2 if dtype.kind == "f" else self.rng.random(shape) < 0.5
            ).astype(dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else (-99, 99)
        return self.rng.integers(low, high, shape, dtype, endpoint=True)

    def tensor(self, shape=(), scale=None, zero_point=None, dtype=None, axis=0, span=12, **fields):
        """Its codes cover about `span`. A size of -1 is dynamic."""
        dtype, parameters = np.dtype(dtype or self.dtype), None
        if scale is not None or (dtype.kind in "iu" and dtype.itemsize < 4):
            scale = span * self.rng.uniform(0.5, 1.5) / 256**dtype.itemsize if scale is None else scale
            if zero_point is None:
                zero_point = self.size(-60, 60) + 128 * (dtype.kind == "u") if dtype.itemsize == 1 else 0
            scales = np.atleast_1d(np.float32(scale))
            zero_points = np.full(len(scales), zero_point, np.int64)
            parameters = schema.QuantizationParametersT(
                None, None, scales, zero_points, quantizedDimension=axis
            )
        fields = {
            "name": f"t{len(self.tensors)}",
            "type": getattr(schema.TensorType, dtype.name.upper()),
        } | fields
        signature = list(shape) if -1 in shape else None
        sizes = [abs(size) for size in shape]
        self.tensors.append(
            schema.TensorT(sizes, quantization=parameters, shapeSignature=signature, **fields)
        )
        return len(self.tensors) - 1

    def scale(self, tensor):
        return self.tensors[tensor].quantization.scale

    def like(self, tensor):
        """The keywords for a tensor of the same type and parameters."""
        declared = self.tensors[tensor]
        dtype = next(name for name, code in vars(schema.TensorType).items() if code == declared.type).lower()
        if declared.quantization is None:
            return {"dtype": dtype}
        return {"dtype": dtype, "scale": self.scale(tensor), "zero_point": declared.quantization.zeroPoint[0]}

    def input(self, shape, array=None, **keywords):
        self.inputs.append(tensor := self.tensor(shape, **keywords))
        sizes = [3 if size == -1 else size for size in shape]
        self.arrays.append(self.random(sizes, keywords.get("dtype", self.dtype)) if array is None else array)
        return tensor

    def constant(self, array, shape=None, **keywords):
        array = array if isinstance(array, np.ndarray) else np.array(array, np.int32)
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        keywords = {"dtype": array.dtype, "buffer": len(self.model.buffers) - 1} | keywords
        return self.tensor(shape or array.shape, **keywords)

    def weights(self, x, shape, axis=0, per_channel=True, form=None, bias=None):
        """A weight and a bias that keep a layer's result about as large as its input `x`."""
        form, channels = form or {"i": "int8", "u": "uint8", "f": "float32"}[self.dtype.kind], shape[axis]
        gain, offsets = (channels / np.prod(shape)) ** 0.5, self.rng.normal(size=channels) / 4
        if form.startswith("float"):
            weight = self.constant((self.rng.normal(size=shape) * gain).astype(form))
            if form == "float16":
                weight = self.op("DEQUANTIZE", [weight], shape=shape)
            return [weight, self.constant(offsets.astype(np.float32))]
        scales = self.rng.uniform(0.5, 1.5, channels if per_channel and form != "uint8" else 1) * gain / 74
        keywords = {"scale": scales, "zero_point": self.size(120, 136) * (form == "uint8"), "axis": axis}
        codes = self.random(shape, "uint8" if form == "uint8" else "int8").clip(-127)
        if form == "int4":
            nibbles = np.append(codes.view(np.uint8) >> 4, np.zeros(codes.size % 2, np.uint8))
            codes, keywords["scale"] = (nibbles[::2] | nibbles[1::2] << 4).view(np.int8), scales * 16
            keywords["type"] = schema.TensorType.INT4
        weight = self.constant(codes, shape, **keywords)
        if self.dtype.kind == "f":
            return [weight, self.constant(offsets.astype(np.float32))]
        steps = self.scale(x) * self.scale(weight)
        bias = bias or ("int64" if self.dtype == np.int16 else "int32")
        return [weight, self.constant((offsets / steps).astype(bias), scale=steps)]

    def add(self, name, inputs, outputs, options=None, custom=None):
        code = schema.BuiltinOperator.CUSTOM if custom is not None else getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        if record := _RECORDS.get(_OPTIONS.get(name, name).replace("_", "") + "OPTIONS"):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, record)
            operator.builtinOptions = getattr(schema, record + "T")(**options or {})
        operator.customOptions = custom and np.frombuffer(custom, np.uint8)
        self.operators.append(operator)
        version = 2 if name == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom and name, version, code))
        return outputs

    def op(self, name, /, inputs, options=None, **result):
        """An input that is a list becomes an int32 constant."""
        inputs = [self.constant(x) if isinstance(x, list | np.ndarray) else x for x in inputs]
        return self.add(
            name, inputs, [self.tensor(**{"name": f"{name}_{len(self.tensors)}"} | result)], options
        )[0]

    def move(self, name, inputs, options=None):
        """An op whose result has the parameters of its first input."""
        return self.op(name, inputs, options, **self.like(inputs[0]))

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def save(self, folder, *outputs):
        self.outputs += outputs
        (path := folder / "model.tflite").write_bytes(self.bytes())
        return path


def litert(path, kernels=OpResolverType.BUILTIN_REF):
    """A function that runs the model on the reference kernels, and keeps its state from call to call."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels, num_threads=1)
    interpreter.allocate_tensors()

    def run(*arrays):
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        if resized := [(each["index"], x.shape) for each, x in inputs if tuple(each["shape"]) != x.shape]:
            for index, shape in resized:
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
        for each, x in inputs:
            interpreter.set_tensor(each["index"], x)
        interpreter.invoke()
        return tuple(interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details())

    return run


def assert_same(compiled, results, expected, tolerance=2e-5):
    """Integers have the same bits. Floats may be summed in another order."""
    assert isinstance(results, tuple)
    for spec, actual, wanted in zip(compiled.signature.returned, results, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=spec.name, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, spec.name, strict=True)


def check(graph, folder, *outputs, tolerance=2e-5, **options):
    """Compile the graph, and compare it with LiteRT on its random inputs."""
    path = graph.save(folder, *outputs)
    compiled = quantir.compile(path, cache=False, **options)
    assert_same(compiled, compiled(*graph.arrays), litert(path)(*graph.arrays), tolerance)
    return compiled
