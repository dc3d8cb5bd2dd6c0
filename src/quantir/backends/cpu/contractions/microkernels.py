"""The micro-kernels. Each is a record and one multiply-accumulate step; all else is shared.

A step has the shape (M, N, K) = (`rows`, `lanes`, `group`). It takes a vector of M x N sums, and adds K
products to each. Its right side holds K consecutive elements for each column. The left side holds those of
each row, or if there is one row, that row's again for each column.

Integer sums are taken modulo 2**32 or 2**64. The passes have proved that the true sum fits, so a partial sum
may wrap, but nothing may saturate.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.builder import Builder
from quantir.loops.expr import F32, F64, I8, I16, I32, I64, DType
from quantir.loops.ranges import Range
from quantir.runtime.targets import Target

MultiplyAccumulate = Callable[[Builder, "MicroKernel", ir.Value, ir.Value, ir.Value], ir.Value]


@dataclass(frozen=True)
class Operand:
    """How a step wants one side stored, and for integers the values for which it is exact.

    With `small_pairs`, it is exact only once `outliers.py` has taken the largest pairs apart. With `guarded`,
    the kernel tests this side's values at run time and accumulates in 16 bits if it can: see `guarded.py`.
    """

    dtype: DType
    exact: Range | None = None
    small_pairs: bool = False
    guarded: bool = False

    @property
    def centered(self) -> bool:
        """Whether a guarded side is stored less its zero point."""
        return self.guarded and self.extension == "extsi"

    @property
    def extension(self) -> str:
        return "extui" if self.exact and self.exact.low == 0 else "extsi"


@dataclass(frozen=True)
class MicroKernel:
    """`spare_registers` counts those that a step needs besides its sums and operands, and `multiplies`
    its multiplying instructions. One load from a row of the left side serves `steps_per_load` steps, which
    pays where an instruction can pick its operand from a register's lanes.
    """

    name: str
    features: tuple[str, ...]
    lhs: Operand
    rhs: Operand
    accumulator: DType
    lanes: int
    group: int
    step: MultiplyAccumulate
    spare_registers: int = 0
    multiplies: float = 1
    rows: int = 1
    steps_per_load: int = 1

    @property
    def rate(self) -> float:
        """Multiply-adds in a cycle, on a core that starts two vector multiplications in one."""
        return 2 * self.rows * self.lanes * self.group / self.multiplies

    @property
    def places(self) -> list[tuple[int, int]]:
        """The row and the column of each of a step's sums. They lie in squares, as `smmla` leaves them."""
        side = range(self.rows)
        return [(r, first + c) for first in range(0, self.lanes, self.rows) for r in side for c in side]

    def emulated(self) -> MicroKernel:
        """The same tile and packing, with a step that any CPU can run."""
        step = BytePairs() if isinstance(self.step, BytePairs) else _portable_step
        return self if self.rhs.exact is None else dataclasses.replace(self, step=step)


