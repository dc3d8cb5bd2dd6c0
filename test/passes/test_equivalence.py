"""Each function of the passes' lit tests computes the same results before and after its pass.

FileCheck says that a rewrite happened. This says that it was right, by running both versions through stock
MLIR.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from torch_mlir import ir

from e2e_tests.configs.linalg import Main
from quantir import dialects, pipeline
from quantir.ir.context import entered
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.options import PipelineOptions

LIT = Path(__file__).parents[1] / "lit" / "passes"
ABORTS = "check_that_fails"
FUNCTIONS = [
    pytest.param(path, name, id=f"{path.stem}-{name}")
    for path in sorted(LIT.glob("*.mlir"))
    if "!torch" not in path.read_text()
    for name in re.findall(r"func\.func @(\w+)", path.read_text())
    if name != ABORTS
]


def only_function(text, name):
    module = dialects.parse(text)
    with entered(module):
        for function in list(module.body.operations):
            if function.sym_name.value == name:
                function.sym_name = ir.StringAttr.get("main")
            else:
                function.operation.erase()
    return module


def random_input(type_, generator):
    """Floats are small multiples of 1/8 other than zero, which makes them usable as scales."""
    shape, dtype = [size or 3 for size in shape_of(type_)], dtype_of(type_)
    if dtype.kind == "f":
        return np.asarray(generator.choice([-1.5, -0.25, 0.125, 0.5, 1, 3], shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-128, 127) if dtype.itemsize == 1 else (-300, 300)
    return np.asarray(generator.integers(low, high, shape, endpoint=True), dtype)


def run(module, passes, inputs):
    pipeline.run_passes(module, [*passes, "lower-quantir"], PipelineOptions(), save_reproducer=False)
    with entered(module):
        return Main(module)(inputs)


@pytest.mark.parametrize(("path", "name"), FUNCTIONS)
def test_pass_keeps_results(path, name):
    text = path.read_text()
    pass_name = re.search(r"--([\w-]+)", text)[1]
    before, after = only_function(text, name), only_function(text, name)
    generator = np.random.default_rng(0)
    inputs = [random_input(type_, generator) for type_ in before.body.operations[0].type.inputs]

    expected, actual = run(before, [], inputs), run(after, [pass_name], inputs)

    # An integer sum is exact where the float sum that it replaces rounds.
    tolerance = 1e-5 if pass_name == "form-integer-contractions" else 0
    for old, new in zip(expected, actual, strict=True):
        np.testing.assert_allclose(new, old, rtol=tolerance, atol=0, strict=True)
