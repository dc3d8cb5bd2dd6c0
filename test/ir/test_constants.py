"""Constants survive the trip into IR and back, weights are shared, and contexts are freed."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch_mlir import ir

from quantir import dialects
from quantir.arithmetic import Scheme, numpy_dtype, to_container
from quantir.graph.contractions import Matmul
from quantir.graph.quantization import Quantize
from quantir.ir import bridge
from quantir.ir.constants import constant, digest, elements, value_of
from quantir.ir.traversal import walk
from test.modules import build, lowered, scratch_module

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "uint16",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int4",
    "float8_e4m3fn",
]


def torch_literal(array):
    signless = elements(array).type.element_type
    element = ir.IntegerType.get_unsigned(8) if to_container(array).dtype == np.uint8 else signless
    type_ = bridge.torch_type(array.shape, element)
    attributes = {"value": elements(array, bridge.unpack(type_)[1])}
    return ir.Operation.create("torch.vtensor.literal", [type_], attributes=attributes).result


def test_every_dtype_and_size_comes_back():
    rng = np.random.default_rng(0)
    with scratch_module():
        for dtype in map(numpy_dtype, DTYPES):
            for shape in [(), (0, 3), (3,), (2, 60), (40, 60)]:
                for values in (rng.integers(0, 8, shape) * 0.5, np.ones(shape)):
                    array = np.asarray(values).astype(dtype).T
                    for make in (constant, torch_literal):
                        result = value_of(make(array))
                        assert (result.shape, result.tobytes()) == (
                            array.shape,
                            to_container(array).tobytes(),
                        )


@pytest.mark.parametrize("value", [-0.0, np.inf, np.nan, 1e-40])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_special_floats_keep_their_bits(value, dtype):
    with scratch_module():
        for array in (np.array([value, 1], numpy_dtype(dtype)), np.array([value] * 2, numpy_dtype(dtype))):
            assert value_of(constant(array)).tobytes() == array.tobytes()


def test_weights_are_shared_and_equal_ones_are_one_attribute():
    weight = np.arange(4096, dtype=np.float32)
    with scratch_module():
        assert np.shares_memory(value_of(constant(weight)), weight)
        assert elements(weight) == elements(weight.copy()) != elements(weight + 1)
    assert weight.flags.writeable


def test_weights_survive_printing_and_decide_the_digest():
    weight = np.arange(4096, dtype=np.float32)
    first, same, other = (build(lambda w=w: constant(w)) for w in (weight, weight.copy(), weight + 1))
    assert digest(first) == digest(same) != digest(other)
    (parsed,) = walk(module := dialects.parse(str(first)), "arith.constant")
    np.testing.assert_array_equal(value_of(parsed.result), weight)
    assert module.operation.verify()


def test_modules_lower_in_parallel_and_take_their_contexts_with_them():
    def lower(seed):
        weight, x = np.full((64, 64), seed, np.float32), np.zeros((2, 64), np.float32)

        def body(x):
            product = dialects.build(Matmul(weight.dtype), x, weight)
            return dialects.build(Quantize(Scheme("i8"), (0, 0)), product, np.float32(0.5), np.int32(0))

        module = lowered(body, x)
        return weakref.ref(module.context), weakref.ref(weight)

    with ThreadPoolExecutor(4) as pool:
        references = [reference for pair in pool.map(lower, range(8)) for reference in pair]
    gc.collect()
    assert [reference() for reference in references] == [None] * 16
