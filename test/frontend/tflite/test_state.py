"""Models that keep state from call to call, and models with subgraphs."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import quantir
from test.frontend.tflite.writer import RELU, Graph, assert_same, litert

slow = pytest.mark.slow


def assert_streams(g, path, calls=5):
    compiled, reference = quantir.compile(path), litert(path)
    for _ in range(calls):
        arrays = [g.random(x.shape, x.dtype) for x in g.arrays]
        assert_same(compiled, compiled(*arrays), reference(*arrays))


@pytest.mark.parametrize(
    ("dtype", "form"),
    [("int8", "int8"), *(pytest.param("float32", form, marks=slow) for form in ("float32", "int8"))],
)
def test_svdf_remembers_its_features(tmp_path, dtype, form):
    g = Graph(dtype)
    x, is_integer = g.input([2, 20]), dtype == "int8"
    features = g.weights(x, [64, 20], form=form, per_channel=False)[0]
    if is_integer:
        times, bias = g.constant(g.random([64, 4], "int16") // 8, span=8), g.constant(g.random([32], "int32"))
    else:
        times, bias = g.weights(x, [64, 4], form=form, per_channel=False)[0], g.random([32], dtype)
    state = g.tensor([2, 64 * 4], dtype="int16" if is_integer else dtype, span=30, isVariable=True)
    y = g.op("SVDF", [x, features, times, bias, state], {"rank": 2, "fusedActivationFunction": RELU})
    assert_streams(g, g.save(tmp_path, y), calls=40)


@pytest.mark.parametrize(("form", "time_major"), [("float32", False), pytest.param("int8", True, marks=slow)])
def test_an_lstm_carries_its_state_to_the_next_call(tmp_path, form, time_major):
    g = Graph("float32")
    x = g.input([3, 2, 5] if time_major else [2, 3, 5])
    layers = [g.weights(x, [4, size], form=form, per_channel=False) for size in [5] * 4 + [4] * 4]
    weights, biases = zip(*layers, strict=True)
    states = [g.tensor([2, 4], isVariable=True) for _ in range(2)]
    options = {"fusedActivationFunction": 4, "cellClip": 0.9, "timeMajor": time_major}
    y = g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, -1, -1, -1, *biases[:4], -1, -1, *states], options)
    assert_streams(g, g.save(tmp_path, y))


def handle(g):
    return g.op("VAR_HANDLE", [], {"sharedName": "ring"}, dtype="int32", type=schema.TensorType.RESOURCE)


def test_a_streaming_model_keeps_its_resource_variables(tmp_path):
    g = Graph()
    frame, start = g.input([1, 4]), Graph(parent=g)
    start.add(
        "ASSIGN_VARIABLE", [handle(start), start.constant(g.random([2, 4], "int8"), **g.like(frame))], []
    )
    g.add("CALL_ONCE", [], [], {"initSubgraphIndex": start.number})
    ring = handle(g)
    frames = g.move("CONCATENATION", [g.op("READ_VARIABLE", [ring], shape=[2, 4], **g.like(frame)), frame])
    g.add("ASSIGN_VARIABLE", [ring, g.move("SLICE", [frames, [1, 0], [2, 4]])], [])
    assert_streams(g, g.save(tmp_path, frames))


def test_a_loop_around_a_branch(tmp_path):
    g = Graph("float32")
    test, body, double, negate = (Graph("float32", parent=g) for _ in range(4))
    for arm, op in ((double, "ADD"), (negate, "SUB")):
        x = arm.input([3])
        arm.outputs.append(arm.op(op, [arm.constant(np.ones(3, np.float32)), x], shape=[3]))
    (count, _), (left, x) = ([each.input([], dtype="int32"), each.input([3])] for each in (test, body))
    test.outputs.append(test.op("GREATER", [count, test.constant(0)], dtype="bool"))
    arms = {"thenSubgraphIndex": double.number, "elseSubgraphIndex": negate.number}
    y = body.op("IF", [body.op("LESS", [left, body.constant(3)], dtype="bool"), x], arms, shape=[3])
    body.outputs += [body.op("SUB", [left, body.constant(1)], dtype="int32"), y]
    results = [g.tensor(dtype="int32"), g.tensor([3])]
    parts = {"condSubgraphIndex": test.number, "bodySubgraphIndex": body.number}
    g.add("WHILE", [g.input([], dtype="int32"), g.input([3])], results, parts)
    path = g.save(tmp_path, results[1])
    compiled = quantir.compile(path)
    for steps in (0, 1, 5):
        arrays = np.array(steps, np.int32), g.arrays[1]
        assert_same(compiled, compiled(*arrays), litert(path)(*arrays))
