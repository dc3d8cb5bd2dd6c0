"""`quantir.InferenceSession` beside `onnxruntime.InferenceSession`."""

import json
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as theirs

import quantir
from quantir.api import lowering
from quantir.api.session import variants
from quantir.runtime.threads import MAX_THREADS, resolve_threads
from test.processes import in_new_python

AFFINE = """
affine (float["batch.size", 2] x, float[?, 2] bias, float[2] gain)
=> (float[?, ?] y, int64[] top, float[n, k] z)
<float[2] gain = {2, 3}> {
    scaled = Mul(x, gain)
    y = Add(scaled, bias)
    top = ArgMax<axis = 1>(x)
    z = Identity(x)
}"""
X = np.arange(6, dtype=np.float32).reshape(3, 2)
FEED = {"x": X, "bias": np.ones((1, 2), np.float32)}


def parsed(graph, ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["" : 21, "acme" : 1]>'
    return onnx.parser.parse_model(header + graph)


def serialized(graph):
    return parsed(graph).SerializeToString()


def both(model, options=None):
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return quantir.InferenceSession(model, options), onnxruntime.InferenceSession(model, options)


def assert_same(found, expected):
    assert type(found) is list
    for ours, oracle in zip(found, expected, strict=True):
        assert type(ours) is np.ndarray
        np.testing.assert_array_equal(ours, oracle, strict=True)


def assert_agree(sessions, feed, names=None):
    assert_same(*(session.run(names, feed) for session in sessions))


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    fields = [name for name in dir(theirs.ModelMetadata) if not name.startswith("_")]
    return [[(a.name, a.type, a.shape) for a in each] for each in lists], [getattr(meta, n) for n in fields]


@pytest.fixture(scope="module")
def affine():
    model = parsed(AFFINE)
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org", "what", 7
    model.graph.doc_string = "how"
    onnx.helper.set_model_props(model, {"character": "a\n字", "empty": ""})
    return both(model.SerializeToString())


@pytest.fixture
def builds(monkeypatch):
    """The input shapes of each program that is compiled."""
    shapes, build = [], lowering.build

    def recording(imported, *arguments):
        shapes.append([spec.shape for spec in imported.signature.inputs])
        return build(imported, *arguments)

    monkeypatch.setattr(lowering, "build", recording)
    return shapes


def test_the_description_is_that_of_onnx_runtime(affine):
    ours, oracle = affine
    assert described(ours) == described(oracle)
    ours.get_inputs()[0].shape[0] = 1
    ours.get_modelmeta().custom_metadata_map.clear()
    assert described(ours) == described(oracle)


def test_every_type_is_named_as_in_onnx_runtime():
    types = ["double", "float16", "bfloat16", "bool", "uint8", "int4", "float8e4m3fn", "float8e5m2fnuz"]
    inputs = ", ".join(f"{each}[2] x{each}" for each in types)
    ours, oracle = both(serialized(f"g ({inputs}) => (double[2] y) {{ y = Neg(xdouble) }}"))
    assert described(ours) == described(oracle)


@pytest.mark.parametrize("names", [None, [], ["top"], ("z", "y", "z")])
def test_any_outputs_in_any_order(affine, names):
    assert_agree(affine, FEED, names)


def test_outputs_belong_to_the_caller(affine):
    (first,), (second,) = (affine[0].run(["z"], FEED) for _ in range(2))
    assert first.flags.writeable and not np.shares_memory(first, X) and not np.shares_memory(first, second)


@pytest.mark.parametrize(
    "x",
    [[[1, 2], [4, 3]], [X[0], X[1]], X[::-1, ::-1], X[:0], onnxruntime.OrtValue.ortvalue_from_numpy(X)],
    ids=["list", "arrays", "strided", "empty", "OrtValue"],
)
def test_forms_of_a_feed(affine, x):
    assert_agree(affine, {**FEED, "x": x})


def test_a_torch_feed_gives_arrays(affine):
    assert_same(affine[0].run(None, {**FEED, "x": torch.from_numpy(X)}), affine[1].run(None, FEED))


def test_a_feed_overrides_an_initializer_for_one_call(affine):
    assert_agree(affine, {"gain": np.array([5, -1], np.float32), **FEED})
    assert_agree(affine, FEED)


def test_the_initializers_of_an_old_model_are_not_inputs():
    model = parsed("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }", 3)
    ours, oracle = both(model.SerializeToString())
    assert described(ours) == described(oracle)
    with pytest.raises(quantir.InputError, match="no input `w`"):
        ours.run(None, {"x": X[0], "w": X[0]})


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": X}, "`bias` is missing"),
        (None, {**FEED, "w": X}, "no input `w`"),
        (["x"], FEED, "no output `x`"),
        (None, {**FEED, "x": X.astype(np.float64)}, "`x` has dtype float64"),
        (None, {**FEED, "x": X[0]}, r"`x` has shape \[2\], but the model takes float32\[batch.size, 2\]"),
        (None, {**FEED, "x": X.T}, r"`x` has shape \[2, 3\]"),
        (None, {**FEED, "gain": X[0, :1]}, r"`gain` has shape \[1\]"),
        (None, {**FEED, "bias": X[:2]}, "does not broadcast"),
    ],
)
def test_a_bad_call_raises_what_onnx_runtime_raises(affine, builds, names, feed, message):
    ours, oracle = affine
    with pytest.raises(Exception) as expected:
        oracle.run(names, feed)
    with pytest.raises(expected.type, match=message) as caught:
        ours.run(names, feed)
    assert isinstance(caught.value, quantir.InputError) and builds == []
    assert type(pickle.loads(pickle.dumps(caught.value))) is quantir.InputError


