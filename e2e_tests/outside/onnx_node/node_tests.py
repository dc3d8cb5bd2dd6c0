"""The node tests that the onnx package generates, as conformance cases."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

from ...framework import Allowance, Case, Example
from ...onnx_builders import reference

EXACT = re.compile(r"(de|dynamic)?quantizelinear|qlinear|(conv|matmul)integer|cast")

# Two steps of each type: the expected values are themselves computed in half precision. For bfloat16, the
# onnx package's own runner allows the same.
_HALF_PRECISION = {"float16": 2**-9, "bfloat16": 2**-6}

# These store the results of LogSoftmax, but their graphs round a sum to 1 before they take its logarithm.
# onnx.reference gives what the graphs compute.
_STORES_ANOTHER_RESULT = re.compile(r"logsoftmax_small_log_probability_.*_expanded(_ver18)?")


@functools.cache
def node_tests():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return {test.name.removeprefix("test_"): test for test in load_model_tests(kind="node")}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_tensor(value):
    return value is not None and not isinstance(value, list)


def parameters(name):
    """The positions of the small later inputs, which in a real file would be initializers."""
    test = node_tests()[name]
    first = 0 if test.model.graph.node[0].op_type in ("ConstantOfShape", "Range") else 1
    inputs = list(enumerate(test.data_sets[0][0]))[first:]
    return [index for index, value in inputs if _is_tensor(value) and as_array(value).size <= 16]


def load(name, constant_parameters=False):
    """The model, its inputs and its results."""
    test = node_tests()[name]
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    (data,) = test.data_sets
    inputs, outputs = ([as_array(v) if _is_tensor(v) else v for v in values] for values in data)
    feeds = dict(zip((info.name for info in model.graph.input), inputs, strict=True))
    for index in parameters(name) if constant_parameters else ():
        key = model.graph.input[index].name
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(key), key))
    return model, feeds, outputs


def has_tensors_only(name):
    """False for tests of sequences and optionals."""
    values = [value for values in node_tests()[name].data_sets[0] for value in values]
    return all(map(_is_tensor, values))


def _allowance(name):
    test = node_tests()[name]
    if EXACT.match(name) or not has_tensors_only(name):
        return None
    dtypes = {as_array(value).dtype.name for value in test.data_sets[0][1]}
    proportional = max(_HALF_PRECISION.get(dtype, test.rtol) for dtype in dtypes)
    return Allowance("the test's own tolerance", absolute=test.atol, proportional=proportional)


def _example(name, constant_parameters):
    model, feeds, expected = load(name, constant_parameters)
    oracle = reference(model) if _STORES_ANOTHER_RESULT.fullmatch(name) else lambda *_: tuple(expected)
    return Example(model, tuple(feeds.values()), specialize=False, reference=oracle)


def node_case(name, constant_parameters=False):
    label, family = (f"{name}_constant", "constant") if constant_parameters else (name, "given")
    build = functools.partial(_example, name, constant_parameters)
    return Case(label, family, build, source="onnx", allowance=_allowance(name))
