"""Comparing unconnected nodes, compiled as one model, with an oracle."""

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import runtime, side_by_side


def compiled_results(*uses, opset=21):
    model, args = side_by_side(uses, opset)
    return quantir.compile(model, cache=False)(*args)


def assert_like(oracle, *uses, opset=21):
    """Floats may differ as sums in another order and other approximations of exp and tanh do."""
    model, args = side_by_side(uses, opset)
    with np.errstate(all="ignore"):
        expected = oracle(model)(*args)
    results = quantir.compile(model, cache=False)(*args)
    for output, ours, theirs in zip(model.graph.output, results, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=output.name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=output.name, strict=True)


def assert_rejected(one, cause, opset=21):
    """ONNX Runtime and Quantir both refuse the node or its inputs."""
    model, args = side_by_side([one], opset)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        runtime(model)(*args)
    with pytest.raises((quantir.InputError, quantir.InvalidModelError), match=cause):
        quantir.compile(model, cache=False)(*args)


def assert_gives(cases, opset=21, rtol=0.0, atol=0.0):
    """Each case is a node and its expected results."""
    model, args = side_by_side([one for one, *_ in cases], opset)
    expected = [np.asarray(result) for _, *results in cases for result in results]
    results = quantir.compile(model, cache=False)(*args)
    for output, ours, theirs in zip(model.graph.output, results, expected, strict=True):
        assert ours.dtype == theirs.dtype, output.name
        ours, theirs = ours.astype(float), theirs.astype(float)
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=output.name, strict=True)


def assert_refused(one, error, cause, opset=21):
    with pytest.raises(error, match=cause):
        quantir.lower(side_by_side([one], opset)[0], to="imported")


def float_contractions(compiled):
    """Why each contraction that is not integer is not. There must be some contraction."""
    contractions = compiled.report().contractions
    assert contractions
    return [each.why for each in contractions if not each.integer]


def saved_bytes(compiled, folder):
    compiled.save(folder / "model.quantir")
    return (folder / "model.quantir").stat().st_size
