"""If, Loop, Scan and sequences, against ONNX Runtime. A model is compiled once, and called several times."""

import os
import signal
import threading

import numpy as np
import onnx
import pytest

import quantir
from e2e_tests.onnx_builders import runtime
from quantir.runtime.cpu import CpuExecutable, Guard

slow = pytest.mark.slow


def normal(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def int64(values):
    return np.array(values, np.int64)


def parse(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def assert_matches_onnx_runtime(model, calls, atol=1e-5):
    compiled, oracle = quantir.compile(model, cache=False), runtime(model)
    guarded = CpuExecutable(compiled.program, compiled.signature, Guard.AFTER)
    for feeds in calls:
        expected = oracle(*feeds.values())
        for results in (compiled(**feeds), guarded.run(list(feeds.values()), 2)):
            for ours, theirs in zip(results, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-4, atol, strict=True)
    return compiled


def test_if_takes_the_branch_that_the_values_choose_though_their_shapes_differ():
    model = parse("""
    g (float[n, 4] x) => (float[?, 4] y) <float zero = {0}, int64[1] first = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = twice () => (float[?, 4] a) { a = Concat <axis = 0> (x, x) },
            else_branch = mean () => (float[?, 4] b) { b = ReduceMean(x, first) }
        >
        y = Tanh(chosen)
    }""")
    assert_matches_onnx_runtime(
        model, [{"x": normal(n, 4) + shift} for n, shift in [(3, 2), (3, -2), (7, 2)]]
    )


def test_if_may_only_choose_between_tensors_of_other_sizes():
    model = parse("""
    g (bool which, float[n] x, float[m] y) => (float[?] z) {
        z = If(which) <
            then_branch = t () => (float[?] a) { a = Identity(x) },
            else_branch = e () => (float[?] b) { b = Identity(y) }
        >
    }""")
    calls = [{"which": np.array(which), "x": normal(2), "y": normal(70, seed=1)} for which in (True, False)]
    assert_matches_onnx_runtime(model, calls)


def test_a_branch_may_name_its_outputs_as_its_node_does():
    """Optimum's merged decoders do."""
    model = parse("""
    g (bool which, float[n] x) => (float[n] y) {
        y = If(which) <
            then_branch = t () => (float[n] y) { y = Neg(x) },
            else_branch = e () => (float[n] y) { y = Abs(x) }
        >
    }""")
    assert_matches_onnx_runtime(
        model, [{"which": np.array(which), "x": normal(3)} for which in (True, False)]
    )


def test_loop_takes_its_trip_count_at_run_time_and_stacks_its_scan_output():
    model = parse(
        """
    g (int64 trips, float[n, 4] x) => (float[n, 4] last, float[?, n, 4] history) {
        last, history = Loop(trips, "", x) <
            body = step (int64 i, bool go, float[n, 4] h) => (bool more, float[n, 4] next, float[n, 4] seen) {
                more = Identity(go)
                product = MatMul(h, w)
                offset = Cast <to = 1> (i)
                shifted = Add(product, offset)
                next = Sin(shifted)
                seen = Neg(next)
            }
        >
    }""",
        w=normal(4, 4, scale=0.2),
    )
    calls = [{"trips": int64(trips), "x": normal(n, 4)} for trips, n in [(1, 2), (5, 3), (300, 2)]]
    assert_matches_onnx_runtime(model, calls, atol=1e-4)


def test_loop_stops_when_its_condition_turns_false_and_may_not_run_at_all():
    model = parse("""
    g (float[n] x) => (float[n] y, int64 count)
    <float one = {1}, float half = {0.5}, int64 zero = {0}, int64 up = {1}> {
        top = ReduceMax <keepdims = 0> (x)
        large = Greater(top, one)
        y, count = Loop("", large, x, zero) <
            body = halve (int64 i, bool go, float[n] v, int64 k)
                => (bool more, float[n] smaller, int64 next) {
                smaller = Mul(v, half)
                next = Add(k, up)
                peak = ReduceMax <keepdims = 0> (smaller)
                more = Greater(peak, one)
            }
        >
    }""")
    assert_matches_onnx_runtime(model, [{"x": np.float32(x)} for x in ([3, 100], [0.5, 0.25, -7], [1e9])])


def test_scan_carries_its_state_over_a_symbolic_length():
    model = parse("""
    g (float[3] start, float[t, 3] x) => (float[3] last, float[t, 3] smoothed) <float decay = {0.75}> {
        last, smoothed = Scan(start, x) <
            num_scan_inputs = 1,
            body = step (float[3] state, float[3] row) => (float[3] next, float[3] out) {
                kept = Mul(state, decay)
                next = Add(kept, row)
                out = Tanh(next)
            }
        >
    }""")
    assert_matches_onnx_runtime(model, [{"start": normal(3), "x": normal(t, 3, seed=t)} for t in (1, 6, 400)])


def test_sequence_grows_inside_a_loop_and_is_concatenated():
    model = parse("""
    g (int64 trips, float[n] x) => (float[?] y, int64 length) {
        empty = SequenceEmpty <dtype = 1> ()
        parts = Loop(trips, "", empty) <
            body = step (int64 i, bool go, seq(float[n]) before) => (bool more, seq(float[n]) after) {
                more = Identity(go)
                offset = Cast <to = 1> (i)
                part = Add(x, offset)
                after = SequenceInsert(before, part)
            }
        >
        y = ConcatFromSequence <axis = 0> (parts)
        length = SequenceLength(parts)
    }""")
    assert_matches_onnx_runtime(
        model, [{"trips": int64(trips), "x": normal(n)} for trips, n in [(1, 3), (5, 2)]]
    )


@slow
def test_loops_and_branches_nest_and_carried_values_change_their_sizes():
    model = parse("""
    g (int64 trips, float[n, 2] x) => (float[?, ?] wide, float[?, ?] tall, float[?] totals)
    <int64 two = {2}, int64 zero = {0}> {
        wide, tall, totals = Loop(trips, "", x, x) <
            body = outer (int64 i, bool go, float[?, ?] a, float[?, ?] b)
                => (bool more, float[?, ?] a2, float[?, ?] b2, float total) {
                more = Identity(go)
                parity = Mod(i, two)
                even = Equal(parity, zero)
                a2 = If(even) <
                    then_branch = t () => (float[?, ?] p) { p = Concat <axis = 1> (a, x) },
                    else_branch = e () => (float[?, ?] q) { q = Neg(a) }
                >
                b2 = Loop(i, "", b) <
                    body = inner (int64 j, bool on, float[?, ?] c) => (bool again, float[?, ?] c2) {
                        again = Identity(on)
                        mean = ReduceMean(c)
                        row = Mul(x, mean)
                        c2 = Concat <axis = 0> (c, row)
                    }
                >
                total = ReduceSum <keepdims = 0> (b2)
            }
        >
    }""")
    assert_matches_onnx_runtime(
        model, [{"trips": int64(t), "x": normal(n, 2)} for t, n in [(5, 3), (1, 1), (9, 40)]]
    )


def test_carried_values_may_trade_places():
    model = parse("""
    g (int64 trips, float[n] x, float[m] y) => (float[?] p, float[?] q) {
        p, q = Loop(trips, "", x, y) <
            body = step (int64 i, bool go, float[?] a, float[?] b) => (bool more, float[?] c, float[?] d) {
                more = Identity(go)
                c = Identity(b)
                d = Add(a, a)
            }
        >
    }""")
    assert_matches_onnx_runtime(
        model, [{"trips": int64(t), "x": normal(3), "y": normal(5)} for t in (-1, 0, 1, 4)]
    )


@slow
def test_a_scan_output_may_have_a_size_that_only_the_body_knows():
    model = parse("""
    g (int64 trips, int64[2] ends, float[n] x) => (float[?, ?] rows) <int64[1] first = {0}> {
        rows = Loop(trips, "") <
            body = step (int64 i, bool go) => (bool more, float[?] row) {
                more = Identity(go)
                at = Unsqueeze(i, first)
                end = Gather(ends, at)
                row = Slice(x, first, end)
            }
        >
    }""")
    compiled = assert_matches_onnx_runtime(
        model, [{"trips": int64(2), "ends": int64([3, 3]), "x": normal(5)}]
    )
    with pytest.raises(quantir.InputError, match="changes its shape"):
        compiled(int64(2), int64([3, 2]), normal(5))


@slow
def test_scan_takes_axes_and_directions():
    model = parse("""
    g (float[3] start, float[3, t] x, float[t, 3] y) => (float[3] last, float[3, t] a, float[t, 3] b) {
        last, a, b = Scan(start, x, y) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = step (float[3] s, float[3] u, float[3] v) => (float[3] next, float[3] p, float[3] q) {
                p = Mul(s, u)
                next = Add(p, v)
                q = Tanh(next)
            }
        >
    }""")
    assert_matches_onnx_runtime(
        model, [{"start": normal(3), "x": normal(3, t), "y": normal(t, 3)} for t in (1, 5)]
    )


@slow
def test_a_loop_reads_the_sequence_that_it_builds_from_parts_of_many_sizes():
    model = parse("""
    g (float[2, n] x, int64 each, int64 at) => (float[2, ?] joined, float[2, ?] picked, float[2, ?] rest)
    <int64 zero = {0}, int64 last = {-1}> {
        parts = SplitToSequence <axis = 1> (x, each)
        count = SequenceLength(parts)
        empty = SequenceEmpty()
        built = Loop(count, "", empty) <
            body = step (int64 i, bool go, seq(float) before) => (bool more, seq(float) after) {
                more = Identity(go)
                part = SequenceAt(parts, i)
                later = Greater(i, zero)
                after = If(later) <
                    then_branch = t () => (seq(float) p) {
                        previous = SequenceAt(before, last)
                        top = ReduceMax(previous)
                        shifted = Add(part, top)
                        p = SequenceInsert(before, shifted, last)
                    },
                    else_branch = e () => (seq(float) q) { q = SequenceInsert(before, part) }
                >
            }
        >
        joined = ConcatFromSequence <axis = 1> (built)
        picked = SequenceAt(built, at)
        fewer = SequenceErase(built, at)
        rest = ConcatFromSequence <axis = -1> (fewer)
    }""")
    calls = [
        {"x": normal(2, n), "each": int64(each), "at": int64(at)} for n, each, at in [(7, 3, 1), (4, 1, -4)]
    ]
    compiled = assert_matches_onnx_runtime(model, calls)
    with pytest.raises(quantir.InputError, match="outside a sequence"):
        compiled(normal(2, 7), int64(3), int64(3))


def test_only_the_branch_that_is_taken_can_fail():
    model = parse("""
    g (int64 which, int64 at, float[3] x) => (float y) <int64 zero = {0}, int64[1] five = {5}> {
        negative = Less(which, zero)
        positive = Greater(which, zero)
        y = If(positive) <
            then_branch = t () => (float a) { a = Gather(x, at) },
            else_branch = e () => (float b) {
                b = If(negative) <
                    then_branch = impossible () => (float c) { r = Reshape(x, five) c = Gather(r, zero) },
                    else_branch = total () => (float d) { d = ReduceSum <keepdims = 0> (x) }
                >
            }
        >
    }""")
    compiled, x = quantir.compile(model, cache=False), normal(3)
    assert compiled(int64(1), int64(2), x) == (x[2],)
    assert compiled(int64(0), int64(9), x)[0] == pytest.approx(x.sum())
    for which, problem in ((1, "out of range"), (-1, "Reshape")):
        with pytest.raises(quantir.InputError, match=problem):
            compiled(int64(which), int64(9), x)


def test_of_branches_that_differ_in_rank_the_squeezed_one_is_compiled():
    model = parse("""
    g (float[2, n] x) => (float[2] y) <int64[1] one = {1}> {
        size = Shape <start = 1> (x)
        is_one = Equal(size, one)
        y = If(is_one) <
            then_branch = t () => (float[2] a) { a = Squeeze(x, one) },
            else_branch = e () => (float[2, n] b) { b = Identity(x) }
        >
    }""")
    compiled = quantir.compile(model, cache=False)
    np.testing.assert_array_equal(compiled(normal(2, 1))[0], normal(2), strict=True)
    with pytest.raises(quantir.InputError, match="only its then_branch is compiled"):
        compiled(normal(2, 3))


def test_a_quantized_matmul_in_a_loop_is_integer_and_its_weight_is_packed_ahead():
    model = parse(
        """
    g (int64 trips, float[n, 32] x) => (float[n, 32] y) <float step = {0.125}, float unit = {0.015625}> {
        w = DequantizeLinear(codes, unit)
        y = Loop(trips, "", x) <
            body = b (int64 i, bool go, float[n, 32] h) => (bool more, float[n, 32] next) {
                more = Identity(go)
                q = QuantizeLinear(h, step)
                d = DequantizeLinear(q, step)
                next = MatMul(d, w)
            }
        >
    }""",
        codes=np.random.default_rng(0).integers(-20, 20, (32, 32), np.int8),
    )
    compiled = assert_matches_onnx_runtime(model, [{"trips": int64(3), "x": normal(5, 32)}], atol=0)
    (contraction,) = compiled.report().contractions
    assert contraction.integer
    assert contraction.kernel != "vector-loops"
    assert not [kernel for kernel in compiled.program.kernels if "32x32" in kernel.description]


_COUNTING = """
g (int64 trips, float[n] x) => (float[n] y) {
    y = Loop(%s, "", x) <
        body = b (int64 i, bool go, float[n] h) => (bool more, float[n] next) {
            more = Identity(go)
            next = Cos(h)
        }
    >
}"""


def test_ctrl_c_stops_a_long_call_and_the_model_still_works():
    compiled = quantir.compile(parse(_COUNTING % "trips"), cache=False)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            compiled(int64(2**60), normal(4))
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_allclose(compiled(int64(1), normal(4))[0], np.cos(normal(4)), 1e-6)


def test_a_loop_that_cannot_end_is_refused():
    with pytest.raises(quantir.InvalidModelError, match="never ends"):
        quantir.compile(parse(_COUNTING % '""'), cache=False)
