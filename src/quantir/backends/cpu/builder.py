"""Small helpers that let a kernel be written like its algorithm. Ops go to the current insertion point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm, scf, vector

from quantir.ir import scalars
from quantir.loops.expr import BOOL, F32, F64, I8, I16, I32, I64, DType

_DYNAMIC_INDEX = -(2**31)
"""How `llvm.getelementptr` marks an index that is an operand."""


def width_of(value: ir.Value) -> int | None:
    """The number of lanes of a vector, or None for a scalar."""
    type_ = value.type
    return type_.shape[0] if isinstance(type_, ir.VectorType) else None


class Builder:
    """Half-precision floats are held as their bits: `legalize` has left no arithmetic on them."""

    def __init__(self) -> None:
        self.pointer = ir.Type.parse("!llvm.ptr")
        self._types: dict[tuple[DType, int | None], ir.Type] = {}
        self._constants: dict[tuple[int, DType], ir.Value] = {}

    def start_function(self, entry: ir.Block) -> None:
        """Each integer constant is made once in a function, at the start of `entry`."""
        self._entry, self._constants = entry, {}

    def type(self, dtype: DType, width: int | None = None) -> ir.Type:
        if (dtype, width) not in self._types:
            name = "i1" if dtype == BOOL else f"{'f' if dtype in (F32, F64) else 'i'}{8 * dtype.itemsize}"
            self._types[dtype, width] = ir.Type.parse(f"vector<{width}x{name}>" if width else name)
        return self._types[dtype, width]

    def op(
        self, name: str, *operands: ir.Value, result: ir.Type | None = None, **attributes: Any
    ) -> ir.Value:
        """An op with one result, by default of its last operand's type."""
        return ir.Operation.create(name, [result or operands[-1].type], operands, attributes or None).result

    def constant(self, value: Any, dtype: DType = I64) -> ir.Value:
        if dtype.kind in "ib":
            if (key := (int(value), dtype)) not in self._constants:
                number = ir.IntegerAttr.get(self.type(dtype), int(value))
                with ir.InsertionPoint.at_block_begin(self._entry):
                    self._constants[key] = self.op("arith.constant", result=number.type, value=number)
            return self._constants[key]
        # MLIR's LLVM prints float literals in a form that llvmlite's cannot parse. Frozen bits stay integers.
        bits = np.asarray(value, dtype).view(f"i{dtype.itemsize}")
        return self.bitcast(self.op("llvm.freeze", self.constant(bits, bits.dtype)), self.type(dtype))

    def integers(self, values: Iterable[int], dtype: DType = I64) -> ir.Value:
        scalar = self.type(dtype)
        lanes = [ir.IntegerAttr.get(scalar, int(value)) for value in values]
        type_ = self.type(dtype, len(lanes))
        return self.op("arith.constant", result=type_, value=ir.DenseElementsAttr.get(lanes, type=type_))

    def bitcast(self, value: ir.Value, type_: ir.Type) -> ir.Value:
        return value if value.type == type_ else self.op("llvm.bitcast", value, result=type_)

    def splat(self, value: ir.Value, width: int | None) -> ir.Value:
        if width is None or width_of(value):
            return value
        return self.op("vector.broadcast", value, result=ir.VectorType.get([width], value.type))

    def align(self, *values: ir.Value) -> tuple[list[ir.Value], int | None]:
        """`values` as vectors if any of them is one, and their width."""
        width = next(filter(None, map(width_of, values)), None)
        return [self.splat(value, width) for value in values], width

    def elementwise(self, name: str, *operands: ir.Value) -> ir.Value:
        return self.op(name, *self.align(*operands)[0])

    def compare(self, predicate: str, left: ir.Value, right: ir.Value | int, dtype: DType = I64) -> ir.Value:
        """Of integers or of floats. `dtype` is that of a number on the right."""
        right = self.constant(right, dtype) if isinstance(right, int) else right
        return scalars.compare(predicate, *self.align(left, right)[0])

    def shuffle(self, value: ir.Value, lanes: Iterable[int]) -> ir.Value:
        return vector.shuffle(value, value, list(lanes))

    def join(self, parts: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(
            lambda a, b: vector.shuffle(a, b, [*range(a.type.shape[0] + b.type.shape[0])]), parts
        )

    def split(self, value: ir.Value, count: int) -> list[ir.Value]:
        width = value.type.shape[0] // count
        return [self.shuffle(value, range(part * width, (part + 1) * width)) for part in range(count)]

    def interleave(self, values: Sequence[ir.Value], run: int = 1) -> ir.Value:
        """One vector of the first `run` lanes of each of `values`, then the next of each, and so on."""
        width = values[0].type.shape[0]
        starts = (part * width + lane for lane in range(0, width, run) for part in range(len(values)))
        return self.shuffle(self.join(values), (start + lane for start in starts for lane in range(run)))

    def transpose(self, rows: Sequence[ir.Value]) -> list[ir.Value]:
        """Of a square whose side is a power of two. Each round swaps a bit of the row and the lane."""
        side = len(rows)
        for bit in (1 << place for place in reversed(range(side.bit_length() - 1))):
            rows = [
                vector.shuffle(
                    rows[row & ~bit],
                    rows[row | bit],
                    [(lane & bit and side) + (lane & ~bit | row & bit) for lane in range(side)],
                )
                for row in range(side)
            ]
        return list(rows)

    def byte_of_pairs(self, value: ir.Value, which: int, signed: bool) -> ir.Value:
        """Of each two bytes in a vector, the first or the second, widened to 16 bits where it lies."""
        pairs, eight = self.bitcast(value, self.type(I16, value.type.shape[0] // 2)), self.constant(8, I16)
        high = pairs if which else self.elementwise("arith.shli", pairs, eight)
        return self.elementwise("arith.shrsi" if signed else "arith.shrui", high, eight)

    def lane(self, value: ir.Value, number: int) -> ir.Value:
        return vector.extract(value, [], [number]) if width_of(value) else value

    def gather_lanes(self, values: Sequence[ir.Value]) -> ir.Value:
        return self.op(
            "vector.from_elements", *values, result=ir.VectorType.get([len(values)], values[0].type)
        )

    def any(self, mask: ir.Value) -> ir.Value:
        return scalars.compare("ne", self._bits(mask), 0)

    def all(self, mask: ir.Value) -> ir.Value:
        return scalars.compare("eq", self._bits(mask), -1)

    def _bits(self, mask: ir.Value) -> ir.Value:
        """A mask as one integer, with a bit for each lane."""
        return self.bitcast(mask, ir.IntegerType.get_signless(width_of(mask)))

    def intrinsic(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        return llvm.CallIntrinsicOp(result, f"llvm.{name}", operands, [], []).result

    def pin(self, value: ir.Value, registers: str = "v") -> ir.Value:
        """`value`, held in a vector register at this point: LLVM moves no memory access across it.

        `registers` is LLVM's letter for them: "v" on x86, and "w" on Arm.
        """
        constraints = f"={registers},0,~{{memory}}"
        return llvm.InlineAsmOp(value.type, [value], "", constraints, has_side_effects=True).result

    def opaque(self, value: ir.Value) -> ir.Value:
        """An integer `value`, with nothing known to LLVM of how it was computed."""
        return llvm.InlineAsmOp(value.type, [value], "", "=r,0").result

    def call(self, callee: str | ir.Value, result: ir.Type, *operands: ir.Value) -> ir.Value:
        if isinstance(callee, str):
            return llvm.CallOp(result, operands, [], [], callee=callee).result
        return llvm.CallOp(result, [callee, *operands], [], []).result

    def offset(self, pointer: ir.Value, count: ir.Value | int, dtype: DType = I8) -> ir.Value:
        """`pointer` moved on by `count` elements. A vector of counts gives a vector of pointers."""
        count = self.constant(count) if isinstance(count, int) else count
        width = width_of(count)
        type_ = ir.VectorType.get([width], self.pointer) if width else self.pointer
        element = self.type(I8 if dtype == BOOL else dtype)
        return llvm.GEPOp(type_, pointer, [count], [_DYNAMIC_INDEX], element, noWrapFlags=0).result

    def load(self, pointer: ir.Value, type_: ir.Type, *, invariant: bool = False) -> ir.Value:
        return llvm.LoadOp(type_, pointer, alignment=1, invariant=invariant or None).result

    def broadcast_word(self, pointer: ir.Value, lanes: int, dtype: DType) -> ir.Value:
        """Four bytes in each of `lanes`, as a vector of `dtype`."""
        word = self.splat(self.load(pointer, self.type(I32)), lanes)
        return self.bitcast(word, self.type(dtype, lanes * 4 // dtype.itemsize))

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        llvm.StoreOp(value, pointer, alignment=1)

    def stream(self, value: ir.Value, pointer: ir.Value, alignment: int) -> None:
        """Store past the caches, if `pointer` is aligned. Other threads see it only after a `fence`."""
        address = self.op("llvm.ptrtoint", pointer, result=self.type(I64))
        is_aligned = self.compare("eq", self.op("arith.andi", address, self.constant(alignment - 1)), 0)
        branch = scf.IfOp(is_aligned, has_else=True)
        with ir.InsertionPoint(branch.then_block):
            llvm.StoreOp(value, pointer, alignment=alignment, nontemporal=True)
            scf.YieldOp([])
        with ir.InsertionPoint(branch.else_block):
            llvm.StoreOp(value, pointer, alignment=1, volatile_=True)  # Or LLVM would merge the two.
            scf.YieldOp([])

    def fence(self) -> None:
        llvm.FenceOp(llvm.AtomicOrdering.seq_cst)

    def prefetch(self, pointer: ir.Value, level: int, *, write: bool = False) -> None:
        """Start to fetch a line into the cache of `level`. The address need not be valid."""
        llvm.Prefetch(pointer, rw=int(write), hint=4 - level, cache=1)

    def allocate(self, count: int, dtype: DType) -> ir.Value:
        """Room on the stack, aligned for any vector."""
        return llvm.AllocaOp(self.pointer, self.constant(count), self.type(dtype), alignment=64).result

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, state: list[ir.Value]) -> Iterator[ir.Value]:
        """Gives the counter. The body reads and replaces `state`, which ends as the loop's results."""
        loop = scf.ForOp(start, stop, self.constant(1), state)
        with ir.InsertionPoint(loop.body):
            state[:] = loop.inner_iter_args
            yield loop.induction_variable
            scf.YieldOp(state)
        state[:] = loop.results

    @contextmanager
    def each_bit(self, mask: ir.Value, state: list[ir.Value]) -> Iterator[ir.Value]:
        """A `loop` that gives the place of each bit that is set in an i64, from the lowest."""
        carried = [mask, *state]
        with self.loop(self.constant(0), self.op("math.ctpop", mask), carried):
            rest, *state[:] = carried
            yield self.op("math.cttz", rest)
            carried[:] = [self.op("arith.andi", rest, self.op("arith.subi", rest, self.constant(1))), *state]
        state[:] = carried[1:]

    @contextmanager
    def while_(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test, body = (region.blocks.append() for region in scf.WhileOp([], []).regions)
        with ir.InsertionPoint(test):
            scf.ConditionOp(condition(), [])
        with ir.InsertionPoint(body):
            yield
            scf.YieldOp([])

    @contextmanager
    def when(self, condition: ir.Value) -> Iterator[None]:
        with ir.InsertionPoint(scf.IfOp(condition).then_block):
            yield
            scf.YieldOp([])

    def choose(
        self,
        condition: ir.Value,
        type_: ir.Type,
        then: Callable[[], ir.Value],
        otherwise: Callable[[], ir.Value],
    ) -> ir.Value:
        """The value of one side or the other, with the code of each in its own branch."""
        branch = scf.IfOp(condition, [type_], has_else=True)
        for block, side in ((branch.then_block, then), (branch.else_block, otherwise)):
            with ir.InsertionPoint(block):
                scf.YieldOp([side()])
        return branch.result
