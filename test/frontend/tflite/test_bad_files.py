"""What is damaged, absurd or not supported gets an error that says where."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import quantir
from quantir import InvalidModelError, UnsupportedError
from quantir.frontend.tflite import infer_shapes
from test.frontend.tflite import networks
from test.frontend.tflite.cases import CASES, add_case
from test.frontend.tflite.writer import Graph


def layer():
    g = Graph()
    x = g.input([2, 6])
    g.outputs.append(g.op("FULLY_CONNECTED", [x, *g.weights(x, [4, 6])], name="dense"))
    return g


def outcome(path, data, read=infer_shapes):
    """The error, or None. Any error that is not Quantir's own fails the test."""
    path.write_bytes(data)
    try:
        read(path)
    except (InvalidModelError, UnsupportedError) as error:
        return error
    return None


def mutated(data, rng):
    data = bytearray(data)
    for at in rng.integers(8, len(data) - 4, rng.integers(1, 4)):
        if rng.random() < 0.5:
            data[at] = rng.integers(256)
        else:
            struct.pack_into("<i", data, at & ~3, rng.choice([-1, 0, 1, 2, 5, 2**31 - 1, -(2**31), 2**20]))
    return data


def test_a_file_that_is_cut_anywhere_is_invalid(tmp_path):
    data = layer().bytes()
    for length in range(len(data) - 3):  # The last bytes may be padding.
        error = outcome(tmp_path / "cut.tflite", data[:length])
        assert isinstance(error, InvalidModelError) and "cut.tflite" in str(error), length


def test_mutated_files_are_read_or_refused(tmp_path):
    g = Graph()
    g.outputs += networks.micro_speech(g)[1:]
    g.model.buffers[4].data = g.model.buffers[4].data[:16]  # So that most mutations miss the weights.
    g.tensors[g.operators[2].inputs[1]].shape = [4, 4]
    data, rng = g.bytes(), np.random.default_rng(0)
    kinds = {type(outcome(tmp_path / "m.tflite", mutated(data, rng))) for _ in range(150)}
    assert {InvalidModelError, type(None)} <= kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "ssd"])
def test_mutated_ops_are_lowered_or_refused(tmp_path, name):
    g = Graph(CASES[name][1][0] if name in CASES else "uint8")
    if name in CASES:
        add_case(g, name)
    else:
        g.outputs += networks.post_process(g, g.input([1, 5, 4]), g.input([1, 5, 4]), 5)
    data, rng = g.bytes(), np.random.default_rng(1)
    errors = [outcome(tmp_path / "m.tflite", mutated(data, rng), quantir.lower) for _ in range(60)]
    assert any(errors)


@pytest.mark.parametrize(
    ("tensor", "field", "value", "error", "message"),
    [
        (
            1,
            "shape",
            [2**20, 2**19],
            InvalidModelError,
            r"tensor 1: .* needs 549,755,813,888 bytes, but it has 24",
        ),
        (0, "shape", [2**30] * 3, InvalidModelError, "subgraph 0: tensor 0: 't0' has the impossible size"),
        (1, "buffer", 99, InvalidModelError, "tensor 1: it names buffer 99, but there are 3"),
        (1, "buffer", 0, InvalidModelError, "`dense` .* the tensor 't1' has no data"),
        (0, "quantization", None, InvalidModelError, "`dense` .* 't0' is int8 with no scale"),
        (3, "type", schema.TensorType.STRING, UnsupportedError, "`dense` .* has the type STRING"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, tensor, field, value, error, message):
    g = layer()
    setattr(g.tensors[tensor], field, value)
    with pytest.raises(error, match=message):
        quantir.compile(g.save(tmp_path))


def test_a_list_that_is_longer_than_the_file_is_not_walked(tmp_path):
    data = bytearray(layer().bytes())
    table = schema.Model.GetRootAs(data).Subgraphs(0)._tab
    struct.pack_into("<I", data, table.Vector(table.Offset(4)) - 4, 2**31)
    assert "subgraph 0: it claims 2,147,483,648 of tensor" in str(outcome(tmp_path / "m.tflite", data))


def test_absurd_state_is_not_allocated(tmp_path):
    g = Graph("float32")
    with pytest.raises(UnsupportedError, match="variables take more than 256 MiB"):
        quantir.compile(g.save(tmp_path, g.op("ABS", [g.tensor([2**19, 2**19], isVariable=True)])))


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    g = Graph("bool")
    x = g.input([])
    with pytest.raises(UnsupportedError, match="more than 32 deep"):
        quantir.compile(g.save(tmp_path, g.op("IF", [x, x])))


def test_one_error_lists_every_op_and_option_that_is_not_supported(tmp_path):
    g = layer()
    g.operators[0].builtinOptions.weightsFormat = 1
    x = g.op("MATRIX_DIAG", [g.op("LSH_PROJECTION", [g.outputs[0]])])
    ys = [
        *g.add("Mfcc", [x], [g.tensor()], custom=b"x"),
        g.op("SIN", g.inputs),
        g.op("ABS", g.inputs * 2),
    ]
    with pytest.raises(UnsupportedError, match="6 of the model's nodes") as error:
        quantir.compile(g.save(tmp_path, *ys))
    for word in ("weightsFormat", "LSH_PROJECTION", "MATRIX_DIAG", "custom Mfcc", "SIN", "input 1"):
        assert word in str(error.value)


def test_an_unknown_custom_option_is_refused(tmp_path):
    g = Graph("float32")
    results = networks.post_process(g, g.input([1, 5, 4]), g.input([1, 5, 4]), 5, soft_nms_sigma=0.5)
    with pytest.raises(UnsupportedError, match="soft_nms_sigma"):
        quantir.compile(g.save(tmp_path, *results))
