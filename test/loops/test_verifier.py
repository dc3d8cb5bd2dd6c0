"""The verifier refuses each kind of broken graph, and says where."""

from dataclasses import replace

import numpy as np
import pytest

from quantir.loops.expr import F32, I32, I64, Guard, Reduce, apply, const, index_of, value_of
from quantir.loops.graph import Check, Graph, SizeBinding, Stage
from quantir.loops.index import Symbol, Var, index
from quantir.loops.nests import LoopKernel, Nest
from quantir.loops.routines import For, If, Routine, Variable, While
from quantir.loops.tensors import Constant, Tensor
from quantir.loops.verifier import KERNELS, NESTS, STAGES, VerificationError, verify

i, j, n = Var(4), Var(6), Symbol("n")
X, Y, ROW = Tensor((i.size, j.size), F32), Tensor((i.size, j.size), F32, "y"), Tensor((j.size,), F32)
x, zero = X[i, j], const(0, I32)
position = (index(i) * 6 + j,)
COPY = Stage(Y, (i, j), x)
NEST = Nest((i, j), Y[position], X[position])
TEMPORARY = Stage.of([i, j], x + 1, "temporary")
SIZED = Stage.of([i], value_of(n), "sized")
KERNEL = LoopKernel(
    "y", i, (Nest((j,), ROW[(j,)], X[position]), Nest((j,), Y[position], ROW[(j,)])), (ROW,), 1
)
COUNT = Variable(I64)
RESET = Nest((), COUNT[(0,)], value_of(0))


def running(*body):
    return STAGES, Routine("y", i, (*body, Nest((j,), Y[i, j], x)), (COUNT,), index(1))


def check(form, *statements):
    verify(Graph((X,), statements, (Y,)), form, after="a-step")


def storing(expr):
    return STAGES, replace(COPY, expr=expr)


BROKEN = {
    "reads a tensor that no earlier statement writes": [
        (STAGES, replace(COPY, expr=TEMPORARY[i, j]), TEMPORARY),
        storing(Y[i, j]),
        running(While((RESET,), COUNT[(0,)].compare("eq", 0))),
        (KERNELS, replace(KERNEL, body=KERNEL.body[::-1])),
        (KERNELS, KERNEL, Check(ROW[(0,)].compare("ogt", 0), "scratch ends with its kernel")),
    ],
    "a loop changes its own size": [running(RESET, For((RESET,), Var(index_of(COUNT[(0,)]))))],
    "already written": [(STAGES, COPY, COPY), (STAGES, Stage(X, (i, j), const(0, F32)), COPY)],
    "writes a constant": [(STAGES, Stage(Constant(np.zeros((4, 6), F32)), (i, j), x), COPY)],
    "variable outside its loop": [storing(X[Var(4), j]), (NESTS, replace(NEST, loops=(i,)))],
    "size before that is known": [(STAGES, SIZED, SizeBinding(value_of(3), n), COPY)],
    "loops are not its shape": [(STAGES, replace(COPY, vars=(j, i)))],
    "wrong number of indices": [storing(X[position]), (NESTS, replace(NEST, expr=x))],
    "stores a value of another type": [storing(zero)],
    "operands of an op differ": [storing(apply("arith.addf", x, zero))],
    "reduction starts from another type": [storing(Reduce("arith.addf", (Var(2),), x, zero))],
    "sides of a guard differ": [storing(Guard(x.compare("ogt", 0), x, zero))],
    "tests no bool": [
        running(If((), zero)),
        storing(Guard(x, x, x + 1)),
        (STAGES, Check(zero, "a number"), COPY),
    ],
    "graph of nests holds no Stage": [(NESTS, COPY)],
    "graph of kernels holds no Nest": [(KERNELS, NEST)],
    "output is not written": [(STAGES, TEMPORARY)],
}


@pytest.mark.parametrize(("problem", "graph"), [(key, each) for key in BROKEN for each in BROKEN[key]])
def test_a_broken_graph_is_refused(problem, graph):
    with pytest.raises(VerificationError, match=problem):
        check(*graph)


def test_the_error_names_the_step_and_the_node_after_statements_that_are_sound():
    sound = SizeBinding(value_of(3), n), SIZED, TEMPORARY, replace(COPY, expr=TEMPORARY[i, j])
    for graph in ((STAGES, *sound), (NESTS, NEST), (KERNELS, KERNEL)):
        with pytest.raises(
            VerificationError, match=rf"after a-step, statement {len(graph) - 1} \(y\): it wr"
        ):
            check(*graph, graph[-1])
