"""Gives a model that draws random numbers one more input, its last, which holds the seed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from quantir.dialects.emitter import IrEmitter, type_of
from quantir.graph import Op, Value
from quantir.graph.random import Seed, StreamNumber
from quantir.ir.constants import constant
from quantir.ir.locations import node_location
from quantir.runtime.signature import SEED, Signature


class SeedingEmitter(IrEmitter):
    """Make it at the start of the function, and declare the other inputs before any random op is built."""

    def __init__(self) -> None:
        super().__init__()
        self._entry = ir.InsertionPoint.current.block
        self._seed: ir.Value | None = None
        self._streams = itertools.count()

    def emit(self, op: Op, operands: Sequence[Value], result: Value) -> None:
        if isinstance(op, Seed):
            if self._seed is None:
                self._seed = self._entry.add_argument(type_of(result), node_location(SEED.name))
            self.bind(result, self._seed)
        elif isinstance(op, StreamNumber):
            self.bind(result, constant(np.array(next(self._streams), np.int64)))
        else:
            super().emit(op, operands, result)

    def completed(self, signature: Signature) -> Signature:
        """`signature` with the seed, if the model has asked for one."""
        if self._seed is None:
            return signature
        return replace(signature, inputs=(*signature.inputs, SEED), takes_seed=True)
