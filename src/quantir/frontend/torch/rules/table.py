"""How rules are declared.

    rules = Rules("Activations")

    @rules("aten.silu")
    def silu(t: Tracer, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)

A rule takes the tracer and then every argument of the op's schema, by position and with defaults filled in.
A name without an overload means the default one.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from quantir.frontend.torch.schemas import keywords
from quantir.frontend.torch.tracer import Rule, Tracer
from quantir.torch_internals import OpOverload

Convert = TypeVar("Convert", bound=Callable[..., Any])


def aten_op(name: str) -> OpOverload:
    """The op that a rule's name, such as "aten.add.Tensor" or "aten.relu", stands for."""
    op: OpOverload = operator.attrgetter(name if name.count(".") == 2 else f"{name}.default")(torch.ops)
    return op


def _plain(name: str) -> str:
    """PyTorch also spells an op "namespace::name", and with its default overload."""
    return name.replace("::", ".").removesuffix(".default")


class Rules:
    """The rules of one family of ops, which is one section of the page of supported ops."""

    def __init__(self, title: str, *, folds: bool = True) -> None:
        """Without `folds`, the rules apply even when every operand is a constant."""
        self.title = title
        self.folds = folds
        self.by_name: dict[str, Rule] = {}

    def __call__(self, *names: str, folds: bool = True, first: bool = False) -> Callable[[Convert], Convert]:
        """With `first`, these ops return only the first of the function's results."""

        def register(convert: Convert) -> Convert:
            rule = Rule((lambda *given: convert(*given)[0]) if first else convert, self.folds and folds)
            self.by_name.update(dict.fromkeys(map(_plain, names), rule))
            return convert

        return register

    def by_keyword(self, *names: str, folds: bool = True) -> Callable[[Convert], Convert]:
        """Register one function for ops that each take some of its parameters. It names them as they do."""

        def register(convert: Convert) -> Convert:
            wanted = inspect.signature(convert).parameters

            def call(keys: list[str], t: Tracer, *arguments: Any) -> Any:
                return convert(t, **{k: v for k, v in zip(keys, arguments, strict=True) if k in wanted})

            for name in names:
                self(name, folds=folds)(functools.partial(call, keywords(aten_op(name))))
            return convert

        return register

    def each(self, names: str, overloads: str = "") -> Callable[[Convert], Convert]:
        """Register one function for several ATen ops, and perhaps several overloads of each.

        Both are named with spaces between. The function takes the op first.
        """

        def register(convert: Convert) -> Convert:
            for stem, overload in itertools.product(names.split(), overloads.split() or ["default"]):
                name = f"aten.{stem}.{overload}".removesuffix(".default")
                self(name)(functools.partial(convert, aten_op(name)))
            return convert

        return register
