"""Checks that TOSA and the CPU back end in fixed point agree, and what a module holds."""

import numpy as np
import torch

import quantir
from e2e_tests.tosa_tools import in_reference_model
from quantir.ir.traversal import entry_function, name_of, walk
from quantir.ir.types import dtype_of


def flat(results):
    leaves = torch.utils._pytree.tree_leaves(results)
    return [x.detach().numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in leaves]


def assert_same_bits(actual, expected):
    """`actual` has TOSA's types."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(ours.dtype), strict=True)


def run_everywhere(model, args, tools=(in_reference_model,)):
    """The results of the CPU back end in fixed point, which the tools must give too, and the TOSA."""
    module = quantir.lower(model, args, to="tosa")
    results = flat(quantir.compile(model, args, fixed_point=True, cache=False)(*args))
    for tool in tools:
        assert_same_bits(tool(module, args), results)
    return results, module


def op_counts(module):
    names = [name_of(op).removeprefix("tosa.") for op in walk(module)]
    return {name: names.count(name) for name in set(names)}


def floats_between_integer_layers(module):
    """The ops with float results that both depend on an integer contraction and lead to one."""
    ops = list(entry_function(module).regions[0].blocks[0].operations)
    layers = {op.results[0] for op in ops if name_of(op).endswith(("matmul", "conv2d", "conv3d"))}
    after, before = set(layers), set(layers)
    for op in ops:
        after.update(op.results if not after.isdisjoint(op.operands) else ())
    for op in reversed(ops):
        before.update(op.operands if not before.isdisjoint(op.results) else ())
    return [name_of(x.owner) for x in after & before if dtype_of(x).kind == "f"]
