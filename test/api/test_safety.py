"""Generated code stays inside its buffers, refuses bad indices, and ignores the thread count."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import quantir
from e2e_tests.builders import I8, U8, Fn, dq, fq, ints, q, randn
from quantir import pipeline
from quantir.backends import cpu
from quantir.passes.options import PipelineOptions
from quantir.runtime.cpu import CpuExecutable, Guard
from quantir.runtime.targets import TARGETS, host_target, runs_here
from test.frontend.torch.eager import import_torch
from test.processes import in_fork


def convolutions(m, x):
    x = dq(q(F.conv2d(dq(x, 0.25, 7), dq(m.first, 2**-8, 0), padding=1), 2.0, 100, U8), 2.0, 100)
    x = dq(q(F.conv2d(x, dq(m.depthwise, 2**-8, 0), stride=2, padding=1, groups=19), 4.0, 128, U8), 4.0, 128)
    x = dq(q(F.conv2d(x, dq(m.full, 2**-10, 0), padding=1), 4.0, 128, U8), 4.0, 128)
    return F.max_pool2d(x, 3, 2, 1), x.sum((2, 3))


def attention(m, x):
    x = F.linear(fq(x, 0.125), dq(m.integer, 2**-7, 0))
    scores = torch.softmax(F.layer_norm(x, (35,)) @ x.transpose(0, 1) / 64, -1)
    return F.linear(F.gelu(scores @ x), dq(m.nibbles, 0.25, 0))


def lookup(m, ids):
    return F.embedding(ids, m.table)


CNN = Fn(
    convolutions, first=ints(I8, 19, 3, 3, 3), depthwise=ints(I8, 19, 1, 3, 3), full=ints(I8, 21, 19, 3, 3)
)
ATTENTION = Fn(attention, integer=ints(I8, 35, 37), nibbles=ints(I8, 11, 35, lo=-8, hi=7))
LOOKUP = Fn(lookup, table=randn(11, 13))
ROWS = (({0: Dim("rows", min=1)},),)

ODD_SHAPES = {
    "convolutions": (CNN, None, [ints(U8, 1, 3, 13, 11)]),
    "attention": (ATTENTION, None, [randn(29, 37)]),
    "dynamic attention": (ATTENTION, ROWS, [randn(rows, 37) for rows in (7, 1, 2, 15, 16, 17, 67)]),
    "lookup": (LOOKUP, ROWS, [torch.tensor([10, 0, 10]), torch.tensor([10])]),
}
RUNNABLE = [name for name, target in TARGETS.items() if runs_here(target)]


@pytest.mark.parametrize("name", ODD_SHAPES)
@pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[] if t == host_target().name else pytest.mark.slow) for t in RUNNABLE]
)
def test_kernels_stay_between_guard_pages(name, target):
    """Each buffer has its own pages, which start as NaNs, so reading what was never written shows too."""
    model, dynamic_shapes, inputs = ODD_SHAPES[name]
    imported = import_torch(model, (inputs[0],), None, dynamic_shapes=dynamic_shapes)
    module = pipeline.lower(imported, "linalg", PipelineOptions())
    options = cpu.CpuOptions(target=target, threads=2, isolate_buffers=True)
    program = cpu.compile_module(module, imported.signature, options)
    cases = [(x.numpy(), [y.numpy() for y in torch.utils._pytree.tree_leaves(model(x))]) for x in inputs]

    def run_guarded():
        for guard in (Guard.AFTER, Guard.BEFORE):
            executable = CpuExecutable(program, imported.signature, guard)
            for x, expected in cases:
                for actual, reference in zip(executable.run([x], 2), expected, strict=True):
                    # Softmax, layer norm and GELU round differently from PyTorch's; the rest is exact.
                    tolerance = 1e-4 * np.abs(reference).max() if model is ATTENTION else 0
                    np.testing.assert_allclose(actual, reference, rtol=0, atol=tolerance)

    assert in_fork(run_guarded) == 0


def test_results_do_not_depend_on_the_threads_at_compile_time_or_run_time():
    x = randn(301, 37)
    single, several = (quantir.compile(ATTENTION, (x,), threads=threads) for threads in (1, 5))
    expected = single(x)
    for threads in (1, 2, 3, 8):
        several.threads = threads
        assert torch.equal(several(x), expected)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(several, [x] * 24))


def test_a_bad_token_id_raises_and_leaves_the_model_usable():
    ids = torch.arange(5000) % 11
    compiled = quantir.compile(LOOKUP, (ids,), dynamic_shapes=ROWS)
    for bad in (11, -1, 2**32, 2**63 - 1, -(2**63)):
        for position in (0, 4999):
            with pytest.raises(quantir.InputError, match="embedding"):
                compiled(ids.index_fill(0, torch.tensor(position), bad))
    assert torch.equal(compiled(ids), LOOKUP(ids))


def test_the_garbage_collector_is_left_as_it_was():
    before, during = gc.get_threshold(), []
    with pytest.raises(quantir.UsageError):
        quantir.compile(object(), progress=lambda _: during.append(gc.get_threshold()))
    assert during[0] > before == gc.get_threshold()
