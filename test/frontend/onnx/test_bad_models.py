"""A damaged or unsupported model gets an error that names the cause."""

import os
import random
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import quantir
from e2e_tests.onnx_builders import DQ, Q, f32, i8, i64, ints, make_model, microsoft, node, randn, u8
from quantir import InputError, InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.onnx import import_onnx
from quantir.frontend.onnx.model import read_model
from quantir.frontend.onnx.tensors import open_tensor
from quantir.frontend.onnx.wire import _header

X = {"x": randn(2, 4)}


def linear():
    nodes = [
        Q("x", "q"),
        DQ("q", "d"),
        DQ("w", "k", "w", axis=1),
        node("MatMul", ["d", "k"], ["p"], name="fc"),
        node("Reshape", ["p", "to"], ["y"]),
    ]
    constants = {
        "s": f32(0.5),
        "z": u8(3),
        "w": ints(i8, 4, 6),
        "sw": randn(6),
        "zw": ints(i8, 6),
        "to": i64([0, 2, -1]),
    }
    return make_model(nodes, X, shapes={"x": ["batch", 4]}, **constants)


def weight_of(model):
    return next(tensor for tensor in model.graph.initializer if tensor.name == "w")


def with_external_weight(folder, location, **entries):
    model = linear()
    weight = weight_of(model)
    (folder / "weights.bin").write_bytes(weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_file_cut_off_anywhere_is_refused(tmp_path):
    data, path = linear().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(InvalidModelError, match=r"cut\.onnx.*cut off"):
            import_onnx(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04" + bytes(64), "not an ONNX model"),
        (b"<html></html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, data, cause):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(InvalidModelError, match=cause):
        import_onnx(tmp_path / "m.onnx")


def test_a_file_with_changed_bytes_imports_or_raises_our_error(tmp_path):
    data, rng, path, imported = linear().SerializeToString(), random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(400):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            mutant[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(32)])
        path.write_bytes(mutant)
        try:
            quantir.infer_shapes(path)
            imported += import_onnx(path).module.operation.verify()
        except quantir.Error as error:
            assert not isinstance(error, quantir.CompilerError)
    assert 0 < imported < 400


@pytest.mark.parametrize(
    "location",
    ["../weights.bin", "sub/../../weights.bin", "..\\weights.bin", "{outside}/weights.bin", "link.bin"],
)
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    path = with_external_weight(folder, location.format(outside=tmp_path))
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(InvalidModelError, match=r"'w'.*leaves the model's folder"):
        import_onnx(path)


def test_a_hub_cache_of_links_is_one_folder(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    with_external_weight(blobs, "model.onnx_data")
    (snapshot / "model.onnx").symlink_to(blobs / "model.onnx")
    (snapshot / "model.onnx_data").symlink_to(blobs / "weights.bin")
    assert str(import_onnx(snapshot / "model.onnx").module) == str(import_onnx(linear()).module)


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("gone.bin", {}, "'gone.bin' is missing"),
        ("pipe", {}, "'pipe' is missing"),
        ("weights.bin", {"offset": 8}, "cut off"),
        ("weights.bin", {"offset": -1}, "offset '-1'"),
        ("weights.bin", {"length": 2**50}, "takes 24 bytes"),
        ("", {}, "names no data file"),
    ],
)
def test_bad_external_data_is_named(tmp_path, location, entries, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidModelError, match=cause):
        import_onnx(with_external_weight(tmp_path, location, **entries))


def test_large_weights_are_read_from_the_models_own_file(tmp_path):
    model, path = make_model([node("MatMul", ["x", "w"], ["y"])], X, w=randn(4, 64)), tmp_path / "m.onnx"
    onnx.save(model, path)
    assert str(import_onnx(path, data_folder=tmp_path / "data").module) == str(import_onnx(model).module)
    weight_of(model).raw_data += bytes(4)
    onnx.save(model, path)
    with pytest.raises(InvalidModelError, match="does not match its size"):
        import_onnx(path)


def wide(**names):
    return make_model([node("MatMul", ["x", "w"], ["y"], **names)], X, w=np.ones((4, 64), np.float32))


def test_a_file_of_zeros_is_refused_at_once(tmp_path):
    (tmp_path / "m.onnx").write_bytes(bytes(16 << 20))
    start = time.process_time()
    with pytest.raises(InvalidModelError, match="does not parse"):
        import_onnx(tmp_path / "m.onnx")
    assert time.process_time() - start < 2


@pytest.mark.parametrize("unknown", [b"\xfb\x07\x08\x01\xfc\x07", b"\xfd\x07four", b"\xf8\x07\x01" * 200])
def test_unknown_fields_are_skipped_as_protobuf_skips_them(tmp_path, unknown):
    model, path = wide(), tmp_path / "m.onnx"
    later = TensorProto(raw_data=randn(4, 64).tobytes()).SerializeToString()
    data = weight_of(model).SerializeToString() + unknown + later
    model.graph.ClearField("initializer")
    graph = _header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(data)) + data + unknown
    path.write_bytes(
        model.SerializeToString() + _header(model.GRAPH_FIELD_NUMBER, len(graph)) + graph + unknown
    )
    assert read_model(path).proto == onnx.load(path)


