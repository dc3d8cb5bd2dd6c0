"""How attention reads its operands: broadcast over the batch, and in an order that suits it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes

from quantir.graph.attention import NOT_QUANTIZED, Attention
from quantir.loops.expr import (
    BOOL,
    F32,
    FALSE,
    TRUE,
    Computed,
    DType,
    Expr,
    Fault,
    Guard,
    NonNegative,
    Op,
    const,
    guard,
    least,
)
from quantir.loops.graph import Stage, through_stages
from quantir.loops.index import ONE, ZERO, Index, Var, index, is_nonnegative, linearize, product, substitute
from quantir.loops.nests import Matmul
from quantir.loops.node import find
from quantir.loops.reader.routines.writer import check_sizes
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor

_MOST_SHARING = 8
"""The heads that go through their keys together. Each needs registers of its own."""

Element = Callable[[Sequence[Index], Index, Index], Expr]
"""An operand's element, from a place in the result's batch and the operand's last two indices."""


@dataclass(frozen=True)
class Operand:
    """An `Element`, which is `load` at `variables`, as a `dtype`.

    A matrix may lie at a computed place. It can be read once its `valid` has held, which otherwise faults.
    """

    variables: Sequence[Var]
    load: Load
    valid: Expr
    dtype: DType
    locate: Callable[..., list[Index]]

    def __call__(self, place: Sequence[Index], row: Index, column: Index) -> Expr:
        return self._at(self.load, *place, row, column).to(self.dtype)

    def check(self, place: Sequence[Index]) -> Expr:
        return self._at(self.valid, *place, ZERO, ZERO)

    def _at(self, expr: Expr, *at: Index) -> Expr:
        return substitute(expr, dict(zip(self.variables, self.locate(*at), strict=True)))

    @property
    def stored_as(self) -> DType:
        return self.load.dtype

    @property
    def is_contiguous(self) -> bool:
        """Whether the channels are neighbours in memory."""
        return linearize(self.load.indices, self.load.tensor.shape).stride(self.variables[-1]) is ONE


@dataclass(frozen=True)
class Span:
    """The keys and values at the positions from `start` to `stop`, which they number from zero."""

    start: Index
    stop: Index
    key: Operand
    value: Operand

    @property
    def size(self) -> Index:
        return self.stop - self.start

    @property
    def is_narrow(self) -> bool:
        return any(each.stored_as != each.dtype for each in (self.key, self.value))

    def check(self, place: Sequence[Index]) -> Expr:
        return self.key.check(place) & self.value.check(place)


