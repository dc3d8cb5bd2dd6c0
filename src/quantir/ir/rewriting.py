"""Rewrite patterns that decide first, edit second, and say why when they decline.

    @pattern("quantir.quantize")
    def drop_it(op: ir.OpView, rewriter: PatternRewriter) -> Declined | None:
        if not valid(op):
            return Declined("why not")
        rewriter.replace_op(op, [...])
        return None

A pattern runs with the insertion point just before its op and with that op's location.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir, rewrite
from torch_mlir.rewrite import PatternRewriter

from quantir.ir.bridge import from_builtin, to_builtin
from quantir.ir.builders import cast
from quantir.ir.context import entered
from quantir.ir.locations import describe
from quantir.ir.traversal import op_names

logger = logging.getLogger("quantir.patterns")

MAX_SWEEPS = 64
"""Patterns that still match after this many sweeps over a module are undoing each other."""


@dataclass(frozen=True)
class Declined:
    """A pattern's answer when it has changed nothing."""

    reason: str


Rewrite = Callable[[Any, PatternRewriter], Declined | None]


@dataclass(frozen=True)
class Pattern:
    """A rewrite of the ops named in `roots`."""

    roots: tuple[str, ...]
    rewrite: Rewrite


def pattern(*roots: str | type) -> Callable[[Rewrite], Pattern]:
    """Make a function into a pattern for the given op classes or op names."""
    names = tuple(str(getattr(root, "OPERATION_NAME", root)) for root in roots)
    return lambda function: Pattern(names, function)


def replacement(*roots: str | type) -> Callable[[Callable[[Any], Sequence[ir.Value] | Declined]], Pattern]:
    """Make a pattern from a function that builds an op's new results, or declines.

    Builtin tensors are cast to the old results' types, torch tensors included.
    """

    def decorate(build: Callable[[Any], Sequence[ir.Value] | Declined]) -> Pattern:
        def replace(op: ir.OpView, rewriter: PatternRewriter) -> Declined | None:
            built = build(op)
            if isinstance(built, Declined):
                return built
            rewriter.replace_op(
                op, [_cast(new, old.type) for new, old in zip(built, op.results, strict=True)]
            )
            return None

        replace.__name__ = build.__name__
        return pattern(*roots)(replace)

    return decorate


def replace_op(op: ir.OpView, build: Callable[[Any], Sequence[ir.Value] | None]) -> None:
    """Replace one op by what `build` makes just before it, if anything. This needs no pattern driver."""
    with ir.InsertionPoint(op), op.location:
        try:
            built = build(op)
        except Exception as error:
            error.add_note(f"while rewriting {describe(op.location)}")
            raise
        if built:
            replace_results(op, built)


def replace_results(op: ir.OpView, values: Sequence[ir.Value]) -> None:
    """Erase `op`, whose users read `values` from now on. Any casts are built at the insertion point."""
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(_cast(new, old.type))
    op.operation.erase()


def _cast(value: ir.Value, type_: ir.Type) -> ir.Value:
    if value.type == type_:
        return value
    if isinstance(type_, ir.RankedTensorType):
        return cast(value, type_)
    return from_builtin(to_builtin(value), type_)


_tally: ContextVar[Counter[tuple[str, str]] | None] = ContextVar("tally", default=None)


@contextmanager
def counting_patterns() -> Iterator[Counter[tuple[str, str]]]:
    """Counts, by each pattern's name, how often it "applied" and "declined" within the block."""
    tally: Counter[tuple[str, str]] = Counter()
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)


def apply_patterns(module: ir.Module, patterns: Sequence[Pattern], *, fold: bool = True) -> None:
    """Rewrite until nothing matches, erasing dead ops and, with `fold`, running ops' own folders."""
    errors: list[BaseException] = []
    if op_names(module).isdisjoint(root for each in patterns for root in each.roots):
        return

    def adapt(function: Rewrite) -> Callable[[Any, PatternRewriter], bool]:
        # The bindings take a falsy result for a match, and an exception must not unwind through C++.
        def declines(op: ir.OpView, rewriter: PatternRewriter) -> bool:
            if errors:
                return True
            location = op.location
            try:
                with rewriter.ip, location:
                    declined = function(op, rewriter)
            except BaseException as error:
                error.add_note(f"while rewriting {describe(location)}")
                errors.append(error)
                return True
            if (tally := _tally.get()) is not None:
                tally[function.__name__, "applied" if declined is None else "declined"] += 1
            if declined is not None and logger.isEnabledFor(logging.DEBUG):
                logger.debug("%s declined %s: %s", function.__name__, describe(location), declined.reason)
            return declined is not None

        return declines

    with entered(module):
        pattern_set = rewrite.RewritePatternSet()
        for each in patterns:
            for root in each.roots:
                pattern_set.add(root, adapt(each.rewrite))
        config = rewrite.GreedyRewriteConfig()
        config.max_iterations = MAX_SWEEPS
        config.use_top_down_traversal = True
        config.enable_folding = fold
        rewrite.apply_patterns_and_fold_greedily(module, pattern_set.freeze(), config)
    if errors:
        raise errors.pop()
