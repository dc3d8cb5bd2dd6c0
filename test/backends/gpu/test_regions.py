"""Branches and loops on a Vulkan device. The conformance suite's `control_flow` family has more."""

import os
import signal
import threading

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import runtime, side_by_side, use
from quantir.backends.gpu.compiler import prepare
from quantir.backends.gpu.targets import VULKAN
from test.frontend.onnx.test_control_flow import int64, normal, parse

pytestmark = pytest.mark.usefixtures("vulkan")
slow = pytest.mark.slow

WALK = """
g (int64 trips, int64[2] start, int64[n] next) => (int64[2] last, int64[?, 2] path) {
    last, path = Loop(%s, "", start) <
        body = step (int64 i, bool go, int64[2] at) => (bool more, int64[2] to, int64[2] seen) {
            more = Identity(go)
            to = Gather(next, at)
            seen = Identity(at)
        }
    >
}"""


@pytest.fixture(scope="module")
def walk():
    return quantir.compile(parse(WALK % "trips"), backend="vulkan")


def assert_walks(walk, trips):
    args = int64(trips), int64([0, 2]), int64([1, 2, 3, 4, 0])
    for ours, theirs in zip(walk(*args), runtime(parse(WALK % "trips"))(*args), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("trips", [0, 1, 2, 11])
def test_a_stack_outgrows_its_room(walk, trips):
    assert_walks(walk, trips)


def test_a_bad_index_ends_the_loop(walk):
    with pytest.raises(quantir.InputError, match=r"`to`.* out of range"):
        walk(int64(2**60), int64([0, 0]), int64([1, 2, 9]))
    assert_walks(walk, 3)


def test_ctrl_c_stops_a_loop_each_time(walk):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(2):
            timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                walk(int64(2**60), int64([0, 1]), int64([1, 0]))
            timer.join()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_walks(walk, 3)


def test_what_iree_is_given_does_not_grow_with_the_trip_count():
    models = [parse(WALK % "count", count=int64(count)) for count in (3, 5000)]
    short, long = (prepare(quantir.lower(model, to="linalg"), VULKAN).source for model in models)
    assert short.count(b"\n") == long.count(b"\n")


@slow
def test_sizes_that_loops_compute_and_read_back():
    """Each of IREE's faults with scalars and with command buffers gave a wrong answer or an error here."""
    model = parse("""
    g (float[2, n] x, int64 each) => (float[2, ?] joined) <int64 zero = {0}, int64 last = {-1}> {
        parts = SplitToSequence <axis = 1> (x, each)
        count = SequenceLength(parts)
        start = SequenceConstruct(x)
        built = Loop(count, "", start) <
            body = step (int64 i, bool go, seq(float) before) => (bool more, seq(float) after) {
                more = Identity(go)
                part = SequenceAt(parts, i)
                previous = SequenceAt(before, last)
                top = ReduceMax(previous)
                shifted = Add(part, top)
                after = SequenceInsert(before, shifted, last)
            }
        >
        joined = ConcatFromSequence <axis = 1> (built)
    }""")
    compiled = quantir.compile(model, backend="vulkan")
    for args in [(normal(2, 7), int64(3)), (normal(2, 2), int64(1))]:
        np.testing.assert_array_equal(*compiled(*args), *runtime(model)(*args), strict=True)


@slow
def test_a_choice_between_tensors_that_are_already_there():
    model = parse("""
    g (bool first, float[n] x, float[m] y) => (float[?] z) {
        chosen = If(first) <
            then_branch = t () => (float[n] a) { a = Identity(x) },
            else_branch = e () => (float[m] b) { b = Neg(y) }
        >
        z = If(first) <
            then_branch = u () => (float[?] c) { c = Identity(chosen) },
            else_branch = v () => (float[n] d) { d = Identity(x) }
        >
    }""")
    compiled, x = quantir.compile(model, backend="vulkan"), normal(3)
    for first in (True, False):
        np.testing.assert_array_equal(*compiled(np.array(first), x, normal(0)), x, strict=True)


@slow
def test_sizes_from_values_that_turn_out_to_be_a_static_zero():
    uses = [use("Unique", normal(0), outputs=4), use("NonMaxSuppression", normal(1, 5, 4), normal(1, 2, 5))]
    model, args = side_by_side(uses)
    shapes = [result.shape for result in quantir.compile(model, backend="vulkan")(*args)]
    assert shapes == [(0,)] * 4 + [(0, 3)]
