"""The node tests that the onnx package generates."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper


@functools.cache
def node_tests():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return {test.name.removeprefix("test_"): test for test in load_model_tests(kind="node")}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def load(name, constant_parameters=False):
    """The model, its inputs and its results. Small later inputs can be initializers, as in real files."""
    test = node_tests()[name]
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    inputs, outputs = ([as_array(value) for value in values] for values in test.data_sets[0])
    feeds = {}
    for index, (info, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        is_shape = model.graph.node[0].op_type in ("ConstantOfShape", "Range")
        if constant_parameters and (index or is_shape) and array.size <= 16:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
        else:
            feeds[info.name] = array
    return model, feeds, outputs


def has_tensors_only(name):
    """False for tests of sequences and optionals, and for those that repeat another, inlined."""
    values = [value for values in node_tests()[name].data_sets[0] for value in values]
    return "expanded" not in name and not any(value is None or isinstance(value, list) for value in values)
