"""Eager mode as the oracle."""

import torch

import quantir
from e2e_tests.builders import Fn
from quantir.frontend.torch import export_model, import_program


def module_of(function):
    return function if isinstance(function, torch.nn.Module) else Fn(lambda m, *inputs: function(*inputs))


def import_torch(model, args=(), kwargs=None, *, dynamic_shapes=None):
    """The importer's own result, before any pass."""
    return import_program(export_model(model, args, kwargs, dynamic_shapes))


def compiled_from(function, *inputs, **options):
    return quantir.compile(module_of(function), inputs, cache=False, **options)


def assert_like_eager(function, *inputs, rtol=0, atol=0):
    """Results in a dict are all compared, so that a failure names each one that differs."""
    actual, expected = compiled_from(function, *inputs)(*inputs), function(*inputs)
    if not isinstance(expected, dict):
        actual, expected = {"result": actual}, {"result": expected}
    differences = []
    for name in expected:
        try:
            torch.testing.assert_close(actual[name], expected[name], rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            differences.append(f"{name}: {' '.join(str(error).split())}")
    assert not differences, "\n".join(differences)