@pytest.mark.parametrize(("x", "message"), [([[1], [1, 2]], "cannot be made a tensor"), ({}, "is a dict")])
def test_what_is_no_tensor_is_refused(affine, x, message):
    with pytest.raises(quantir.InputError, match=message):
        affine[0].run(None, {**FEED, "x": x})


def test_arguments_of_the_wrong_kind_are_named(affine):
    session = affine[0]
    with pytest.raises(quantir.InputError, match="must be a dict"):
        session.run(None, [X, X])
    for names in ("y", session.get_outputs()):
        with pytest.raises(quantir.InputError, match="must be a list of names"):
            session.run(names, FEED)
    with pytest.raises(TypeError, match="`sess_options` must be"):
        quantir.InferenceSession(session._model_bytes, ["CPUExecutionProvider"])


def test_sizes_of_one_name_may_differ(builds):
    sessions = both(serialized("g (float[n] a, float[n] b) => (float[n] y) { y = Concat<axis = 0>(a, b) }"))
    for a, b in [(2, 2), (2, 3), (5, 1), (0, 4)]:
        assert_agree(sessions, {"a": X.ravel()[:a], "b": -X.ravel()[:b]})
    assert len(builds) == 2


def test_a_model_that_only_works_if_sizes_of_one_name_differ():
    graph = """g (float[n] a, float[n] b) => (float[?, ?] y) <int64[2] pads = {1, 1}, int64[1] zero = {0}> {
        longer = Pad(a, pads)  c = Unsqueeze(longer, zero)  d = Unsqueeze(b, zero)  y = Concat<axis = 0>(c, d)
    }"""
    assert_agree(both(serialized(graph)), {"a": X[0], "b": X[:2].ravel()})


@pytest.mark.parametrize("declared", ["float[]", "float"])
def test_an_input_without_dimensions_takes_any_rank(builds, declared):
    sessions = both(serialized(f"g ({declared} x) => (float[] y) {{ y = Neg(x) }}"))
    assert described(sessions[0]) == described(sessions[1])
    for x in (X, X.T, np.array(2, np.float32)):
        assert_agree(sessions, {"x": x})
    assert len(builds) == 2


def test_negative_sizes_and_wrong_output_shapes():
    graph = "g (float[-1, 2] x) => (float[?, 4] y, float[?, ?, ?] z) { y = Neg(x)  z = Identity(x) }"
    sessions = both(serialized(graph))
    assert described(sessions[0]) == described(sessions[1])
    assert_agree(sessions, {"x": X})


def test_an_optional_input_may_be_left_out():
    graph = "g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"
    sessions = both(serialized(graph))
    assert described(sessions[0]) == described(sessions[1])
    for feed in ({}, {"x": X[0]}):
        assert_agree(sessions, feed)


RESHAPE = "g (float[n] x, int64[rank] shape) => (float[] y) { y = Reshape(x, shape) }"


def test_a_model_that_needs_its_shapes_is_compiled_once_for_each(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 3)  # The symbolic variant's refusal is one.
    onnx.save(parsed(RESHAPE), path := tmp_path / "model.onnx")
    ours, oracle = quantir.InferenceSession(path, cache=False), onnxruntime.InferenceSession(path)
    path.unlink()
    feeds = [{"x": X.ravel(), "shape": np.array(shape)} for shape in ([6], [2, 3], [1, 3, 2])]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feed: assert_agree((ours, oracle), feed), feeds[:2] * 4))
    assert len(builds) == 2
    for at in (1, 2, 1, 0):
        assert_agree((ours, oracle), feeds[at])
    assert [shapes[1] for shapes in builds[2:]] == [(3,), (1,)]
    with pytest.raises(quantir.UnsupportedError, match="No one program"):
        ours.save(tmp_path / "model.quantir")


