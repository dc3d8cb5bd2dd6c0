"""CUDA, ROCm and Metal compile with no device, to the instructions that they should."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import quantir
from quantir import dialects
from quantir.arithmetic import Scheme
from quantir.backends.gpu import iree_compiler
from quantir.backends.gpu.compiler import prepare
from quantir.backends.gpu.targets import find_target
from quantir.cli.main import main
from quantir.graph.contractions import Rescale
from quantir.graph.quantization import Quantize
from quantir.runtime.gpu import devices
from test.backends.gpu import layers
from test.modules import lowered
from test.processes import in_new_python

pytestmark = pytest.mark.usefixtures("iree")


def kernels(module, backend, name):
    target = find_target(backend, name)
    return list(iree_compiler.device_code(prepare(module, target).source, target).values())


def one_of_each(dynamic=False):
    """The linear layers differ in K, or with dynamic rows they would share one kernel."""
    body, inputs, _ = layers.together(
        layers.linear(50, 70, 33), layers.convolution(9, 3, 8), layers.linear(5, 100, 33)
    )
    return lowered(body, *inputs, dynamic=dynamic)


def count(pattern, files):
    """How many kernels use an instruction."""
    return sum(
        bool(re.search(pattern, kernel)) for text in files for kernel in re.split(r"\.entry|,@function", text)
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cuda_uses_tensor_cores_or_dp4a(dynamic, tmp_path):
    files = kernels(one_of_each(dynamic), "cuda", "sm_90")
    assert count(r"mma\.sync", files) >= 2 - dynamic
    assert count(r"mma\.sync|dp4a", files) == 3
    if ptxas := shutil.which("ptxas"):
        for text in files:
            (source := tmp_path / "kernel.ptx").write_text(text)
            subprocess.run([ptxas, "-arch=sm_90", source, "-o", tmp_path / "kernel.cubin"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "instruction"), [("gfx942", r"v_mfma_i32_\w+_i8"), ("gfx1100", r"v_wmma_i32_\w+_iu8")]
)
def test_rocm_uses_matrix_cores(name, instruction, dynamic):
    assert count(instruction, kernels(one_of_each(dynamic), "rocm", name)) == 3


def requantize(storage="i8"):
    def body(x, scale, bias):
        real = dialects.build(Rescale(np.dtype(np.float32)), x, scale, None, bias)
        return dialects.build(Quantize(Scheme(storage), (0,)), real, scale, np.int32(3))

    return lowered(body, np.zeros(100, np.int32), np.zeros((), np.float32), np.zeros(100, np.float32))


def test_cuda_divides_exactly_and_fuses_nothing():
    (text,) = kernels(requantize(), "cuda", None)
    assert "div.rn.f32" in text
    assert not re.search(r"fma\.|div\.(approx|full)|\.ftz", text)


def test_rocm_divides_exactly():
    (text,) = kernels(requantize(), "rocm", "gfx942")
    assert "v_div_fixup_f32" in text


def test_metal_compiles_but_refuses_float64():
    assert count("kernel void", kernels(one_of_each(), "metal", None)) >= 3
    with pytest.raises(quantir.UnsupportedError, match="float64"):
        layers.compiled(requantize("i32"), "metal")


@pytest.mark.parametrize(
    ("backend", "target"), [("cuda", "sm_35"), ("rocm", "sm_80"), ("vulkan", "x"), ("tpu", None)]
)
def test_unknown_targets_are_refused(backend, target):
    with pytest.raises(quantir.UsageError):
        find_target(backend, target)


def test_a_missing_device_is_an_error_that_says_what_it_needs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(devices.DRIVERS, "cuda", devices.Driver("absent", devices.DRIVERS["cuda"].needs))
    model = layers.compiled(requantize(), "cuda", "sm_86")
    model.save(tmp_path / "model.quantir")
    with pytest.raises(quantir.UnavailableError, match="NVIDIA's driver"):
        quantir.load(tmp_path / "model.quantir")
    assert main(["devices"]) == 0
    assert re.search(r"cuda .* NVIDIA's driver", capsys.readouterr().out)


def test_a_cache_hit_imports_no_mlir(tmp_path):
    (path := tmp_path / "model.mlir").write_text(str(requantize()))
    quantir.compile(path, backend="cuda", cache=tmp_path / "cache")
    code = """if True:
        import sys, quantir
        quantir.compile(sys.argv[1], backend="cuda", cache=sys.argv[2])
        print("torch_mlir" in sys.modules)
    """
    assert in_new_python(code, path, tmp_path / "cache") == "False"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cuda", "rocm", "metal"])
def test_dynamic_integer_scans_and_sums_of_widened_values_compile(backend):
    class Model(torch.nn.Module):
        def forward(self, x):
            wide, real = x.long() + 1, x.float() + 1
            return wide.cumsum(1), (wide * wide).sum(0), wide.argmax(), (real * real).sum(), real * 3

    x, shapes = torch.ones(30, 70, dtype=torch.int8), (dict.fromkeys([0, 1], torch.export.Dim.AUTO),)
    assert quantir.compile(Model(), (x,), backend=backend, dynamic_shapes=shapes).program.backend == backend


@pytest.mark.parametrize("backend", ["cuda", "rocm", "metal"])
def test_reductions_of_a_constant_of_dynamic_size_compile(backend):
    class Model(torch.nn.Module):
        def forward(self, x):
            state = x.new_zeros(x.shape[0], 8)
            return state, state.amax(), state.sum(0)

    shapes = ({0: torch.export.Dim.AUTO},)
    model = quantir.compile(Model(), (torch.ones(3),), backend=backend, dynamic_shapes=shapes)
    assert model.program.backend == backend


def test_one_window_that_is_shorter_than_its_axis_compiles():
    model = quantir.compile(torch.nn.AvgPool2d(4), (torch.ones(1, 2, 6, 6),), backend="cuda")
    assert model.program.backend == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cuda", "rocm", "metal"])
def test_scans_scatters_and_remainders_compile(backend):
    class Model(torch.nn.Module):
        def forward(self, x, index):
            return x.cumsum(0), (x > 0).index_put((index,), x[:2] < 0), x.remainder(0.3)

    inputs, shapes = (torch.randn(9), torch.tensor([3, 1])), ({0: torch.export.Dim.AUTO}, None)
    assert quantir.compile(Model(), inputs, backend=backend, dynamic_shapes=shapes).program.backend == backend
