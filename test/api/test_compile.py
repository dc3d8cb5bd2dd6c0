import collections
import copy
import json
import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from quantir.api.model_files import with_parts
from quantir.api.sources import find_model
from test.api.models import BATCH, Classifier, compiled_classifier, features
from test.processes import in_new_python


def test_tensors_give_tensors_and_arrays_give_arrays():
    x, compiled = features(7), compiled_classifier()
    expected = Classifier()(x).detach()
    assert torch.equal(compiled(x), expected)
    assert torch.equal(compiled(x=x.clone().requires_grad_()), expected)
    np.testing.assert_array_equal(compiled(x.numpy()), expected.numpy(), strict=True)


def test_wrong_calls_are_refused_and_leave_the_model_usable():
    compiled = compiled_classifier()
    for args in [(), (features(2),) * 2, (features(65),), (features(2).T,), (features(2).double(),), ("x",)]:
        with pytest.raises(quantir.InputError):
            compiled(*args)
    assert torch.equal(compiled(features(64)), Classifier()(features(64)))


def test_nested_arguments_and_results_match_eager_mode(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")

    class Nested(nn.Module):
        def forward(self, x, extra, *, negate=False):
            y = x * extra["gain"][0] + extra["gain"][1]
            return {"pair": Pair(y.amin(), -y if negate else y), "same": [x, None], "top": y.max(0)}

    args = (torch.arange(4.0), {"gain": [torch.tensor(2.0), torch.ones(4)]})
    compiled = quantir.compile(Nested(), args, {"negate": True})
    compiled.save(tmp_path / "m")
    for model in (compiled, quantir.load(tmp_path / "m")):
        result = model(*args, negate=True)
        assert repr(result) == repr(Nested()(*args, negate=True))
        assert result["same"][0].data_ptr() != args[0].data_ptr()
    with pytest.raises(quantir.InputError, match="negate"):
        compiled(*args, negate=False)


def test_examples_given_by_name_keep_their_positions():
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    left, right = torch.ones(3), torch.arange(3.0)
    compiled = quantir.compile(Difference(), kwargs={"right": right, "left": left})
    assert torch.equal(compiled(left, right), left - right)
    assert torch.equal(compiled(left, right=right), left - right)


def test_the_compiled_model_and_its_source_are_independent():
    model, x = Classifier(seed=5), features(2)
    before = copy.deepcopy(model)
    compiled = quantir.compile(model, x.numpy(), cache=False)
    assert model.training and torch.equal(model.hidden.weight, before.hidden.weight)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(compiled(x), before(x))


def test_a_saved_program_keeps_its_dynamic_dimensions(tmp_path):
    program = torch.export.export(Classifier(), (features(3),), dynamic_shapes=BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    assert torch.equal(quantir.compile(tmp_path)(features(9)), Classifier()(features(9)))


def test_the_report_says_which_layers_are_integer_and_why_not():
    report = compiled_classifier().report()
    hidden, head = report.contractions
    assert (hidden.integer, hidden.why, head.integer) == (True, "", False)
    assert head.why and head.why in report and hidden.kernel in str(report) and hidden in report
    assert len(str(report).splitlines()) == 2 + len(report)


def test_the_profile_accounts_for_every_kernel():
    compiled = compiled_classifier()
    for profile in (compiled.profile(features(64)), compiled.profile()):
        assert [timed.kernel for timed in profile.kernels] == list(compiled.program.kernels)
        assert all(timed.seconds > 0 and timed.kernel.description in profile for timed in profile.kernels)
        assert profile.machine.integer_multiply_adds and profile.machine.float_multiply_adds


@pytest.mark.parametrize(
    ("stage", "op"), [("imported", "quantir.fake_quantize"), ("optimized", "quantir.int_matmul")]
)
def test_lower_stops_at_a_stage(stage, op):
    assert op in str(quantir.lower(Classifier(), (features(2),), to=stage))


def test_a_model_for_another_cpu_saves_but_does_not_run(tmp_path):
    other = "armv8" if compiled_classifier().program.target.startswith("x86") else "x86-64-v3"
    compiled = quantir.compile(Classifier(), (features(2),), target=other)
    compiled.save(tmp_path / "m")
    for use in (lambda: compiled(features(2)), lambda: quantir.load(tmp_path / "m")):
        with pytest.raises(quantir.UnavailableError, match=other):
            use()


def test_a_saved_pytorch_model_runs_without_pytorch(tmp_path):
    compiled_classifier().save(tmp_path / "m")
    np.save(tmp_path / "x", features(4).numpy())
    code = """
import sys, numpy, quantir
print(quantir.load("m")(numpy.load("x.npy")).tolist())
assert not {"llvmlite", "quantir.files", "torch", "torch_mlir"} & set(sys.modules)
"""
    assert json.loads(in_new_python(code, cwd=tmp_path)) == Classifier()(features(4)).tolist()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_travels_to_worker_processes(method):
    compiled, x = compiled_classifier(), features(33).numpy()
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        np.testing.assert_array_equal(pool.submit(operator.call, compiled, x).result(120), compiled(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "Choose from: cpu, vulkan"),
        ({"target": "pentium"}, "x86-64-v3"),
        ({"threads": 0}, "threads"),
        ({"cache": 3}, "cache"),
        ({"args": {"x": 1}}, "by name in `kwargs`"),
        ({"kwargs": [1]}, "must map"),
        ({"model": lambda x: x}, "of type function"),
        ({"model": "missing.onnx"}, "no file or folder missing.onnx"),
    ],
)
def test_senseless_options_are_refused(options, message):
    with pytest.raises(quantir.UsageError, match=message):
        quantir.compile(**{"model": Classifier(), "args": (features(2),)} | options)


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("m.onnx m.onnx.data config.json tokenizer.json", ("onnx", "m.onnx")),
        ("m.json m.pdiparams labels.json", ("paddle", "m.json")),
        ("m.pdmodel m.pdiparams labels.json", ("paddle", "m.pdmodel")),
        ("config.json model.safetensors", ("checkpoint", ".")),
        ("m.gguf m.onnx m.tflite", ("onnx", "m.onnx")),
        ("m.tflite labels.json", ("tflite", "m.tflite")),
        ("m.gguf m.tflite", "several models. Name one: m.gguf, m.tflite"),
        ("a.onnx b.pt2", "several models. Name one: a.onnx, b.pt2"),
        ("config.json tokenizer.json", "holds no model"),
    ],
)
def test_the_model_in_a_folder_is_found(tmp_path, files, found):
    for name in files.split():
        (tmp_path / name).touch()
    if isinstance(found, str):
        with pytest.raises(quantir.UsageError, match=found):
            find_model(tmp_path)
    else:
        assert find_model(tmp_path) == (found[0], tmp_path / found[1])


def test_a_gguf_file_is_a_checkpoint_that_is_read_with_its_other_parts(tmp_path):
    parts = [tmp_path / f"m[1]-0000{i}-of-00002.GGUF" for i in (1, 2)]
    for path in (*parts, tmp_path / "other-00001-of-00002.GGUF"):
        path.write_bytes(b"GGUF")
    assert find_model(parts[0]) == ("checkpoint", parts[0])
    assert set(with_parts(parts[0])) == set(parts)
