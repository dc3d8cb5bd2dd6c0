"""Building small modules with the dialect's builders, and running them with stock MLIR passes."""

from contextlib import contextmanager

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from e2e_tests.configs.linalg import Main
from quantir import pipeline
from quantir.arithmetic import to_container
from quantir.ir.context import entered, new_context
from quantir.ir.types import tensor_type
from quantir.passes.options import PipelineOptions


@contextmanager
def scratch_module():
    """An empty module in a new context, with the insertion point inside it."""
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield module


def build(body, *inputs, dynamic=False):
    """A module whose `@main` is `body` on tensors like `inputs`. `dynamic` hides every size but 1."""
    with scratch_module() as module:
        shapes = [[None if dynamic and size != 1 else size for size in x.shape] for x in inputs]
        types = [tensor_type(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
        func.FuncOp.from_py_func(*types, name="main")(lambda *arguments: body(*arguments))
    return module


def lowered(body, *inputs, dynamic=False):
    module = build(body, *inputs, dynamic=dynamic)
    pipeline.run_passes(module, ["lower-quantir", "clean-up", "check-contract"], PipelineOptions())
    return module


def run(body, *inputs, dynamic=False):
    module = lowered(body, *inputs, dynamic=dynamic)
    with entered(module):
        return Main(module)([to_container(x) for x in inputs])


def assert_same_bits(actual, expected):
    """Integers may differ in the sign of their dtype, and one NaN is as good as another."""
    assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize)
    actual = actual.view(expected.dtype)
    bits = f"u{expected.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), (
        f"at {np.argwhere(wrong)[:4].tolist()}: {actual[wrong][:4]} != {expected[wrong][:4]}"
    )
