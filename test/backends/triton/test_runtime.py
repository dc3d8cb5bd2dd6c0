"""Loading, tuning and replaying, as far as that can be shown without a GPU."""

import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import quantir
from benchmarks.portable.__main__ import main as write_folder
from e2e_tests.builders import I8, dq, ints, q, randn
from quantir.runtime import _native, program, threads
from test.backends.triton.programs import build, code_of
from test.backends.triton.simulated_gpu import SimulatedGpu
from test.processes import in_new_python

WEIGHT = ints(I8, 48, 32)

_ONLY_TORCH = """
import runpy, sys
for name in "blake3 iree llvmlite ml_dtypes onnx quantir.runtime._native torch_mlir torchao".split():
    sys.modules[name] = None
"""


def layer(x, rows):
    return F.linear(dq(q(x[rows], 0.125, 0, I8), 0.125, 0), dq(WEIGHT, 0.5, 0)).bfloat16()


def inputs(seed=0, rows=70):
    return randn(9, 32, seed=seed), ints(torch.int64, rows, seed=seed, lo=0, hi=8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    build(layer, *inputs()).save(path := tmp_path_factory.mktemp("saved") / "layer.quantir")
    return path


def test_constants_agree_with_the_native_runtime():
    assert (program.ALIGNMENT, threads.MAX_THREADS) == (_native.QUANTIR_ALIGNMENT, _native.MAX_THREADS)


def test_pytorch_only_allocates_views_and_copies(saved):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            used.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    used, compiled, arguments = set(), pickle.loads(pickle.dumps(quantir.load(saved))), inputs()
    with Record():
        result = compiled(*arguments)
    assert torch.equal(result, layer(*arguments))
    views = {"detach", "lift_fresh", "select", "set_", "slice", "split", "view"}
    assert used - views <= {"empty", "new_empty", "fill_", "copy_", "_to_copy", "_local_scalar_dense"}


def test_arrays_and_misaligned_tensors_are_taken(saved):
    compiled, (x, rows) = quantir.load(saved), inputs()
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    assert torch.equal(compiled(shifted, rows), layer(x, rows))
    assert compiled(x.numpy(), rows.numpy()).tolist() == layer(x, rows).tolist()
    with pytest.raises(quantir.InputError, match=r"has shape \[8, 32\]"):
        compiled(x[:8], rows)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_nothing_falls_back(saved, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(quantir.UnavailableError, match=r"needs an NVIDIA or AMD GPU.*TRITON_INTERPRET=1"):
        quantir.load(saved)
    with pytest.raises(quantir.UsageError, match="no target 'sm_70'"):
        build(layer, *inputs(), target="sm_70")


@pytest.mark.slow
def test_a_saved_model_needs_only_torch_triton_and_numpy(saved, tmp_path):
    torch.save((inputs(), layer(*inputs())), tmp_path / "call")
    script = """
import quantir, torch
arguments, expected = torch.load(sys.argv[2])
print(torch.equal(quantir.load(sys.argv[1])(*arguments), expected))"""
    assert in_new_python(_ONLY_TORCH + script, saved, tmp_path / "call") == "True"


@pytest.mark.slow
def test_tiles_are_tuned_once_and_later_calls_replay_a_graph(saved, monkeypatch):
    gpu, compiled = SimulatedGpu(monkeypatch), quantir.load(saved)
    dot = code_of(compiled).kernels[-1]
    assert torch.equal(compiled(*inputs()), layer(*inputs()))
    assert (gpu.timings, gpu.launched[-1][1][:4]) == (len(dot.tiles), dot.tiles[-1][:4])
    assert gpu.timings > 1

    gpu.launched.clear()
    results = [compiled(*inputs(seed)) for seed in (1, 2)]
    assert all(torch.equal(result, layer(*inputs(seed))) for seed, result in enumerate(results, 1))
    assert (gpu.replays, [name for name, _ in gpu.launched]) == (2, ["bind"] * 2)
    with pytest.raises(quantir.InputError, match="out of range"):
        compiled(inputs()[0], torch.full([70], 9))
    assert torch.equal(compiled(*inputs()), layer(*inputs()))

    assert torch.equal(quantir.load(saved)(*inputs()), layer(*inputs()))
    assert gpu.timings == len(dot.tiles)  # They were on disk.


@pytest.mark.slow
def test_sizes_that_are_alike_share_their_tuning(monkeypatch):
    compiled, gpu = build(layer, *inputs(), dynamic=[[], [0]]), SimulatedGpu(monkeypatch)
    timings = []
    for rows in (33, 35, 1, 200):
        assert torch.equal(compiled(*inputs(rows=rows)), layer(*inputs(rows=rows)))
        timings.append(gpu.timings)
    assert 0 < timings[0] == timings[1] < timings[3]
    assert not gpu.replays


@pytest.mark.parametrize(
    ("target", "capability", "problem"),
    [
        ("sm_90", (8, 0), "uses float8e4nv"),
        ("gfx942", (9, 0), "is for AMD"),
        ("sm_80", (7, 5), "sm_80 or later"),
    ],
)
@pytest.mark.slow
def test_a_gpu_that_does_not_fit_is_named(target, capability, problem, monkeypatch):
    codes = randn(16, 32).to(torch.float8_e4m3fn)
    compiled = build(lambda x: x.float() @ codes.float().t(), codes, target=target)
    SimulatedGpu(monkeypatch).capability = capability
    with pytest.raises(quantir.UnavailableError, match=problem):
        compiled(codes)


@pytest.mark.slow
def test_the_portable_folder_checks_and_times_by_itself(tmp_path):
    folder, figures = tmp_path / "folder", tmp_path / "figures.json"
    write_folder([str(folder), "--size=small", "--filter=^(matmul-.*|encoder|while_loop|onnx_saturates)$"])
    script = f"""
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
sys.path.insert(0, {str(folder)!r})
sys.argv[0] = {str(folder / "run.py")!r}
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    print(end.code, sys.modules["quantir"].__file__)"""
    arguments = f"--output={figures}", "--jobs=1", "--without=torch.compile"
    printed = in_new_python(_ONLY_TORCH + script, *arguments, cwd=tmp_path)
    assert printed.splitlines()[-2:] == ["5 passed, 0 failed, 0 skipped", f"0 {folder}/quantir/__init__.py"]
    timed = {name: set(each["speedup"]) for name, each in json.loads(figures.read_text())["models"].items()}
    assert timed == {
        "matmul-int8": {"torch._int_mm", "float16"},
        "matmul-fp8": {"torch._scaled_mm", "float16"},
        "encoder": {"float16"},
    }

    stored = torch.load(answers := folder / "models/matmul-int8.answers", weights_only=False)
    torch.save({**stored, "expected": stored["expected"] + 1}, answers)
    printed = in_new_python(_ONLY_TORCH + script, *arguments, "--filter=int8", cwd=tmp_path)
    assert printed.splitlines()[-2:] == ["0 passed, 1 failed, 0 skipped", f"1 {folder}/quantir/__init__.py"]
