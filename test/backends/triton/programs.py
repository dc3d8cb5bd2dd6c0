"""Compiles a function for the Triton back end, and compares it with eager mode."""

import torch

import quantir
from e2e_tests.builders import Fn
from quantir.runtime.triton.code import TritonCode


def build(function, *inputs, dynamic=(), target="sm_90"):
    """`dynamic` has the axes that may vary, for each input."""
    varying = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
    shapes = (varying,) if any(varying) else None
    model = Fn(lambda _, *arguments: function(*arguments))
    return quantir.compile(model, inputs, backend="triton", target=target, dynamic_shapes=shapes, cache=False)


def check(function, *inputs, others=(), tolerance=0, **options):
    compiled = build(function, *inputs, **options)
    for each in (inputs, *others):
        torch.testing.assert_close(compiled(*each), function(*each), rtol=0, atol=tolerance, equal_nan=True)
    return compiled


def code_of(compiled):
    return TritonCode.from_bytes(compiled.program.code)


def launches(compiled):
    return code_of(compiled).host.count("call.launch")


def kernels_of(compiled):
    return [contraction.kernel for contraction in compiled.report()]
