"""A program that shows how fast this CPU can multiply and add, for profiles to compare kernels with."""

from __future__ import annotations

from contextlib import closing

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.compiler import ProgramBuilder
from quantir.backends.cpu.options import CpuOptions
from quantir.ir.context import new_context
from quantir.loops.expr import F32, I32, Reduce, const
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import Var
from quantir.loops.tensors import Constant
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature


def peak_program(integer: bool, target: str | None = None, threads: int = 2) -> Program:
    """One long matmul on the fastest exact kernel, with operands that suit it and stay in cache."""
    dtype, storage = (I32, np.int8) if integer else (F32, np.float32)
    row, column, k = Var(120 * threads), Var(192), Var(1024 if integer else 384)
    random = np.random.default_rng(0)
    lhs, rhs = (
        Constant(random.integers(low, high, (var.size.estimate(), k.size.estimate())).astype(storage))[var, k]
        for var, low, high in ((row, 0, 16), (column, -64, 64))
    )
    left = lhs.cast("extui", I32) if integer else lhs
    total = Reduce("arith.addi" if integer else "arith.addf", (k,), left * rhs.to(dtype), const(0, dtype))
    stage = Stage.of([row, column], total, "peak", stored=True)
    with (
        new_context(),
        ir.Location.unknown(),
        closing(ProgramBuilder(CpuOptions(target, threads))) as builder,
    ):
        builder.add_graph(Graph((), (stage,), (stage.tensor,)), Signature((), ()))
        return builder.finish()