@pytest.mark.parametrize("change", [lambda path: onnx.save(wide(name="longer"), path), os.remove])
def test_weights_are_not_read_from_a_file_that_changed_since_it_was_parsed(tmp_path, change):
    onnx.save(wide(), path := tmp_path / "m.onnx")
    proto, folder = read_model(path)
    change(path)
    with pytest.raises(InvalidModelError, match="changed while it was being read"):
        open_tensor(weight_of(proto), folder)()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_weights_are_read_from_a_file_that_has_no_name(tmp_path):
    onnx.save(wide(), path := tmp_path / "m.onnx")
    with path.open("rb") as file:
        path.unlink()
        assert import_onnx(f"/proc/self/fd/{file.fileno()}").module.operation.verify()


def test_a_proto_without_its_external_data_asks_for_the_path(tmp_path):
    model = onnx.load(with_external_weight(tmp_path, "weights.bin"), load_external_data=False)
    with pytest.raises(InvalidModelError, match="Pass the model's path"):
        import_onnx(model)
    assert import_onnx(model, data_folder=tmp_path).module.operation.verify()


@pytest.mark.parametrize(
    ("dims", "cause"),
    [([2**40, 2**40], "impossible size"), ([-4, 6], "impossible size"), ([4, 2**30], "far less data")],
)
def test_an_absurd_size_is_refused_before_anything_is_allocated(dims, cause):
    model = linear()
    weight_of(model).dims[:] = dims
    with pytest.raises(InvalidModelError, match=f"'w'.*{cause}"):
        import_onnx(model)


