"""An attribute or input that no translation reads is an error, unless it cannot matter to inference."""

import dataclasses
import shutil

import pytest

from e2e_tests.cases.paddle_models import MODELS
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.paddle import import_paddle
from quantir.frontend.paddle.importer import read_program, translate_program
from quantir.frontend.paddle.messages import ProgramMessage
from test.frontend.paddle.programs import op, save


def edited_convolution(tmp_path, *attributes, slot=None):
    path = shutil.copytree(MODELS / "cnn_pdmodel", tmp_path / "model") / "model.pdmodel"
    program = ProgramMessage.FromString(path.read_bytes())
    convolution = next(each for each in program.blocks[0].ops if each.type == b"conv2d")
    for fields in attributes:
        convolution.attributes.add(**fields)
    if slot:
        convolution.inputs.add(name=slot, variables=convolution.inputs[0].variables)
    path.write_bytes(program.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("attributes", "slot", "message"),
    [
        ([{"name": b"fuse_activation", "type": 2, "string": b"relu"}], None, "fuse_activation='relu'"),
        ([{"name": b"Scale_out", "type": 1, "float": 2}], None, "Scale_out=2.0"),
        ([{"name": b"novel", "type": 0, "int": 1}], None, "attribute 'novel'"),
        ([{"name": b"names", "type": 5}], None, "attribute 'names'"),
        ([], b"ResidualData", "input 'ResidualData'"),
    ],
)
def test_what_a_pdmodel_gives_must_be_read(attributes, slot, message, tmp_path):
    with pytest.raises(UnsupportedError, match=rf"\(conv2d\): .*{message}"):
        import_paddle(edited_convolution(tmp_path, *attributes, slot=slot))


def test_notes_and_unused_fusions_are_accepted(tmp_path):
    attributes = [
        {"name": b"fuse_activation", "type": 2},
        {"name": b"Scale_weights", "type": 4, "floats": [1]},
        {"name": b"op_callstack", "type": 5},
        {"name": b"Input0_threshold", "type": 1, "float": 3},
        {"name": b"use_mkldnn", "type": 6, "bool": True},
    ]
    import_paddle(edited_convolution(tmp_path, *attributes))


def test_every_op_refuses_an_unknown_attribute():
    program = read_program(MODELS / "tensor_ops_json/model.json")
    for index in {each.type: i for i, each in reversed([*enumerate(program.ops)])}.values():
        last = program.ops[index]
        last = dataclasses.replace(last, attributes={**last.attributes, "novel": 1})
        with pytest.raises(UnsupportedError, match="attribute 'novel'"):
            translate_program(dataclasses.replace(program, ops=[*program.ops[:index], last]), {}, {})


POOL = {"pooling_type": "avg", "strides": [3, 3]}


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (op("relu", [1, 1], 3), UnsupportedError, "input 1"),
        (op("relu", [1], 3, alpha=0.5), UnsupportedError, "attribute 'alpha'"),
        (op("pool2d", [1, 2], 3, dilations=[2, 2], **POOL), UnsupportedError, "attribute 'dilations'"),
        (op("pool2d", [1, 2], 3, data_format="CHWN", **POOL), InvalidModelError, "data_format"),
        (op("pool2d", [1, 2], 3, paddings=[1, 1], **POOL), ShapeError, "nothing but padding"),
        (
            op("pool2d", [1, 2], 3, padding_algorithm="SAME", ceil_mode=True, **POOL),
            ShapeError,
            "nothing but",
        ),
        (op("nearest_interp", [1, 2], 3, interp_method="area"), InvalidModelError, "interp_method"),
        (op("bilinear_interp", [1], 3, scale=[0.1, 0.1]), ShapeError, "at least one element"),
    ],
)
def test_a_form_that_is_not_translated_is_refused(last, error, message, tmp_path):
    path = save(tmp_path / "model.json", [1, 1, 5, 5], op("full_int_array", [], 2, value=[1, 1]), last)
    with pytest.raises(error, match=message):
        import_paddle(path)