def test_a_call_that_symbolic_code_cannot_take_is_compiled_for_its_sizes(builds):
    graph = """g (float[n, m] x) => (float[] y)
    <int64[1] one = {1}, int64[1] last = {-1}, int64[1] end = {99}> {
        row = Slice(x, last, end)
        width = Shape<start = 1>(x)
        is_one = Equal(width, one)
        y = If(is_one) <
            then_branch = a () => (float[] s) { s = Squeeze(row, one) },
            else_branch = b () => (float[] i) { i = Identity(row) }>
    }"""
    sessions = both(serialized(graph))
    for x in (X[:, :1], X, X[:0, :1]):
        assert_agree(sessions, {"x": x})
    assert builds == [[("n", "m")], [(3, 2)], [(0, 1)]]


def test_a_variant_is_not_compiled_from_a_file_that_has_changed(tmp_path):
    onnx.save(parsed(AFFINE), path := tmp_path / "model.onnx")
    session = quantir.InferenceSession(path)
    onnx.save(parsed(AFFINE.replace("Mul", "Sub")), path)
    with pytest.raises(quantir.InvalidModelError, match="changed or gone"):
        session.run(None, {**FEED, "gain": X[0]})
    np.testing.assert_array_equal(session.run(["y"], FEED)[0], X * [2, 3] + 1)


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", quantir.UnsupportedError, "`x` holds strings"),
        (
            "(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }",
            quantir.UnsupportedError,
            "`y` is a sequence",
        ),
        ("(map(int64, float) x) => (float y) { y = acme.Fold(x) }", quantir.UnsupportedError, "`x` is a map"),
        ("(float[2] x) => (float[2] y) { y = acme.Fold(x) }", quantir.UnsupportedError, "unknown operator"),
        ("(float[n] x) => (float[n] y) { y = acme.Fold(x) }", quantir.UnsupportedError, "unknown operator"),
        ("(float[] x) => (float[] y) { y = acme.Fold(x) }", quantir.UnsupportedError, "unknown operator"),
        (
            "(float[n, 2] x) => (float[] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }",
            quantir.ShapeError,
            "Add",
        ),
    ],
)
def test_what_no_call_could_run_is_refused_at_once(graph, error, message):
    with pytest.raises(error, match=message):
        quantir.InferenceSession(serialized(f"g {graph}"))


