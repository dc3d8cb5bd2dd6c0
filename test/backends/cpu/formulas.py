"""Compiles a function of one tensor for the CPU, and compares it with eager between guard pages."""

import numpy as np
import torch

from quantir import pipeline
from quantir.backends.cpu import CpuOptions, compile_module
from quantir.passes.options import PipelineOptions
from quantir.runtime.cpu import CpuExecutable, Guard
from test.frontend.torch.eager import import_torch

DYNAMIC = torch.export.Dim.DYNAMIC


class Formula(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def whole(*shape, seed=0):
    """Small whole numbers, whose float sums are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()


def lowered(function, x, dynamic=()):
    shapes = (dict.fromkeys(dynamic, DYNAMIC),) if dynamic else None
    imported = import_torch(Formula(function), (x,), None, dynamic_shapes=shapes)
    return pipeline.lower(imported, "linalg", PipelineOptions()), imported.signature


def check(function, *inputs, dynamic=(), exact=True, **options):
    """Compile for the first input, compare all with eager, and give the program."""
    module, signature = lowered(function, inputs[0], dynamic)
    program = compile_module(module, signature, CpuOptions(**options))
    executable = CpuExecutable(program, signature, Guard.AFTER)
    for x in inputs:
        (got,) = executable.run([x.numpy()], 2)
        np.testing.assert_allclose(
            got, function(x).numpy(), rtol=0 if exact else 1e-5, atol=0 if exact else 1e-6
        )
    return program