def _float_step(build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.op("llvm.intr.fmuladd", a, b, sums)


def _portable_step(build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if kernel.rows > 1:
        group = kernel.group
        a = build.shuffle(a, (row * group + k for row, _ in kernel.places for k in range(group)))
        b = build.shuffle(b, (column * group + k for _, column in kernel.places for k in range(group)))
    return build.op("arith.addi", sums, _add_neighbours(build, _products(build, kernel, a, b), kernel.group))


def _products(build: Builder, kernel: MicroKernel, a: ir.Value, b: ir.Value) -> ir.Value:
    wide = build.type(kernel.accumulator, a.type.shape[0])
    a, b = (
        build.op(f"arith.{side.extension}", x, result=wide) for x, side in ((a, kernel.lhs), (b, kernel.rhs))
    )
    return build.op("arith.muli", a, b)


def _add_neighbours(build: Builder, value: ir.Value, count: int) -> ir.Value:
    members = (build.shuffle(value, range(first, value.type.shape[0], count)) for first in range(count))
    return functools.reduce(functools.partial(build.op, "arith.addi"), members)


def _dot(intrinsic: str) -> MultiplyAccumulate:
    """Four byte products go straight into a 32-bit sum, with no narrower value in between."""
    return lambda build, kernel, sums, a, b: build.intrinsic(
        intrinsic, sums.type, sums, *_unsigned_first(kernel, a, b)
    )


def _sdot(build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Only the last operand can be a lane of a register."""
    return build.intrinsic("aarch64.neon.sdot", sums.type, sums, b, a)


def _smmla(build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """An instruction sums two rows by two columns in 32 bits, so two of them fill a vector for each row."""
    halves = zip(build.split(sums, 2), build.split(b, 2), strict=True)
    return build.join([build.intrinsic("aarch64.neon.smmla", x.type, x, a, right) for x, right in halves])


def _unsigned_first(kernel: MicroKernel, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    return (b, a) if kernel.rhs.extension == "extui" else (a, b)


def _word_pairs(madd: str) -> MultiplyAccumulate:
    """`pmaddwd` adds two 16-bit products in 32 bits. Its one overflow, 2 * (-32768)**2, wraps."""
    return lambda build, _, sums, a, b: build.op("arith.addi", sums, build.intrinsic(madd, sums.type, a, b))


@dataclass(frozen=True)
class BytePairs:
    """A step in two halves, each by the intrinsic that it names or else by portable ops.

    The first half saturates, which |b| <= 64 rules out: 2 * 255 * 64 = 32640.
    """

    pmaddubsw: str | None = None
    pmaddwd: str | None = None

    def __call__(
        self, build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value
    ) -> ir.Value:
        return self.accumulate(build, sums, self.multiply(build, kernel, a, b))

    def multiply(self, build: Builder, kernel: MicroKernel, a: ir.Value, b: ir.Value) -> ir.Value:
        """The sum of each pair of products, saturated to 16 bits."""
        words = build.type(I16, 2 * kernel.lanes)
        if self.pmaddubsw:
            return build.intrinsic(self.pmaddubsw, words, *_unsigned_first(kernel, a, b))
        pairs = _add_neighbours(build, _products(build, kernel, a, b), 2)
        for name, bound in zip(("arith.maxsi", "arith.minsi"), Range.of(I16), strict=True):
            pairs = build.elementwise(name, pairs, build.constant(bound, I32))
        return build.op("arith.trunci", pairs, result=words)

    def accumulate(self, build: Builder, sums: ir.Value, a: ir.Value, b: ir.Value | None = None) -> ir.Value:
        """Add each column's two 16-bit products of `a` and `b` to its sum. `b` is by default all ones."""
        b = build.splat(build.constant(1, I16), a.type.shape[0]) if b is None else b
        if self.pmaddwd:
            return build.op("arith.addi", sums, build.intrinsic(self.pmaddwd, sums.type, a, b))
        wide = (build.op("arith.extsi", x, result=build.type(I32, x.type.shape[0])) for x in (a, b))
        return build.op("arith.addi", sums, _add_neighbours(build, build.op("arith.muli", *wide), 2))


class ByteProducts(BytePairs):
    """The same on NEON, where `smlal` keeps each product in a lane of its own, so pairs are added last.

    Their sum wraps where x86's saturates, which the same bounds rule out.
    """

    def multiply(self, build: Builder, kernel: MicroKernel, a: ir.Value, b: ir.Value) -> ir.Value:
        halves = zip(build.split(a, 2), build.split(b, 2), strict=True)
        return build.join([build.intrinsic("aarch64.neon.smull", build.type(I16, 8), *x) for x in halves])

    def accumulate(self, build: Builder, sums: ir.Value, a: ir.Value, b: ir.Value | None = None) -> ir.Value:
        assert b is None
        pairs = build.intrinsic("aarch64.neon.addp", build.type(I16, 8), *build.split(a, 2))
        return build.op("arith.addi", sums, build.intrinsic("aarch64.neon.saddlp", sums.type, pairs))


def _moving_signs(pairs: BytePairs, psignb: str | None = None) -> MultiplyAccumulate:
    """`|b|` is unsigned, and `a` takes the sign of `b`. That needs |a| <= 127, and 2 * 128 * 127 = 32512."""

    def step(build: Builder, kernel: MicroKernel, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        if psignb:
            signed = build.intrinsic(psignb, a.type, a, b)
        else:
            negated = build.elementwise("arith.subi", build.constant(0, I8), a)
            signed = build.op("arith.select", build.compare("slt", b, 0, I8), negated, a)
        return pairs(build, kernel, sums, build.op("math.absi", b), signed)

    return step


U8, _S8, _S7 = Operand(I8, Range.of(np.uint8)), Operand(I8, Range.of(I8)), Operand(I8, Range(-64, 64))
_U7, _NARROW = Operand(I8, Range(0, 127)), Operand(I8, Range(-127, 127))
_PAIRS = Operand(I8, Range.of(I8), small_pairs=True)
_GUARDED, _CENTERED = (Operand(I8, Range.of(codes), guarded=True) for codes in (np.uint8, I8))
_S16, _S32 = Operand(I16, Range.of(I16)), Operand(I32, Range.of(I32))

_MADD_128, _MADD_256, _MADD_512 = "x86.sse2.pmadd.wd", "x86.avx2.pmadd.wd", "x86.avx512.pmaddw.d.512"
_BYTES_128 = BytePairs("x86.ssse3.pmadd.ub.sw.128", _MADD_128)
_BYTES_256 = BytePairs("x86.avx2.pmadd.ub.sw", _MADD_256)
_BYTES_512 = BytePairs("x86.avx512.pmaddubs.w.512", _MADD_512)
_SIGNS_128 = _moving_signs(_BYTES_128, "x86.ssse3.psign.b.128")
_SIGNS_256, _SIGNS_512 = _moving_signs(_BYTES_256, "x86.avx2.psign.b"), _moving_signs(_BYTES_512)

_SDOT = MicroKernel("neon-sdot", ("dotprod",), _S8, _S8, I32, 4, 4, _sdot, steps_per_load=4)
_SMMLA = MicroKernel("neon-smmla", ("i8mm",), _S8, _S8, I32, 4, 8, _smmla, 3, 2, rows=2, steps_per_load=2)

_SPECIALIZED = (  # The fastest come first.
    MicroKernel("avx512-vpdpbusd", ("avx512vnni",), U8, _S8, I32, 16, 4, _dot("x86.avx512.vpdpbusd.512")),
    MicroKernel("avx512-vpdpwssd", ("avx512vnni",), _S16, _S16, I32, 16, 2, _dot("x86.avx512.vpdpwssd.512")),
    MicroKernel("avx512-vpmaddubsw-guarded", ("avx512bw",), _GUARDED, _S8, I32, 16, 4, _BYTES_512, 2, 1.5),
    MicroKernel("avx512-vpmaddubsw-centered", ("avx512bw",), _CENTERED, U8, I32, 16, 4, _BYTES_512, 2, 1.5),
    MicroKernel("avx512-vpmaddubsw", ("avx512bw",), U8, _S7, I32, 16, 4, _BYTES_512, 2, 2),
    MicroKernel("avx512-vpmaddubsw-split", ("avx512bw",), U8, _PAIRS, I32, 16, 4, _BYTES_512, 2, 2),
    MicroKernel("avx512-vpmaddwd", ("avx512bw",), _S16, _S16, I32, 16, 2, _word_pairs(_MADD_512), 1),
    MicroKernel("avx-vpdpbusd", ("avxvnni",), U8, _S8, I32, 8, 4, _dot("x86.avx512.vpdpbusd.256")),
    MicroKernel("avx-vpdpwssd", ("avxvnni",), _S16, _S16, I32, 8, 2, _dot("x86.avx512.vpdpwssd.256")),
    MicroKernel("avx2-vpmaddubsw-guarded", ("avx2",), _GUARDED, _S8, I32, 8, 4, _BYTES_256, 2, 1.5),
    MicroKernel("avx2-vpmaddubsw-centered", ("avx2",), _CENTERED, U8, I32, 8, 4, _BYTES_256, 2, 1.5),
    MicroKernel("avx2-vpmaddubsw", ("avx2",), U8, _S7, I32, 8, 4, _BYTES_256, 2, 2),
    MicroKernel("avx2-vpmaddubsw-split", ("avx2",), U8, _PAIRS, I32, 8, 4, _BYTES_256, 2, 2),
    MicroKernel("avx2-vpmaddwd", ("avx2",), _S16, _S16, I32, 8, 2, _word_pairs(_MADD_256), 1),
    MicroKernel("sse2-pmaddwd", ("sse2",), _S16, _S16, I32, 4, 2, _word_pairs(_MADD_128), 1),
    _SMMLA,
    _SDOT,
)

# The activations are signed. With weights below 128, a pair is at most 2 * 127 * 128 = 32512.
_FOR_BLOCKS = (
    MicroKernel(
        "avx512-vpdpbusd-blocks", ("avx512vnni",), _S8, U8, I32, 16, 4, _dot("x86.avx512.vpdpbusd.512")
    ),
    MicroKernel("avx512-vpmaddubsw-blocks", ("avx512bw",), _S8, _U7, I32, 16, 4, _BYTES_512, 2, 1.25),
    MicroKernel("avx512-signs-blocks", ("avx512bw",), _NARROW, _S8, I32, 16, 4, _SIGNS_512, 4, 2),
    MicroKernel("avx-vpdpbusd-blocks", ("avxvnni",), _S8, U8, I32, 8, 4, _dot("x86.avx512.vpdpbusd.256")),
    MicroKernel("avx2-vpmaddubsw-blocks", ("avx2",), _S8, _U7, I32, 8, 4, _BYTES_256, 2, 1.25),
    MicroKernel("avx2-signs-blocks", ("avx2",), _NARROW, _S8, I32, 8, 4, _SIGNS_256, 4, 2),
    MicroKernel("ssse3-pmaddubsw-blocks", ("ssse3",), _S8, _U7, I32, 4, 4, _BYTES_128, 2, 1.25),
    MicroKernel("ssse3-signs-blocks", ("ssse3",), _NARROW, _S8, I32, 4, 4, _SIGNS_128, 4, 2),
    dataclasses.replace(_SDOT, name="neon-sdot-blocks"),
    dataclasses.replace(_SMMLA, name="neon-smmla-blocks"),
    *(
        MicroKernel("neon-smlal-blocks", ("neon",), *sides, I32, 4, 4, ByteProducts(), 2, 2, steps_per_load=4)
        for sides in ((_S8, _U7), (_NARROW, _S8))
    ),
)


def block_kernels(target: Target) -> list[MicroKernel]:
    """The kernels that `target` has for a block of signed bytes, fastest for one row first.

    See `block_scaled.py`.
    """
    return [kernel for kernel in _FOR_BLOCKS if target.has(*kernel.features)]


def _by_lane(kernel: MicroKernel) -> MicroKernel:
    """NEON's `fmla` and `smlal` multiply by any lane of a register, and add in the same instruction."""
    return dataclasses.replace(kernel, spare_registers=0, steps_per_load=kernel.lanes)


def microkernels(target: Target, accumulator: DType) -> list[MicroKernel]:
    """The kernels that `target` has for sums of type `accumulator`, fastest first."""
    lanes = target.vector_bytes // accumulator.itemsize
    portable = (
        MicroKernel("vector-i16", (), _S16, _S16, I32, lanes, 1, _portable_step, 1),
        MicroKernel("vector-i32", (), _S32, _S32, I64, lanes, 1, _portable_step, 1),
        MicroKernel("vector-f32", (), Operand(F32), Operand(F32), F32, lanes, 1, _float_step),
        MicroKernel("vector-f64", (), Operand(F64), Operand(F64), F64, lanes, 1, _float_step),
    )
    kernels = (*_SPECIALIZED, *(map(_by_lane, portable) if target.has("neon") else portable))
    return [
        kernel for kernel in kernels if kernel.accumulator == accumulator and target.has(*kernel.features)
    ]