@pytest.mark.parametrize(
    ("nodes", "error", "cause"),
    [
        (
            [
                node("Add", ["x", "b"], ["a"], "one"),
                node("Neg", ["a"], ["b"], "two"),
                node("Neg", ["b"], ["y"]),
            ],
            InvalidModelError,
            "cycle of 2 nodes, through `one`, `two`",
        ),
        (
            [node("Add", ["x", "bias"], ["y"], "n")],
            InvalidModelError,
            "`n` .Add.: its input 'bias' is missing",
        ),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], InvalidModelError, "'y' is defined twice"),
        ([node("Neg", ["x"], ["z"])], InvalidModelError, "output 'y' is missing"),
        ([node("Frobnicate", ["x"], ["y"], "n")], UnsupportedError, "`n` .Frobnicate.: unknown operator"),
        (
            [node("Relu", ["x"], ["y"], "n", domain="acme")],
            UnsupportedError,
            "unknown operator 'Relu' .* 'acme'",
        ),
        ([node("MatMul", ["x", "x"], ["y"], "n")], ShapeError, "`n` .MatMul.: .*4 features.*expects 2"),
        ([node("Add", ["x", "huge"], ["y"])], ShapeError, "float32 and int64"),
        ([node("Relu", ["x"], ["y"], alpha=1.0)], InvalidModelError, "no attribute 'alpha'"),
        ([node("Transpose", ["x"], ["y"], perm=[0, 0])], ShapeError, "not a permutation"),
        ([node("Softmax", ["x"], ["y"], axis=2)], ShapeError, "axis 2 is out of range"),
        ([node("Gather", ["x", "huge"], ["y"])], ShapeError, "outside a size of 2"),
        ([node("ConstantOfShape", ["huge"], ["y"])], InvalidModelError, "impossible size"),
        ([node("QuantizeLinear", ["x", "three"], ["y"])], ShapeError, "3 entries on axis 1"),
        ([microsoft("MatMulNBits", ["x"], K=4, N=4)], InvalidModelError, "'block_size' is missing"),
        ([microsoft("Gelu", ["x"], ["y"], approximate="tanh")], UnsupportedError, "attribute 'approximate'"),
        ([microsoft("QuickGelu", ["x", "x"])], UnsupportedError, "its input 1 is not supported"),
        ([node("Det", ["three"], ["y"], "n")], ShapeError, "`n` .Det."),
        ([node("Unique", ["three"], ["y"], "n", axis=3)], ShapeError, "`n` .Unique."),
    ],
)
def test_a_bad_graph_is_explained(nodes, error, cause):
    with pytest.raises(error, match=cause):
        import_onnx(make_model(nodes, X, huge=i64([2**31, 2**31]), three=f32([1, 2, 3])))


def test_a_function_that_calls_itself_is_refused():
    call = node("Again", ["x"], ["y"], domain="local")
    model = make_model([call], X)
    model.functions.append(helper.make_function("local", "Again", ["x"], ["y"], [call], model.opset_import))
    with pytest.raises(UnsupportedError, match="call themselves"):
        import_onnx(model)


def test_sizes_that_square_themselves_do_not_explode():
    nodes = [node("Shape", ["x"], ["s"], end=1), node("Add", ["s", "one"], ["s0"])]
    nodes += [node("Mul", [f"s{i}", f"s{i}"], [f"s{i + 1}"]) for i in range(200)]
    model = make_model(nodes, X, ("s200",), {"x": ["n", 4]}, one=i64([1]))
    assert quantir.infer_shapes(model)["s200"].shape == (1,)


@pytest.mark.parametrize("opset", [0, 1000])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(UnsupportedError, match=f"opset {opset}"):
        import_onnx(make_model([node("Relu", ["x"], ["y"])], X, opset=opset))


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((randn(2, 5),), {}, r"\[batch, 4\], but \[2, 5\]"),
        ((randn(2, 4),) * 2, {}, "2 example inputs"),
        ((), {"input": randn(2, 4)}, "no input 'input'"),
        ((randn(2, 4),), X, "both by position and by name"),
    ],
)
def test_examples_must_fit_the_inputs(args, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        import_onnx(linear(), args, kwargs)


def test_what_the_symbols_leave_open_is_checked_at_run_time():
    nodes = [
        node("Shape", ["x"], ["n"]),
        node("Slice", ["table", "zero", "n"], ["rows"]),
        node("Add", ["x", "rows"], ["y"], "embed"),
    ]
    compiled = quantir.compile(
        make_model(nodes, {"x": randn(2)}, shapes={"x": ["seq"]}, table=randn(4), zero=i64([0]))
    )
    np.testing.assert_array_equal(compiled(np.zeros(4, f32))[0], randn(4))
    with pytest.raises(quantir.Error, match=r"min\(seq, 4\)\] does not broadcast to \[seq"):
        compiled(randn(5))


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Split", ["x", "lengths"], ["y", "rest"], axis=1)],
        [
            node("SplitToSequence", ["x", "lengths"], ["parts"], axis=1),
            node("ConcatFromSequence", ["parts"], ["y"], axis=1),
        ],
    ],
)
def test_a_part_of_negative_length_is_refused(nodes):
    with pytest.raises(ShapeError, match="a part has a negative length"):
        import_onnx(make_model(nodes, X, lengths=i64([5, -1])))
