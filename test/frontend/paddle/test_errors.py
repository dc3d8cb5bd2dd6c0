"""A damaged, foreign or unsupported Paddle model gets an error that names the cause."""

import json
import shutil
import struct

import numpy as np
import pytest

from e2e_tests.cases.paddle_models import MODELS
from quantir.errors import InputError, InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.paddle import import_paddle
from quantir.frontend.paddle.messages import ProgramMessage, TensorMessage


@pytest.fixture
def pdmodel(tmp_path):
    return shutil.copytree(MODELS / "resnet_pdmodel", tmp_path / "a") / "model.pdmodel"


@pytest.fixture
def pir(tmp_path):
    return shutil.copytree(MODELS / "resnet_json", tmp_path / "b") / "model.json"


def edit_json(path, edit):
    """`edit` gets a function that finds the first op of a type."""
    document = json.loads(path.read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    edit(lambda kind: next(op for op in ops if op["#"] == f"1.{kind}"))
    path.write_text(json.dumps(document))


def set_attribute(op, name, value):
    next(item for item in op["A"] if item["N"] == name)["AT"]["D"] = value


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "holds no ops|not JSON"),
        (lambda data: b"\x89PNG\r\n\x1a\n" + data, "corrupt"),
        (lambda data: b'{"architectures": ["BertModel"]}', "not a Paddle model"),
        (lambda data: b"[" * 100_000, "corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_graph_that_is_not_one(pdmodel, pir, contents, message):
    for path in (pdmodel, pir):
        path.write_bytes(contents(path.read_bytes()))
        with pytest.raises(InvalidModelError, match=message) as caught:
            import_paddle(path)
        assert str(path) in str(caught.value)


def record(*dims):
    description = TensorMessage(dtype=5, dims=dims).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda data: data[:-3], "cut off"),
        (lambda data: b"", "'batch_norm.*it is missing"),
        (lambda data: data + data, "bytes after the model's"),
        (lambda data: b"PK\x03\x04" + data, "not a Paddle parameter file"),
        (lambda data: record(2**36) + data, "needs 274877906944 bytes"),
        (lambda data: record(2**40, 2**40) + data, "impossible size"),
        (lambda data: record(-4) + data, "impossible size"),
        (lambda data: (MODELS / "ernie_pdmodel/model.pdiparams").read_bytes(), "another model"),
    ],
)
def test_a_wrong_parameter_file(pdmodel, contents, message):
    path = pdmodel.with_suffix(".pdiparams")
    path.write_bytes(contents(path.read_bytes()))
    with pytest.raises(InvalidModelError, match=message):
        import_paddle(pdmodel)


def test_a_missing_parameter_file(pir):
    pir.with_suffix(".pdiparams").unlink()
    with pytest.raises(InvalidModelError, match=r"model\.pdiparams is missing"):
        import_paddle(pir)


def test_every_unknown_op_is_listed_at_once(pdmodel):
    program = ProgramMessage.FromString(pdmodel.read_bytes())
    for op in program.blocks[0].ops:
        op.type = {b"relu": b"yolo_box", b"pool2d": b"while"}.get(op.type, op.type)
    pdmodel.write_bytes(program.SerializeToString())
    with pytest.raises(
        UnsupportedError, match=r"4 x yolo_box \(`relu_0.tmp_0`.*\n  2 x while \(`pool2d_0.tmp_0`, "
    ):
        import_paddle(pdmodel)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda op: op("relu").update(I=op("relu")["O"]), InvalidModelError, r"\(relu\).*a cycle"),
        (lambda op: op("relu").update(I=[{"%": 9999}]), InvalidModelError, "'%9999' is missing"),
        (lambda op: op("relu").update(I=op("batch_norm_")["O"][1:2]), UnsupportedError, "secondary result"),
        (lambda op: op("relu").pop("#"), InvalidModelError, r"op \d+ is malformed"),
        (lambda op: op("relu").update({"#": "1.roi_align"}), UnsupportedError, r"ReLU.*\(roi_align\)"),
        (lambda op: op("data")["O"][0]["TT"]["D"][1].append(2**50), InvalidModelError, "impossible size"),
        (lambda op: set_attribute(op("data"), "dtype", "complex64"), UnsupportedError, "complex64"),
        (lambda op: set_attribute(op("conv2d"), "groups", 2), ShapeError, r"\(conv2d\)"),
        (lambda op: set_attribute(op("quantize_linear"), "bit_length", 0), UnsupportedError, "2 to 16"),
        (lambda op: set_attribute(op("quantize_linear"), "round_type", 2), InvalidModelError, "0 or 1"),
        (lambda op: set_attribute(op("quantize_linear"), "is_test", False), UnsupportedError, "evaluation"),
        (
            lambda op: op("quantize_linear")["I"].insert(1, op("batch_norm_")["I"][1]),
            ShapeError,
            "8 scales for quant_axis -1",
        ),
    ],
)
def test_a_wrong_op(pir, edit, error, message):
    edit_json(pir, edit)
    with pytest.raises(error, match=message):
        import_paddle(pir)


def test_examples_must_fit_the_declared_shapes(pdmodel):
    with pytest.raises(InputError, match=r"\[-1, 3, 20, 20\], but \[1, 3, 8, 8\]"):
        import_paddle(pdmodel, [np.zeros((1, 3, 8, 8), np.float32)])
    with pytest.raises(InputError, match="no input 'picture'"):
        import_paddle(pdmodel, kwargs={"picture": np.zeros((1, 3, 20, 20), np.float32)})
