"""torch-mlir's IR gives what eager PyTorch gives, through `quantir.compile` and through `quantir-opt`."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch_mlir import fx

import quantir
from e2e_tests.builders import Fn, near_halves
from quantir.cli import opt
from quantir.frontend.torch.meta_kernels import register_missing_shape_functions

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
SCALES, ZERO_POINTS = torch.tensor([0.1, 0.3, 0.07]), torch.tensor([0, 3, -2], dtype=torch.int32)
KEPT = ["aten.fake_quantize_per_tensor_affine"]  # Or torch-mlir's own pipeline replaces it with a division.


def near_ties():
    """For each scale, the values halfway between two codes and the floats on either side of them."""
    return np.stack([near_halves(scale) for scale in SCALES.tolist()])


def saved(folder, fn, *arrays, **options):
    register_missing_shape_functions()
    module = fx.export_and_import(
        Fn(lambda m, *inputs: fn(*inputs)), *map(torch.from_numpy, arrays), **options
    )
    (folder / "in.mlir").write_text(str(module))
    return folder / "in.mlir"


def through_opt(path, *flags):
    assert opt.main([str(path), *flags, "-o", str(path.with_name("out.mlir"))]) == 0
    return path.with_name("out.mlir")


def assert_eager_bits(compiled, fn, *arrays):
    results = compiled(*arrays)
    assert isinstance(results, tuple)
    for result, wanted in zip(results, fn(*map(torch.from_numpy, arrays)), strict=True):
        np.testing.assert_array_equal(result, wanted.numpy(), strict=True)


def fake_quantizers(x, scales, zero_points):
    on = torch.ones(1, dtype=torch.int64)
    return (
        *aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, 3, -100, 100),
        aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, 3, -128, 127)[0],
        *aten.fake_quantize_per_channel_affine_cachemask(x, SCALES, ZERO_POINTS, 0, -100, 100),
        torch.fake_quantize_per_channel_affine(x, scales, zero_points, 0, -100, 100),
        *aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
            x, scales[1], zero_points[1], on, 0, 255
        ),
    )


def decomposed_quantizers(x, scales, zero_points):
    codes = decomposed.quantize_per_tensor(x, 0.1, 130, 0, 255, torch.uint8)
    rows = decomposed.quantize_per_channel(x, scales, zero_points, 0, -128, 127, torch.int8)
    return (
        codes,
        decomposed.dequantize_per_tensor(codes, 0.1, 130, 0, 255, torch.uint8),
        decomposed.dequantize_per_channel(rows, scales, zero_points, 0, -128, 127, torch.int8),
    )


@pytest.mark.parametrize("output_type", ["raw", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [fake_quantizers, decomposed_quantizers])
def test_quantization_ops_are_exact_near_ties(fn, output_type, tmp_path):
    arrays = near_ties(), SCALES.numpy(), ZERO_POINTS.numpy()
    path = saved(tmp_path, fn, *arrays, output_type=output_type, backend_legal_ops=KEPT)
    assert_eager_bits(quantir.compile(path), fn, *arrays)

    lowered = through_opt(path, "--to=linalg")
    assert "torch.aten" not in lowered.read_text()
    results = quantir.compile(lowered)(*arrays)
    for result, wanted in zip(results, fn(*map(torch.from_numpy, arrays)), strict=True):
        assert result.tobytes() == wanted.numpy().tobytes()


@pytest.mark.parametrize("flag", ["--to=optimized", "--decompose-cachemask", "--lower-torch"])
def test_no_pass_meets_a_torch_quantization_op(flag, tmp_path):
    def fn(x):
        used = aten.fake_quantize_per_channel_affine_cachemask(x, SCALES, ZERO_POINTS, 0, -100, 100)
        return *used, aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, 3, -100, 100)[0]

    text = through_opt(saved(tmp_path, fn, near_ties()), flag).read_text()
    assert text.count("quantir.fake_quantize") == 2 and "aten.fake_quantize" not in text
    assert text.count("quantir.fake_quantize_cachemask") == (2 if flag == "--lower-torch" else 1)


QUANTIZED_TENSORS = """
!x = !torch.vtensor<[3,?],f32>
!s = !torch.vtensor<[3],f32>
!z = !torch.vtensor<[3],si32>
!u8 = !torch.vtensor<[3,?],ui8>
!i8 = !torch.vtensor<[3,?],si8>
!qu = !torch.vtensor<[3,?],!torch.quint8>
!qi = !torch.vtensor<[3,?],!torch.qint8>
func.func @forward(%x: !x, %s: !s, %z: !z) -> (!u8, !x, !i8, !x) {
  %scale = torch.constant.float 0.1
  %zero = torch.constant.int 130
  %axis = torch.constant.int 0
  %qint8 = torch.constant.int 12
  %quint8 = torch.constant.int 13
  %a = torch.aten.quantize_per_tensor %x, %scale, %zero, %quint8
      : !x, !torch.float, !torch.int, !torch.int -> !qu
  %codes = torch.aten.int_repr %a : !qu -> !u8
  %b = torch.aten._make_per_tensor_quantized_tensor %codes, %scale, %zero
      : !u8, !torch.float, !torch.int -> !qu
  %real = torch.aten.dequantize.self %b : !qu -> !x
  %c = torch.aten.quantize_per_channel %x, %s, %z, %axis, %qint8 : !x, !s, !z, !torch.int, !torch.int -> !qi
  %rows = torch.aten.int_repr %c : !qi -> !i8
  %real_rows = torch.aten.dequantize.tensor %c : !qi -> !x
  return %codes, %real, %rows, %real_rows : !u8, !x, !i8, !x
}
"""


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_quantized_tensors_of_a_dynamic_size(tmp_path):
    def fn(x, scales, zero_points):
        whole = torch.quantize_per_tensor(x, 0.1, 130, torch.quint8)
        rows = torch.quantize_per_channel(x, scales, zero_points, 0, torch.qint8)
        return whole.int_repr(), whole.dequantize(), rows.int_repr(), rows.dequantize()

    (path := tmp_path / "in.mlir").write_text(QUANTIZED_TENSORS)
    converted = through_opt(path, "--convert-torch-quantization")
    assert "qint8" not in converted.read_text()
    for source in (path, converted):
        assert_eager_bits(quantir.compile(source), fn, near_ties(), SCALES.numpy(), ZERO_POINTS.numpy())


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"output_type": "torch"}, marks=pytest.mark.slow),
        pytest.param({"import_symbolic_shape_expressions": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ordinary_ops_and_dynamic_sizes_are_as_in_eager_mode(options, tmp_path):
    def fn(x, y):
        left, right = torch.maximum(x, y).split(2, 1)
        return left.reshape(x.shape[0] * 2).double(), right[:, torch.tensor([1])].reciprocal()

    def inputs(rows):
        x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4) - 3
        return x, np.where(x == 1, np.float32("nan"), np.float32(0))

    rows = {0: torch.export.Dim("rows", min=3, max=20)}
    compiled = quantir.compile(saved(tmp_path, fn, *inputs(6), dynamic_shapes=((rows, rows),), **options))
    assert_eager_bits(compiled, fn, *inputs(9))
    with pytest.raises(quantir.InputError):
        compiled(inputs(9)[0], inputs(8)[1])
    if "import_symbolic_shape_expressions" in options:
        with pytest.raises(quantir.InputError, match="from 3 to 20"):
            compiled(*inputs(21))


def test_a_quantized_layer_runs_on_integers(tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 32), torch.randn(4, 32).numpy()

    def fn(x):
        x = torch.fake_quantize_per_tensor_affine(x, 2.0**-5, 3, -128, 127)
        return (
            nn.functional.linear(x, torch.fake_quantize_per_tensor_affine(weight, 2.0**-4, 0, -127, 127)),
        )

    compiled = quantir.compile(saved(tmp_path, fn, x))
    assert [each.integer for each in compiled.report().contractions] == [True]
    assert_eager_bits(compiled, fn, x)


def test_ops_that_cannot_be_read_are_named_with_their_lines(tmp_path):
    (path := tmp_path / "in.mlir").write_text("""!x = !torch.vtensor<[2],f32>
        func.func @main(%x: !x) -> !x {
          %y = torch.operator "onnx.Relu"(%x) : (!x) -> !x
          %z = torch.operator "torch.aten.save"(%y) : (!x) -> !x
          return %z : !x
        }""")
    with pytest.raises(
        quantir.UnsupportedError, match=r"(?s)onnx.Relu, at \S*in.mlir:3.*aten.save, at \S*in.mlir:4"
    ):
        quantir.compile(path)


def test_numbers_come_from_constants_and_from_inputs(tmp_path):
    (path := tmp_path / "in.mlir").write_text("""!x = !torch.vtensor<[2],f32>
        !n = !torch.vtensor<[],f32>
        func.func @main(%n: !n) -> !x {
          %c = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !x
          %three = torch.vtensor.literal(dense<3.0> : tensor<f32>) : !n
          %known = torch.aten.Float.Tensor %three : !n -> !torch.float
          %given = torch.aten.Float.Tensor %n : !n -> !torch.float
          %y = torch.aten.mul.Scalar %c, %given : !x, !torch.float -> !x
          %z = torch.aten.mul.Scalar %y, %known : !x, !torch.float -> !x
          return %z : !x
        }""")
    assert quantir.compile(path)(np.float32(5))[0].tolist() == [15, 30]


def test_an_op_that_pytorch_rejects_is_named_with_its_line(tmp_path):
    (path := tmp_path / "in.mlir").write_text("""!x = !torch.vtensor<[2],f32>
        func.func @main(%x: !x) -> !x {
          %y = torch.aten.mm %x, %x : !x, !x -> !x
          return %y : !x
        }""")
    with pytest.raises(quantir.InvalidModelError, match=r"in.mlir:3 \(aten.mm\): .*2D"):
        quantir.compile(path)


@pytest.mark.parametrize("output_type", ["linalg-on-tensors", "tosa", "stablehlo"])
def test_what_torch_mlir_lowered_itself_compiles(output_type):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 3, 2, 1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64, 5)]
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 3, 8, 8)
    compiled = quantir.compile(fx.export_and_import(model, x, output_type=output_type))
    np.testing.assert_allclose(compiled(x.numpy())[0], model(x), atol=1e-5)
