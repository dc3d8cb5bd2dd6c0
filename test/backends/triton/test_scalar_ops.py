"""Each arith and math op that a contract may hold, against the CPU's LLVM code, and compiled for GPUs."""

import numpy as np
import pytest

import quantir
from e2e_tests.configs.triton import TARGETS
from quantir.backends.triton.assembly import assemble
from quantir.ir.scalar_ops import TRANSCENDENTAL
from test.backends.cpu.harness import tensor

pytestmark = pytest.mark.slow

_BINARY_INTEGER = "addi subi muli andi ori xori maxsi minsi maxui minui"
_DIVISIONS = "divsi divui remsi remui floordivsi ceildivsi ceildivui"
_COMPARISONS = "eq ne slt sle sgt sge ult ule ugt uge"
_FLOAT_COMPARISONS = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
_SMALL = """%most = arith.constant 100.0 : {0}
          %size = math.absf %a : {0}
          %small = arith.minnumf %size, %most : {0}"""


def integer_ops(type_):
    names = _BINARY_INTEGER + ("" if type_ == "i1" else f" {_DIVISIONS}")
    ops = [(f"arith.{name} %a, %b : {type_}", type_) for name in names.split()]
    ops += [(f"arith.cmpi {name}, %a, %b : {type_}", "i1") for name in _COMPARISONS.split()]
    for float_ in ("f16", "bf16", "f32", "f64"):
        ops += [(f"arith.{name} %a : {type_} to {float_}", float_) for name in ("sitofp", "uitofp")]
    ops += [(f"arith.{name} %a : {type_} to i64", "i64") for name in ("extsi", "extui") if type_ != "i64"]
    if type_ != "i1":
        ops += [(f"math.{name} %a : {type_}", type_) for name in ("absi", "ctlz", "cttz", "ctpop")]
        ops += [(f"arith.{name} %a, %three : {type_}", type_) for name in ("shli", "shrsi", "shrui")]
        ops += [(f"arith.trunci %a : {type_} to i1", "i1")]
    return ops


def float_ops(type_):
    binary = "addf subf mulf divf remf maximumf minimumf maxnumf minnumf"
    ops = [(f"arith.{name} %a, %b : {type_}", type_) for name in binary.split()]
    ops += [(f"arith.cmpf {name}, %a, %b : {type_}", "i1") for name in _FLOAT_COMPARISONS.split()]
    ops += [(f"arith.fptosi %small : {type_} to i{bits}", f"i{bits}") for bits in (8, 16, 32, 64)]
    ops += [(f"arith.fptoui %small : {type_} to i{bits}", f"i{bits}") for bits in (8, 16, 32, 64)]
    exact = "absf ceil floor round roundeven sqrt trunc"
    ops += [(f"math.{name} %a : {type_}", type_) for name in exact.split()]
    return [*ops, (f"arith.negf %a : {type_}", type_), (f"math.copysign %a, %b : {type_}", type_)]


def library_ops(type_):
    operands = {"math.atan2": "%a, %b", "math.powf": "%a, %b"}
    names = [name for name in TRANSCENDENTAL if name != "math.fpowi"]
    return [(f"{name} {operands.get(name, '%a')} : {type_}", type_) for name in names]


def module(ops, a):
    type_ = tensor(a).rpartition("x")[2][:-1]
    results = [f"tensor<{a.size}x{result}>" for _, result in ops]
    numbered, maps = range(len(ops)), ", ".join(["affine_map<(i) -> (i)>"] * (len(ops) + 2))
    lines = "\n".join(f"%y{n} = {text}" for n, (text, _) in enumerate(ops))
    empties = "\n".join(f"%e{n} = tensor.empty() : {result}" for n, result in enumerate(results))
    return f"""
    func.func @main(%x: {tensor(a)}, %z: {tensor(a)}) -> ({", ".join(results)}) {{
      {f"%three = arith.constant 3 : {type_}" if a.dtype.kind == "i" else ""}
      {empties}
      %r:{len(ops)} = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}}
          ins(%x, %z : {tensor(a)}, {tensor(a)})
          outs({", ".join(f"%e{n}" for n in numbered)} : {", ".join(results)}) {{
        ^bb0(%a: {type_}, %b: {type_}, {", ".join(f"%o{n}: {result}" for n, (_, result) in enumerate(ops))}):
          {_SMALL.format(type_) if "f" in type_ else ""}
          {lines}
          linalg.yield {", ".join(f"%y{n}" for n in numbered)} : {", ".join(result for _, result in ops)}
      }} -> ({", ".join(results)})
      return {", ".join(f"%r#{n}" for n in numbered)} : {", ".join(results)}
    }}"""


def pairs(dtype):
    if dtype.kind in "ib":
        limits = np.iinfo(dtype if dtype.kind == "i" else np.int8)
        values = np.array([0, 1, -1, 2, -7, 100, limits.min, limits.max]).astype(dtype)
    else:
        tiny = float(np.nextafter(np.zeros((), dtype), np.ones((), dtype)))
        values = np.array([0, -0.0, 0.3, -0.5, 1, 1.5, 2.5, -7, 40, tiny, np.inf, -np.inf, np.nan]).astype(
            dtype
        )
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    return (a[b != 0], b[b != 0]) if dtype.kind == "i" else (a, b)


@pytest.mark.parametrize(
    ("kind", "type_", "dtype", "tolerance"),
    [
        *((integer_ops, f"i{bits}", f"int{bits}", 0) for bits in (8, 32, 64)),
        (integer_ops, "i1", "bool", 0),
        *((float_ops, f"f{bits}", f"float{bits}", 0) for bits in (16, 32, 64)),
        (float_ops, "bf16", "bfloat16", 0),
        (library_ops, "f32", "float32", 1e-6),
        (library_ops, "f64", "float64", 1e-14),
    ],
)
def test_ops_agree_with_llvm_and_compile(kind, type_, dtype, tolerance, tmp_path):
    ops, (a, b) = kind(type_), pairs(quantir.arithmetic.numpy_dtype(dtype))
    (source := tmp_path / "ops.mlir").write_text(module(ops, a))
    programs = [quantir.compile(source, backend="triton", target=each, cache=False) for each in TARGETS[1:]]
    for (text, _), ours, theirs in zip(ops, programs[0](a, b), quantir.compile(source)(a, b), strict=True):
        if ours.dtype.kind in "ib":
            np.testing.assert_array_equal(ours, theirs, text)
        else:
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), tolerance, tolerance * 1e-31, err_msg=text
            )
    assert all(assemble(each.program) for each in programs)
