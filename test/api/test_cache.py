import contextlib
import dataclasses
import functools
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantir
from e2e_tests.builders import Fn
from quantir.api.cache import Cache, source_digest
from quantir.api.fingerprint import fingerprint_program
from quantir.api.model_files import checkpoint_digest
from test.api.models import BATCH, Classifier, features
from test.api.test_backends import DOUBLE
from test.processes import in_new_python
from test.runtime.probes import SIGNATURE, probe


def compile_in(folder, model, args=(), **options):
    """The compiled model, and whether it came from the cache."""
    messages = []
    compiled = quantir.compile(model, args, cache=folder, progress=messages.append, **options)
    return compiled, "generating code" not in messages


def test_only_the_same_model_and_options_hit(tmp_path):
    x = features(2)
    first, hit = compile_in(tmp_path, Classifier(), (x,), threads=1)
    assert not hit
    again, hit = compile_in(tmp_path, Classifier(), (x,), threads=1)
    assert hit and torch.equal(again(x), first(x)) and again.report() == first.report()
    for options in ({"target": "portable"}, {"precompute_scales": False}, {"threads": 2}):
        assert not compile_in(tmp_path, Classifier(), (x,), **{"threads": 1} | options)[1]


def test_an_onnx_model_is_keyed_on_its_weights_and_a_damaged_entry_is_replaced(tmp_path):
    def compile_with(last_weight):
        model = parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> m (float[999] x) => (float[999] y) { y = Add(x, w) }'
        )
        model.graph.initializer.append(numpy_helper.from_array(np.float32([*range(998), last_weight]), "w"))
        compiled, hit = compile_in(tmp_path, model)
        assert compiled(np.zeros(999, np.float32))[0][-1] == last_weight
        return hit

    assert [compile_with(1), compile_with(1), compile_with(2)] == [False, True, False]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert [compile_with(2), compile_with(2)] == [False, True]


