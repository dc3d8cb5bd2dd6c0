"""Making dimensions symbolic or fixed. The oracle runs the unchanged model on each item of a batch."""

import json

import numpy as np
import onnx.parser
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import quantir
from quantir.cli.main import main


def parse(shape, nodes, **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[{shape}] x) => (float[] y) {{ {nodes} }}'
    )
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    model.graph.initializer.extend(arrays)
    return model


def reshaping(shape, target):
    return parse(shape, "[flatten] t = Reshape (x, target) y = Softmax (t)", target=target)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def by_item(model, x):
    return np.concatenate([ReferenceEvaluator(model).run(None, {"x": item[None]})[0] for item in x])


@pytest.mark.parametrize("target", [[1, -1], [1, 24], [1, 4, 3, 2], [-1, 6], [0, -1], [1, -1, 1]], ids=str)
def test_a_reshape_that_was_exported_for_one_item_takes_a_batch(target):
    model, x = reshaping("1, 4, 6", target), normal(3, 4, 6)
    before = model.SerializeToString()
    compiled = quantir.compile(model, dims={"x:0": "batch"}, cache=False)
    assert compiled.signature.inputs[0].shape == ("batch", 4, 6) and model.SerializeToString() == before
    np.testing.assert_allclose(compiled(x)[0], by_item(model, x), rtol=1e-5)


def test_several_dimensions_may_change_at_once():
    model = reshaping("1, 4, width", [1, 4, 3, 2])
    compiled = quantir.compile(model, dims={"x:0": 2, "x:-2": "length", "width": 6}, cache=False)
    assert compiled.signature.inputs[0].shape == (2, "length", 6)
    assert compiled(normal(2, 5, 6))[0].shape == (2, 5, 3, 2)


def test_a_resize_to_constant_sizes_keeps_the_batch():
    model, x = parse("1, 2, 3", 'y = Resize (x, "", "", sizes)', sizes=[1, 2, 6]), normal(3, 2, 3)
    np.testing.assert_array_equal(quantir.compile(model, dims={"x:0": "n"})(x)[0], by_item(model, x))


BAKED = {
    "batch_merged_with_heads": (0, reshaping("1, 4, 6", [4, -1, 2])),
    "two_places_for_the_batch": (0, reshaping("1, 4, 6", [1, 1, -1])),
    "length_split": (1, reshaping("1, 4, 6", [1, 2, 2, -1])),
    "batch_between_axes": (1, reshaping("4, 1, 6", [-1, 3, 2])),
    "resize": (2, parse("1, 2, 3", '[flatten] y = Resize (x, "", "", sizes)', sizes=[1, 2, 6])),
    "slice": (1, parse("1, 4", "[flatten] y = Slice (x, a, b, c)", a=[1], b=[4], c=[1])),
    "last_element": (1, parse("1, 4", "[flatten] y = Gather <axis = 1> (x, i)", i=3)),
    "class_token": (0, parse("1, 4", "[flatten] y = Concat <axis = 1> (c, x)", c=normal(1, 1))),
}


@pytest.mark.parametrize("name", BAKED)
def test_a_node_that_holds_the_old_size_is_named(name):
    axis, model = BAKED[name]
    with pytest.raises(quantir.UnsupportedError, match=r"(?s)(?=.*flatten).*exported for n = \d"):
        quantir.compile(model, dims={f"x:{axis}": "n"}, cache=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dims": {"x:3": 1}}, r"neither .* x\[1, 4, width\]"),
        ({"dims": {"height": 1}}, "neither"),
        ({"dims": {"width": -1}}, "cannot be -1"),
        ({"dims": {"width": "2*n"}}, "Give a size"),
        ({"dims": {"width": 1, "x:2": 2}}, "both 1 and 2"),
        ({"dims": {"x:0": "n", "x:1": "n"}}, "both a size of 1 and one of 4"),
        ({"dims": ["width"]}, "must map"),
        ({"dims": {"width": 6}, "args": [normal(1, 4, 6)]}, "cannot be combined"),
    ],
)
def test_dims_that_make_no_sense(options, cause):
    with pytest.raises(quantir.UsageError, match=cause):
        quantir.compile(reshaping("1, 4, width", [1, -1]), **options, cache=False)


def test_the_commands_take_dims_and_the_cache_tells_them_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := reshaping("1, 4, width", [1, -1]), "m.onnx")
    for options, shape in [("", [1, 4, "width"]), ("--set-dim width=6 --set-dim x:0=n", ["n", 4, 6])]:
        assert main(f"compile m.onnx --json {options}".split()) == 0
        assert json.loads(capsys.readouterr().out)["inputs"][0]["shape"] == shape
    np.save("x.npy", x := normal(3, 4, 6))
    assert main(["run", "m.onnx", "x.npy", "--set-dim", "x:0=n", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), by_item(model, x), rtol=1e-5)


@pytest.mark.slow
def test_an_exported_program_can_have_a_dimension_fixed_but_not_opened():
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=9)},))
    compiled = quantir.compile(program, dims={"input:0": 4})
    assert [str(spec) for spec in compiled.signature.outputs] == ["float32[4, 2]"]
    torch.testing.assert_close(compiled(x), model(x))
    with pytest.raises(quantir.InputError):
        compiled(x[:2])
    for dims, cause in [({"input:0": 10}, "to 9"), ({"input:1": "n"}, "Export the model again")]:
        with pytest.raises(quantir.UsageError, match=cause):
            quantir.compile(program, dims=dims)
