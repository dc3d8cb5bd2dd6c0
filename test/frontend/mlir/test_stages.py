"""`quantir.compile` takes the IR of each stage, and refuses IR that it cannot run."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from e2e_tests.builders import U8, dq, ints, q


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", ints(torch.int8, 40, 32))

    def forward(self, codes, offset):
        return q(
            nn.functional.linear(dq(codes, 0.125, 171), dq(self.weight, 2.0**-6, 0)) + offset, 0.5, 130, U8
        )


def inputs(rows):
    return ints(U8, rows, 32), torch.randint(4, (rows, 1)).float()


@pytest.mark.parametrize("stage", ["imported", "optimized", "linalg"])
def test_a_stage_keeps_its_names_signs_sizes_and_integer_kernels(stage, tmp_path):
    torch.manual_seed(0)
    model, rows = Layer(), {0: torch.export.Dim("rows", max=50)}
    module = quantir.lower(model, inputs(4), to=stage, dynamic_shapes=(rows, rows))
    module.operation.write_bytecode(bytecode := io.BytesIO())
    (tmp_path / "a.mlirbc").write_bytes(bytecode.getvalue())
    (tmp_path / "a.mlir").write_text(str(module), encoding="utf-8-sig", newline="\r\n")
    codes, offset = inputs(7)
    for source in (module, tmp_path / "a.mlir", tmp_path / "a.mlirbc"):
        compiled = quantir.compile(source)
        (result,) = compiled(codes.numpy(), offset=offset.numpy())
        np.testing.assert_array_equal(result, model(codes, offset).numpy(), strict=True)
        assert [each.integer for each in compiled.report().contractions] == [True]
    with pytest.raises(quantir.InputError, match="rows is 7"):
        compiled(codes, offset[:3])


DOUBLE = """
func.func private @twice(%x: tensor<?xi8>) -> tensor<?xi8> {
  %c = arith.constant 0 : index
  %n = tensor.dim %x, %c : tensor<?xi8>
  %e = tensor.empty(%n) : tensor<?xi8>
  %y = linalg.add ins(%x, %x : tensor<?xi8>, tensor<?xi8>) outs(%e : tensor<?xi8>) -> tensor<?xi8>
  return %y : tensor<?xi8>
}
func.func @forward(%x: tensor<?xi8>) -> tensor<?xi8> {
  %y = call @twice(%x) : (tensor<?xi8>) -> tensor<?xi8>
  return %y : tensor<?xi8>
}
"""


def test_plain_linalg_with_calls_and_examples(tmp_path):
    (tmp_path / "a.mlir").write_text(DOUBLE)
    x = np.int8([1, -2, 3])
    assert quantir.compile(tmp_path)(x[:2])[0].tolist() == [2, -4]
    fixed = quantir.compile(tmp_path / "a.mlir", (x,))
    assert fixed(x)[0].tolist() == [2, -4, 6] and fixed.signature.inputs[0].shape == (3,)


def returning(constant, type_="tensor<2xf32>", attributes=""):
    return f"func.func @main() -> {type_} {attributes} {{\n%c = {constant} : {type_}\nreturn %c : {type_}\n}}"


SHORT_RESOURCE = '\n{-# dialect_resources: {builtin: {w: "0x0400000000000000"}} #-}'
STALE = """attributes {
  signature = {inputs = [], outputs = [{name = "y", dtype = "int8", shape = [2]}], ranges = []}
}"""


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", quantir.InvalidModelError, "is empty"),
        ("module {}", quantir.InvalidModelError, "0 public functions"),
        ("\nfunc.func @main(", quantir.InvalidModelError, r"a\.mlir:2"),
        ("ML\xefR\x00", quantir.InvalidModelError, "not valid MLIR"),
        (DOUBLE.replace("private ", ""), quantir.InvalidModelError, "2 public functions"),
        (DOUBLE.replace("call @twice", "call @forward"), quantir.UnsupportedError, "recursive"),
        ("module attributes {a.b = " + "[" * 100_000, quantir.UnsupportedError, "256 deep"),
        (returning("arith.constant dense_resource<__elided__>"), quantir.InvalidModelError, "no data"),
        (
            returning("arith.constant dense_resource<w>") + SHORT_RESOURCE,
            quantir.InvalidModelError,
            "no data",
        ),
        (
            returning("arith.constant dense<(1.0, 2.0)>", "tensor<2xcomplex<f32>>"),
            quantir.UnsupportedError,
            r"a.mlir:2 is complex",
        ),
        (returning("arith.constant 1", "i32"), quantir.UnsupportedError, "output 0 is i32"),
        (returning("arith.constant dense<1.0>", attributes=STALE), quantir.InvalidModelError, "`y` is int8"),
        (
            returning("bufferization.alloc_tensor()"),
            quantir.UnsupportedError,
            r"alloc_tensor, at \S*a.mlir:2",
        ),
    ],
    ids=lambda value: "" if len(str(value)) > 24 else None,
)
def test_bad_ir_is_refused(text, error, message, tmp_path):
    (tmp_path / "a.mlir").write_bytes(text.encode("latin-1"))
    with pytest.raises(error, match=message):
        quantir.compile(tmp_path / "a.mlir")