@dataclass(frozen=True)
class Operands:
    """All that one attention reads. It is computed in `dtype`."""

    op: Attention
    dtype: DType
    batch: Sequence[Index]
    queries: Index
    keys: Index
    depth: Index
    width: Index
    query: Operand
    spans: Sequence[Span]
    masks: Sequence[Tensor]

    @property
    def scores(self) -> tuple[Index, ...]:
        """Their shape."""
        return *self.batch, self.queries, self.keys

    @property
    def least_peak(self) -> Expr:
        """A finite start for the greatest score keeps hidden keys from giving -inf - -inf."""
        return const(ml_dtypes.finfo(self.dtype).min, self.dtype)

    def groups(self, heads: int) -> list[Index]:
        """The batch, with each run of `heads` counted as one."""
        return [*self.batch[:-1], *(size // heads for size in self.batch[-1:])]

    @functools.cached_property
    def sharing(self) -> int:
        """How many heads in a row read the same keys and values, however the model repeats them."""

        def share(count: int) -> bool:
            *outer, group = (index(Var(size)) for size in self.groups(count))
            place, row, column = (
                [*outer, group * count + (member := Var(count))],
                Var(self.keys),
                Var(self.depth),
            )
            operands = [each for span in self.spans for each in (span.key, span.value)]
            reads = [each(place, index(row), index(column)) for each in operands]
            return all(
                member not in read.vars for read in (*reads, *(each.check(place) for each in operands))
            )

        heads = (self.batch[-1].static if self.batch else None) or 1
        return next(
            (count for count in range(_MOST_SHARING, 1, -1) if heads % count == 0 and share(count)), 1
        )


def read_operands(
    reader: Reader,
    op: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    reused: bool,
) -> Operands:
    """`reused` says that many blocks of queries will read each key."""
    dtype, batch = query.dtype if query.dtype.itemsize >= 4 else F32, common_batch(query, key, value)
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    check_sizes(reader, key.shape[-2:], (keys, depth))
    own = _matrices(reader, query, batch, dtype, reused=False, may_fault=False)
    spans = _spans(
        reader, key, value, lambda part: _matrices(reader, part, batch, dtype, reused, may_fault=True)
    )
    return Operands(op, dtype, batch, queries, keys, depth, width, own, spans, masks)


def common_batch(*operands: Tensor) -> list[Index]:
    rank = max(len(each.shape) for each in operands)
    axes = zip(*((ONE,) * (rank - len(each.shape)) + each.shape[:-2] for each in operands), strict=True)
    return [
        max(axis, key=lambda size: (size is not ONE, size.static is not None, size.static)) for axis in axes
    ]


def two_matmuls(
    batch: Sequence[Index], queries: Index, keys: Index, depth: Index, width: Index
) -> tuple[Matmul, ...]:
    """What a report lists for attention."""
    heads = (product(batch),) if batch else ()
    return tuple(Matmul((*heads, queries, *sizes), NOT_QUANTIZED) for sizes in ((keys, depth), (width, keys)))


def clamped(query: Index, queries: Index, lanes: int) -> Index:
    """Lanes past the last query repeat it."""
    return query if queries % lanes is ZERO else least(query, queries - 1)


def broadcast_place(
    reader: Reader, own: Sequence[Index], shape: Sequence[Index]
) -> Callable[..., list[Index]]:
    """From a place in `shape` to one in `own`. On the last batch axis, a run of heads may share one."""
    first, runs = len(shape) - len(own), []
    for axis, size in enumerate(own, first):
        shared = size is ONE or (axis == len(shape) - 3 and size.static and shape[axis].static)
        check_sizes(reader, [size], [size if shared else shape[axis]])
        runs.append(shape[axis] // size if shared else ONE)
    return lambda *place: [
        ZERO if size is ONE else at // run for at, run, size in zip(place[first:], runs, own, strict=True)
    ]


def _matrices(
    reader: Reader, tensor: Tensor, batch: Sequence[Index], dtype: DType, reused: bool, may_fault: bool
) -> Operand:
    """What is in memory already, such as a cache, is read where it lies. Else each matrix is stored whole.

    So is a plain view that is `reused`, which costs nothing if its matrices are whole as they are.
    """
    variables = [Var(size) for size in tensor.shape]
    load, valid = _source(reader, tensor[variables], set(variables[-2:]))
    is_plain = valid is TRUE and load.dtype == dtype
    if load.tensor in reader.stages or (reused and is_plain) or (valid is not TRUE and not may_fault):
        copy = reader.add(Stage.of(variables, tensor[variables].to(dtype), tensor.node, stored=True))
        load, valid = copy[variables], TRUE
    return Operand(
        variables, load, valid, dtype, broadcast_place(reader, tensor.shape, [*batch, *tensor.shape[-2:]])
    )


def _source(reader: Reader, load: Load, within: set[Var]) -> tuple[Load, Expr]:
    """Follow `load` through views, widenings, and gathers whose indices do not vary `within` a matrix.

    Also gives the gathers' bounds checks.
    """
    expr = stage.at(load.indices) if (stage := reader.stages.get(load.tensor)) else None
    check: Expr = TRUE
    match expr:
        case Op(name="arith.extf", operands=(narrow,)):
            expr = narrow
        case Guard(condition=condition, then=then, otherwise=Fault(message=message)):
            expr, check = then, guard(condition, TRUE, Fault(message, BOOL))
    if not isinstance(expr, Load) or any(within & each.vars for each in (check, *find(Computed, expr))):
        return load, TRUE
    source, valid = _source(reader, expr, within)
    return source, guard(check, valid, FALSE) if valid is not TRUE else check


def _spans(reader: Reader, key: Tensor, value: Tensor, read: Callable[[Tensor], Operand]) -> list[Span]:
    """Where new keys and values are joined to a cache, the two parts are read apart, and never joined."""
    keys, values = _parts(reader, key), _parts(reader, value)
    if keys[0].shape[-2] is not values[0].shape[-2] or len(keys) != len(values):
        keys, values = [key], [value]
    ends = [ZERO, *(part.shape[-2] for part in keys[:-1]), key.shape[-2]]
    return list(map(Span, ends, ends[1:], map(read, keys), map(read, values)))


def _parts(reader: Reader, tensor: Tensor) -> list[Tensor]:
    """The two tensors of which it is a concatenation along the positions, through any views; or itself."""
    *batch, position, channel = variables = [Var(size) for size in tensor.shape]
    expr: Expr = tensor[variables]
    expr = through_stages(expr, reader.stages)
    if not isinstance(expr, Guard) or not isinstance(expr.condition, NonNegative):
        return [tensor]
    seam = index(position) - expr.condition.index
    if seam.vars or not is_nonnegative(seam) or not is_nonnegative(position.size - seam):
        return [tensor]

    def part(side: Expr, start: Index, stop: Index) -> Tensor:
        own = Var(stop - start)
        element = substitute(side, {position: start + own})
        return reader.add(Stage.of([*batch, own, channel], element, tensor.node))

    return [part(expr.otherwise, ZERO, seam), part(expr.then, seam, position.size)]