def test_what_is_no_onnx_model_is_refused(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(serialized(AFFINE), options)
    with pytest.raises(quantir.UnsupportedError, match=r"\.ort format"):
        quantir.InferenceSession(tmp_path / "model.ort")
    for model, error in [
        (b"abc", theirs.InvalidProtobuf),
        (tmp_path / "x", theirs.NoSuchFile),
        (3, TypeError),
    ]:
        for kind in (quantir.InferenceSession, onnxruntime.InferenceSession):
            with pytest.raises(error):
                kind(model)


def test_external_data_is_found_and_reaches_the_cache_key(tmp_path):
    path, options = tmp_path / "model.bin", onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    model = parsed("g (float[n, 2] x) => (float[n, 2] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[0], "w"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for weights in X[:2]:
        weights.tofile(tmp_path / "weights")
        for sessions in (both(str(path)), both(path.read_bytes(), options)):
            assert_agree(sessions, {"x": X})
    with pytest.raises(quantir.InvalidModelError, match="Pass the model's path"):
        quantir.InferenceSession(path.read_bytes())


LOADED = """
import sys, quantir
path, kind = sys.argv[1:]
session = quantir.InferenceSession(open(path, "rb").read() if kind == "bytes" else path)
(y,) = session.run(["y"], {"x": [[1, 1]], "bias": [[0, 1]]})
heavy = {"onnx", "onnxruntime", "torch", "torch_mlir"}.intersection(sys.modules)
print(y.tolist(), session.get_inputs()[0].shape, heavy)
"""


def test_a_saved_or_cached_model_needs_no_compiler(affine, tmp_path):
    ours, oracle = affine
    ours.save(saved := tmp_path / "model.quantir")
    (inputs, outputs, _), metadata = described(oracle)
    assert described(quantir.InferenceSession(saved)) == ([inputs, outputs, []], metadata)
    expected = "[[2.0, 4.0]] ['batch.size', 2] set()"
    assert in_new_python(LOADED, saved, "path") == expected

    (source := tmp_path / "model.onnx").write_bytes(ours._model_bytes)
    assert in_new_python(LOADED, source, "bytes") == expected
    with pytest.raises(quantir.UsageError):
        quantir.InferenceSession(source).save(source)


def test_native_code_is_not_loaded_in_place_of_an_onnx_model(affine, tmp_path):
    affine[0].save(path := tmp_path / "model.onnx")
    for model in (path, path.read_bytes()):
        with pytest.raises(quantir.UnsupportedError, match="holds native code"):
            quantir.InferenceSession(model)


def test_a_saved_pytorch_model_takes_and_returns_flat_tensors(tmp_path):
    class Nested(torch.nn.Module):
        def forward(self, pair):
            return {"sum": pair[0] + pair[1], "first": -pair[0]}

    quantir.compile(Nested(), ([torch.ones(2), torch.ones(2)],)).save(tmp_path / "model.quantir")
    session = quantir.InferenceSession(tmp_path / "model.quantir")
    feed = {each.name: row for each, row in zip(session.get_inputs(), X[1:], strict=True)}
    assert_same(session.run(None, feed), [X[1] + X[2], -X[1]])


@pytest.mark.parametrize(("asked", "threads"), [(0, resolve_threads(None)), (3, 3), (10_000, MAX_THREADS)])
def test_threads(affine, tmp_path, asked, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = asked
    affine[0].save(tmp_path / "model.quantir")
    session = quantir.InferenceSession(tmp_path / "model.quantir", options)
    assert session._model.compiled.threads == threads and session.get_session_options() is options


def test_options_without_a_meaning_are_accepted(affine, caplog):
    providers = [("CUDAExecutionProvider", {"device_id": 1}), "CPUExecutionProvider"]
    options = SimpleNamespace(intra_op_num_threads=1)
    session = quantir.InferenceSession(affine[0]._model_bytes, options, providers, disabled_optimizers=["a"])
    session.set_providers("CPUExecutionProvider")
    assert session._model.compiled.threads == 1 and not caplog.records
    session.set_providers(["CUDAExecutionProvider"], [{}])
    assert "runs on the CPU" in caplog.text
    for method in (
        "get_providers",
        "get_provider_options",
        "disable_fallback",
        "enable_fallback",
        "end_profiling",
    ):
        assert getattr(session, method)() == getattr(affine[1], method)()
    run_options = onnxruntime.RunOptions()
    assert_same(session.run(None, FEED, run_options), affine[1].run(None, FEED))
    run_options.terminate = True
    with pytest.raises(theirs.Fail, match="terminate"):
        session.run(None, FEED, run_options)


def test_profiling_writes_a_trace(affine, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = quantir.InferenceSession(affine[0]._model_bytes, options)
    session.run(None, FEED), session.run(None, FEED)
    first, second = json.loads(Path(session.end_profiling()).read_text())
    assert first["name"] == "model_run" and first["ts"] + first["dur"] <= second["ts"]


def test_ort_values_in_and_out(affine):
    feed = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_same(*([each.numpy() for each in session.run_with_ort_values(None, feed)] for session in affine))


def test_an_asynchronous_call_reports_to_its_callback(affine):
    reports = queue.Queue()
    affine[0].run_async(["y"], FEED, lambda *report: reports.put(report), "mine")
    outputs, *rest = reports.get(timeout=60)
    assert_same(outputs, affine[1].run(["y"], FEED))
    assert rest == ["mine", ""]
    affine[0].run_async(["w"], FEED, lambda *report: reports.put(report), None)
    assert "no output `w`" in reports.get(timeout=60)[2]


def test_bound_memory_is_read_and_written_in_each_call(affine):
    def results(session):
        x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
        z = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(X))
        binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
        binding.bind_cpu_input("bias", FEED["bias"])
        binding.bind_output("top")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        binding.bind_ortvalue_output("z", z)
        for _ in range(2):
            x += 1
            session.run_with_iobinding(binding)
        return [y, z.numpy().copy(), *binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy().copy()]

    assert_same(*map(results, affine))


def test_a_binding_that_cannot_work_is_refused(affine):
    session, small = affine[0], np.zeros(2, np.float32)
    binding = session.io_binding()
    with pytest.raises(quantir.UnsupportedError, match="'cuda'"):
        binding.bind_output("y", "cuda")
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(quantir.InputError, match=r"bound to memory of float32\[2\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(quantir.UsageError, match="io_binding"):
        session.run_with_iobinding(onnxruntime.IOBinding(session))
