"""A TFLite model is compiled, named, cached, saved and run as an ONNX model is."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import quantir
from quantir.cli.main import main
from quantir.frontend.tflite.ops import CONVERTERS
from test.frontend.tflite.writer import Graph, assert_same, litert


def classifier(batch=1):
    g = Graph()
    x = g.input([batch, 2, 3], name="serving_default_x:0")
    rows = g.move("RESHAPE", [x, [batch, 6]])
    g.outputs.append(g.op("FULLY_CONNECTED", [rows, *g.weights(rows, [4, 6])], name="Identity"))
    return g


def test_a_model_is_cached_saved_and_called_by_name(tmp_path, monkeypatch):
    g = classifier()
    path = g.save(tmp_path)
    quantir.compile(tmp_path).save(tmp_path / "m.quantir")
    monkeypatch.setattr("quantir.frontend.tflite.import_tflite", None)
    for compiled in (quantir.compile(path), quantir.load(tmp_path / "m.quantir")):
        assert [spec.name for spec in compiled.signature.outputs] == ["Identity"]
        assert_same(compiled, compiled(**{"serving_default_x:0": g.arrays[0]}), litert(path)(*g.arrays))


def test_a_signature_names_the_inputs_and_dims_opens_the_batch(tmp_path):
    g = classifier()
    ends = [[schema.TensorMapT(name, tensors[0])] for name, tensors in (("x", g.inputs), ("y", g.outputs))]
    g.model.signatureDefs = [schema.SignatureDefT(*ends, "serving_default")]
    path, x = g.save(tmp_path), g.random([5, 2, 3], "int8")
    compiled = quantir.compile(path, dims={"x:0": "batch"})
    specs = (*compiled.signature.inputs, *compiled.signature.outputs)
    assert [(spec.name, spec.shape) for spec in specs] == [("x", ("batch", 2, 3)), ("y", ("batch", 4))]
    np.testing.assert_array_equal(compiled(x=x)[0], np.concatenate([litert(path)(row[None])[0] for row in x]))
    with pytest.raises(quantir.InputError, match=r"has shape \[1, 2, 3\], but \[5, 2, 3\] was given"):
        quantir.compile(path, (x,))


def test_examples_and_dims_fix_a_dynamic_size(tmp_path):
    g = classifier(-1)
    path = g.save(tmp_path)
    for options in ({"args": g.arrays}, {"dims": {"serving_default_x_0_0": 3}}):
        assert quantir.compile(path, **options).signature.outputs[0].shape == (3, 4)


def test_the_commands_take_a_model(tmp_path, capsys, monkeypatch):
    g = classifier(-1)
    path = str(g.save(tmp_path))
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", g.arrays[0])
    assert main(["compile", path, "-o", "m.quantir"]) == 0
    assert main(["run", "m.quantir", "x.npy", "-o", "y.npz"]) == 0
    np.testing.assert_array_equal(np.load("y.npz")["Identity"], litert(path)(*g.arrays)[0])
    assert main(["compile", path, "-o", path]) != 0
    capsys.readouterr()
    assert main(["shapes", path, "--shape", "serving_default_x:0=7,2,3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[-1] == {"name": "Identity", "dtype": "int8", "shape": [7, 4]}


def test_the_manual_lists_every_op():
    page = (Path(__file__).parents[3] / "docs/tflite.md").read_text()
    table = page.partition("## Ops")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == {name.split()[-1] for name in CONVERTERS}