def save_with_external_data(folder, weight):
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> m (float[N, 4] x) => (float[N, 4] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(np.full(4, weight, np.float32), "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "m.onnx"


def test_a_file_is_keyed_on_its_external_data_and_its_example_shapes(tmp_path):
    path, cache, x = save_with_external_data(tmp_path, 1), tmp_path / "cache", np.zeros((2, 4), np.float32)
    hits = [compile_in(cache, path, args)[1] for args in [(x,), (x + 1,), (x[:1],)]]
    assert hits == [False, True, False]

    weights = tmp_path / "weights"
    before = weights.stat()
    np.full(4, 2, np.float32).tofile(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    compiled, hit = compile_in(cache, path, (x,))
    assert not hit and (compiled(x)[0] == 2).all()

    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "weights").symlink_to(weights)
    with pytest.raises(quantir.InvalidModelError, match="leaves the model's folder"):
        compile_in(cache, shutil.copy(path, tmp_path / "inner"), (x,))


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    path, cache = save_with_external_data(tmp_path, 1), tmp_path / "cache"
    monkeypatch.setattr(Cache, "get", lambda *_: np.full(4, 2, np.float32).tofile(tmp_path / "weights"))
    quantir.compile(path, cache=cache)
    assert not list(cache.glob("*.quantir"))


def test_a_hit_for_a_file_imports_neither_torch_nor_mlir(tmp_path):
    (tmp_path / "double.mlir").write_text(DOUBLE)
    paddle = Path(__file__).parents[2] / "e2e_tests/paddle_models/cnn_pdmodel"
    files = [save_with_external_data(tmp_path, 1), tmp_path / "double.mlir", paddle]
    for path in files:
        quantir.compile(path, cache=tmp_path / "cache")
    code = """if True:
        import sys, quantir
        from quantir.cli.main import main
        for path in sys.argv[2:]:
            quantir.compile(path)
            assert main(["compile", "--quiet", path, "-o", sys.argv[1]]) == 0
        print(sorted({"sympy", "torch", "torch_mlir"} & sys.modules.keys()))
    """
    environment = os.environ | {"QUANTIR_CACHE_DIR": str(tmp_path / "cache")}
    assert in_new_python(code, tmp_path / "out.quantir", *files, env=environment).endswith("[]")


def test_compiling_onnx_does_not_import_torch(tmp_path):
    code = "import sys, quantir; quantir.compile(sys.argv[1], cache=False); print('torch' in sys.modules)"
    assert in_new_python(code, save_with_external_data(tmp_path, 1)) == "False"


def fingerprint(model, x=None, **options):
    return fingerprint_program(torch.export.export(model, (features(2) if x is None else x,), **options))


def test_the_fingerprint_sees_weights_constants_shapes_and_ranges():
    def wrapped(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(24, 4, bias=False))
        quantize_(model, Int8WeightOnlyConfig())
        return model

    def variants():
        return [
            fingerprint(Classifier()),
            fingerprint(Classifier(seed=2)),
            fingerprint(Classifier(scale=0.125 + 2**-26)),
            fingerprint(Classifier(), features(3)),
            fingerprint(Classifier(), dynamic_shapes=BATCH),
            fingerprint(Classifier(), dynamic_shapes=({0: torch.export.Dim("batch", max=63)},)),
            fingerprint(Classifier(), dynamic_shapes=({0: torch.export.Dim("rows", max=64)},)),
            fingerprint(wrapped(0)),
            fingerprint(wrapped(1)),
        ]

    first = variants()
    assert None not in first and len(set(first)) == len(first) and variants() == first


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


@pytest.mark.parametrize(
    ("function", "x", "context"),
    [
        pytest.param(
            lambda m, x: x > 2**24 + 0.5,
            torch.tensor([2**24 + 1, 2]),
            lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
            id="default dtype",
        ),
        pytest.param(
            lambda m, x: x * (torch.full((2,), 1e-30) * 1e-10 > 0),
            torch.ones(2),
            lambda: setting(torch.set_flush_denormal, True, False),
            id="flush denormal",
        ),
        pytest.param(lambda m, x: x @ x, torch.ones(2, 2), lambda: torch.autocast("cpu"), id="autocast"),
    ],
)
def test_the_cache_follows_the_global_settings_that_change_a_result(tmp_path, function, x, context):
    model = Fn(function)
    for settings in (contextlib.nullcontext, context):
        with settings():
            compiled, hit = compile_in(tmp_path, model, (x,))
            assert not hit
            torch.testing.assert_close(compiled(x), model(x))


def test_the_fingerprint_sees_the_quantized_engine():
    program = torch.export.export(nn.ReLU(), (features(2),))
    before, usual = fingerprint_program(program), torch.backends.quantized.engine
    other = next(each for each in torch.backends.quantized.supported_engines if each != usual)
    with setting(functools.partial(setattr, torch.backends.quantized, "engine"), other, usual):
        assert fingerprint_program(program) != before


def test_a_custom_op_has_no_fingerprint_since_its_meaning_can_change():
    twice = torch.library.custom_op(
        "test_cache::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    twice.register_fake(torch.empty_like)

    class Custom(nn.Module):
        def forward(self, x):
            return twice(x)

    assert fingerprint(Custom()) is None


def test_the_key_follows_the_compilers_source(tmp_path):
    (tmp_path / "a.py").write_text("1")
    before = source_digest(tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "a.pyc").write_text("1")
    assert source_digest(tmp_path) == before
    (tmp_path / "a.py").write_text("2")
    assert source_digest(tmp_path) != before


def test_readers_see_whole_entries_while_writers_race(tmp_path):
    cache, key, programs = Cache(tmp_path, 1 << 20), "0" * 64, [probe("count", w).program for w in range(4)]

    def write_and_read(index):
        cache.put(key, programs[index % 4], SIGNATURE)
        return cache.get(key).program.weights[0]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) <= {0, 1, 2, 3}
    assert [path.name for path in tmp_path.iterdir()] == [f"{key}.quantir"]


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_a_large_entry_is_mapped_with_its_attachments_and_still_checked(tmp_path):
    cache, key = Cache(tmp_path, 1 << 30), "0" * 64
    weights = np.arange(5 << 20).view(np.uint8)
    program = dataclasses.replace(probe("count").program, weights=weights, attachments={"about": b"{}"})
    cache.put(key, program, SIGNATURE)
    found = cache.get(key).program
    assert isinstance(found.weights.base.base.obj, mmap.mmap)
    assert np.array_equal(found.weights, weights) and found.attachments == {"about": b"{}"}

    (path,) = tmp_path.iterdir()
    for position in (100, 20 << 20, path.stat().st_size - 33):
        flip(path, position)
        assert cache.get(key) is None
        flip(path, position)
        assert cache.get(key) is not None
    os.truncate(path, 35 << 20)
    assert cache.get(key) is None


def test_data_is_checked_and_evicted_like_a_program(tmp_path):
    cache, (a, b, c) = Cache(tmp_path, 2500), (letter * 64 for letter in "abc")
    for age, key in enumerate((a, b)):
        cache.put_data(key, key[0].encode() * 1000)
        os.utime(tmp_path / f"{key}.data", (age, age))
    assert cache.get_data(a) == b"a" * 1000
    cache.put_data(c, b"c" * 1000)
    flip(tmp_path / f"{c}.data", 500)
    assert [cache.get_data(key) for key in (a, b, c)] == [b"a" * 1000, None, None]


def test_a_checkpoints_digest_sees_every_byte_of_the_model_and_no_other_file(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (weights := tmp_path / "model.safetensors").write_bytes(bytes(9 << 20))
    digests = [checkpoint_digest(tmp_path)]
    (tmp_path / "notes.json").write_text("{}")
    assert checkpoint_digest(tmp_path) == digests[0]
    for position in (0, 4 << 20, (9 << 20) - 1):
        flip(weights, position)
        digests.append(checkpoint_digest(tmp_path))
    (tmp_path / "quantize_config.json").touch()
    assert len({*digests, checkpoint_digest(tmp_path)}) == 5


def test_the_least_recently_used_entry_goes_and_other_files_stay(tmp_path):
    model = probe("count")
    model.save(tmp_path / "mine.quantir")
    cache = Cache(tmp_path, 2 * (tmp_path / "mine.quantir").stat().st_size)
    for age, key in enumerate("ab"):
        cache.put(key * 64, model.program, SIGNATURE)
        os.utime(tmp_path / f"{key * 64}.quantir", (age, age))
    cache.get("a" * 64)
    cache.put("c" * 64, model.program, SIGNATURE)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "m"]


@pytest.mark.parametrize("problem", ["is a file", "anyone can write"])
def test_an_unusable_folder_is_passed_over_with_a_warning(tmp_path, caplog, problem):
    folder = tmp_path / "cache"
    folder.touch() if problem == "is a file" else folder.mkdir()
    folder.chmod(0o777)
    assert Cache.open(folder) is None
    assert "without the cache" in caplog.text
