"""The NumPy meaning of each scalar op, against MLIR's own constant folder."""

import itertools
import math
import operator

import numpy as np
import pytest
from torch_mlir import ir
from torch_mlir.dialects import arith
from torch_mlir.passmanager import PassManager

from quantir.ir import scalar_ops

INTEGERS = np.array([-128, -77, -7, -1, 1, 2, 7, 100, 127], np.int8)
FLOATS = np.array([-np.inf, -2.5, -0.5, -0.0, 0.0, 0.49999997, 1.5, 2.5, 1e9, np.nan], np.float32)
MLIR_NAMES = {"int8": "i8", "int32": "i32", "float32": "f32", "float64": "f64", "bool": "i1"}


def folded_by_mlir(name, operands, result, predicate):
    def type_of(dtype):
        return f"tensor<{operands[0].size}x{MLIR_NAMES[np.dtype(dtype).name]}>"

    lines = [
        f'%{i} = arith.constant dense<"0x{x.tobytes().hex()}"> : {type_of(x.dtype)}'
        for i, x in enumerate(operands)
    ]
    names = ", ".join(f"%{i}" for i in range(len(operands)))
    types = ", ".join(type_of(x.dtype) for x in operands)
    properties = "" if predicate is None else f"<{{predicate = {int(predicate)}}}>"
    lines.append(f'%r = "{name}"({names}) {properties} : ({types}) -> {type_of(result)}')
    body = "\n".join(lines)
    with ir.Context():
        module = ir.Module.parse(
            f"func.func @f() -> {type_of(result)} {{ {body} return %r : {type_of(result)} }}"
        )
        PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        constant, _ = module.body.operations[0].entry_block.operations
        return np.array([constant.value[i] for i in range(operands[0].size)]).astype(result)


def assert_agrees(name, operands, result, predicate=None):
    actual = scalar_ops.evaluate(name, operands, result, str(predicate))
    assert actual.dtype == result
    np.testing.assert_array_equal(actual, folded_by_mlir(name, operands, result, predicate))


def pairs(values):
    return [np.array(side) for side in zip(*itertools.product(values, values), strict=True)]


INTEGER_OPS = (
    "addi subi muli andi ori xori maxsi minsi maxui minui divsi divui remsi remui floordivsi ceildivui"
)


@pytest.mark.parametrize("name", INTEGER_OPS.split())
def test_integer_arithmetic(name):
    a, b = pairs(INTEGERS)
    defined = ~((a == -128) & (b == -1))
    assert_agrees(f"arith.{name}", [a[defined], b[defined]], np.int8)


@pytest.mark.parametrize("name", ["shli", "shrsi", "shrui"])
def test_shifts(name):
    assert_agrees(f"arith.{name}", [INTEGERS, np.arange(9, dtype=np.int8) % 8], np.int8)


@pytest.mark.parametrize(
    "name", ["addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf", "maxnumf", "minnumf"]
)
def test_float_arithmetic(name):
    assert_agrees(f"arith.{name}", pairs(FLOATS), np.float32)


@pytest.mark.parametrize("name", ["absf", "ceil", "floor", "round", "roundeven", "trunc"])
def test_rounding(name):
    assert_agrees(f"math.{name}", [FLOATS], np.float32)


@pytest.mark.parametrize("name", ["absi", "ctlz", "cttz", "ctpop"])
def test_bit_counts(name):
    assert_agrees(f"math.{name}", [INTEGERS], np.int8)


@pytest.mark.parametrize(
    ("name", "result"),
    [("extsi", np.int32), ("extui", np.int32), ("sitofp", np.float32), ("uitofp", np.float32)],
)
def test_casts_read_the_sign_from_the_op(name, result):
    assert_agrees(f"arith.{name}", [INTEGERS], result)


def test_integer_comparisons():
    for predicate in arith.CmpIPredicate:
        assert_agrees("arith.cmpi", pairs(INTEGERS), bool, predicate)


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_float_comparisons_differ_only_on_nan(relation):
    a, b = pairs(FLOATS)
    for prefix, on_nan in (("O", False), ("U", True)):
        predicate = str(arith.CmpFPredicate[prefix + relation.upper()])
        expected = np.where(np.isnan(a) | np.isnan(b), on_nan, getattr(operator, relation)(a, b))
        np.testing.assert_array_equal(scalar_ops.evaluate("arith.cmpf", [a, b], bool, predicate), expected)


@pytest.mark.parametrize(
    ("predicate", "if_ordered", "on_nan"),
    [("false", False, False), ("ord", True, False), ("uno", False, True), ("true", True, True)],
)
def test_float_comparisons_that_ask_only_about_nan(predicate, if_ordered, on_nan):
    assert predicate in map(str, arith.CmpFPredicate)
    a, b = pairs(FLOATS)
    expected = np.where(np.isnan(a) | np.isnan(b), on_nan, if_ordered)
    np.testing.assert_array_equal(scalar_ops.evaluate("arith.cmpf", [a, b], bool, predicate), expected)


def test_bool_is_one_bit():
    yes = np.array(True)
    assert not scalar_ops.evaluate("arith.addi", [yes, yes], bool)
    assert not scalar_ops.evaluate("arith.trunci", [np.array(2, np.int8)], bool)
    assert scalar_ops.evaluate("arith.extsi", [yes], np.int32) == -1
    assert scalar_ops.evaluate("arith.extui", [yes], np.int32) == 1


def test_transcendentals_are_rounded_once():
    assert scalar_ops.evaluate("math.erf", [np.float32(0.3)], np.float32) == np.float32(
        math.erf(np.float32(0.3))
    )
