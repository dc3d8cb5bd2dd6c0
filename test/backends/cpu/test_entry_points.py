"""Several entry points in one program, and the layout of packed weights that lets them share those."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

import quantir
from quantir.backends.cpu import CpuOptions, ProgramBuilder
from quantir.runtime.cpu import CpuExecutable, Guard
from quantir.runtime.targets import TARGETS, runs_here
from test.backends.cpu.formulas import lowered, whole
from test.backends.cpu.harness import parse
from test.backends.cpu.test_contractions import MATMUL, codes, contraction, product, trained

WEIGHTS = {"int4": codes(np.int8, 64, 200, low=-8, high=7), "outliers": trained(132, 200)}


def matmul(rows, weight):
    a = codes(np.uint8, rows, len(weight))
    return a, parse(contraction(a, weight, product(a, weight), MATMUL), [weight])


def build(entry_points, **options):
    with closing(ProgramBuilder(CpuOptions(**options))) as builder:
        for name, (module, signature) in entry_points:
            builder.add(module, dataclasses.replace(signature, name=name))
        return builder.finish()


@pytest.mark.slow
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(
    "target", ["x86-64-v2", "x86-64-v3", "x86-64-v4-vnni", "armv8-dotprod", "armv8-i8mm"]
)
def test_a_packed_weight_is_the_same_for_any_rows_and_threads(target, kind):
    weight, packed, tiles = WEIGHTS[kind], set(), set()
    for rows, threads in [(1, 1), (1, 7), (3, 2), (60, 2)]:
        a, (module, signature) = matmul(rows, weight)
        emulate = not runs_here(TARGETS[target])
        program = build([("main", (module, signature))], target=target, threads=threads, emulate=emulate)
        (result,) = CpuExecutable(program, signature, Guard.AFTER).run([a], 2)
        np.testing.assert_array_equal(result, product(a, weight))
        packed.add(program.weights.tobytes())
        tiles.add(program.contractions[0].kernel.rpartition("x")[2])
    assert len(packed) == 1 < len(tiles)


def test_entry_points_share_weights_and_are_saved_together(tmp_path):
    weight, inputs = whole(32, 100), {"one": whole(1, 32), "many": whole(20, 32)}
    program = build((name, lowered(lambda x: x @ weight, x)) for name, x in inputs.items())
    assert weight.nbytes <= program.weights.size < 1.2 * weight.nbytes

    quantir.Compiled(program, program.entry_points[1]).save(tmp_path / "both.quantir")
    loaded = quantir.load(tmp_path / "both.quantir")
    assert loaded.signature.name == "many"
    for name, x in inputs.items():
        entry_point = loaded.entry_point(name)
        np.testing.assert_array_equal(entry_point(x), x @ weight)
        assert [each.entry_point for each in entry_point.report()] == [name]
    with pytest.raises(quantir.UsageError, match=r"no entry point 'main'\. It has: many, one"):
        loaded.entry_point("main")


def test_two_entry_points_cannot_have_one_name():
    with pytest.raises(quantir.UsageError, match="called 'twice' already"):
        build(("twice", matmul(rows, WEIGHTS["int4"])[1]) for rows in (1, 2))
