"""How a conformance case is written and found.

    @case(integer=True)
    def linear_small():
        '''One sentence that says what must hold.'''
        return Fn(lambda m, x: F.linear(dq(x, 0.5, 3), dq(m.w, 0.25, 0)), w=ints(I8, 4, 8)), (ints(U8, 2, 8),)

A case returns `(model, args)`, or an `Example` when it has more to say. Its results must equal the
reference's exactly, unless it states an `Allowance`.
"""

from __future__ import annotations

import importlib
import pkgutil
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

from quantir import extras
from quantir.errors import UsageError

CASES = f"{__package__}.cases"

QUANTIZATION = (
    "convolution",
    "fake_quantize",
    "float8",
    "matmul",
    "narrow_types",
    "onnx_quantization",
    "pooling",
    "pt2e",
    "qat",
    "quantize",
    "stock_quantizers",
)
"""The families about quantization ops and integer contractions, which a new back end should pass first."""


class SuiteError(UsageError):
    """The suite itself is written or called wrongly."""


@dataclass(frozen=True)
class Allowance:
    """How far results may be from the reference's, and why.

    An element may be off by `absolute`, plus `relative` times the largest finite magnitude in its tensor
    (rounding error in a sum scales with the terms, not with the result), plus `proportional` times its own.
    Integer results get none of these. On top of that, a `share` of the elements may be off by one
    quantization `step`, which is 1 for integer codes.

    Deep models amplify single steps, so they state `decibels` instead: how much their error against
    `Example.float_model` may differ from the reference's. Less error is a fault too, since it means that a
    quantization step was lost.
    """

    why: str
    absolute: float = 0.0
    relative: float = 0.0
    proportional: float = 0.0
    step: float = 0.0
    share: float = 0.02
    decibels: float | None = None

    def __post_init__(self) -> None:
        if not self.why.strip():
            raise SuiteError("an allowance needs its reason")


FLOAT_SUMS = Allowance("float32 sums are taken in another order, or exactly in integers", relative=2e-6)
WHOLE_MODEL = Allowance("later layers amplify the rare one-step differences of earlier ones", decibels=1.0)


@dataclass(frozen=True)
class Example:
    """A model and the inputs to try it on.

    It is compiled once, for `args` and `kwargs`, and is also called with each of `other_args`. With
    `specialize=False` the compiler gets no inputs, so the symbolic dimensions of a file stay dynamic.
    `reference` takes the same inputs and gives the right answer; by default it is the model, run eagerly.
    `options` are further keywords for the compiler.
    """

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    other_args: Sequence[tuple[Any, ...]] = ()
    specialize: bool = True
    reference: Callable[..., Any] | None = None
    float_model: Callable[..., Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def compiler_arguments(self) -> dict[str, Any]:
        """The keywords that `quantir.compile` and `quantir.lower` share."""
        inputs = {"args": self.args, "kwargs": self.kwargs or None} if self.specialize else {}
        return {**inputs, "dynamic_shapes": self.dynamic_shapes, **self.options}


Builder = Callable[[], Example | tuple[Any, tuple[Any, ...]]]


@dataclass(frozen=True)
class Case:
    """One claim about the compiler. See `case` for the fields."""

    name: str
    family: str
    build: Builder
    source: str = "torch"
    integer: bool | int = False
    allowance: Allowance | None = None
    bitwise: bool = False
    slow: bool = False
    is_stand_in: bool = False

    def example(self) -> Example:
        built = self.build()
        return built if isinstance(built, Example) else Example(*built)


@overload
def case(build: Builder, /) -> Case: ...
@overload
def case(
    *,
    source: str = ...,
    integer: bool | int = ...,
    allowance: Allowance | None = ...,
    bitwise: bool = ...,
    slow: bool = ...,
) -> Callable[[Builder], Case]: ...
def case(build: Builder | None = None, /, **claims: Any) -> Case | Callable[[Builder], Case]:
    """Make a case of a function, under the function's name.

    source: the framework of the model, "torch", "onnx" or "paddle".
    integer: True if the model has contractions and all must run on integers; a number if at least that many.
    allowance: how far the results may be from the reference's.
    bitwise: zeros must have the reference's sign too.
    slow: leave the case out of the default pytest run.
    """

    def decorate(build: Builder) -> Case:
        return Case(build.__name__, build.__module__.rpartition(".")[2], build, **claims)

    return decorate if build is None else decorate(build)


def optional_package(error: BaseException) -> str:
    """The package whose absence caused the error, if Quantir itself does not need it."""
    cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    name = (cause.name or "").partition(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    return name if extras.is_optional(name) else ""


def _members(package: str, family: str) -> Iterable[object]:
    """A family that needs a missing package has one case, which fails in the same way."""
    load = partial(importlib.import_module, f"{package}.{family}")
    try:
        return vars(load()).values()
    except Exception as error:
        if not optional_package(error):
            raise
        return [Case(family, family, load, is_stand_in=True)]  # type: ignore[arg-type]


def discover(package: str = CASES) -> dict[str, Case]:
    """Every case that a module of `package` holds, by itself or in a list, by name."""
    found: dict[str, Case] = {}
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for value in _members(package, entry.name):
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Case) and (first := found.setdefault(item.name, item)) is not item:
                    raise SuiteError(f"two cases are named {item.name}: in {first.family} and {item.family}")
    return found


def matching(cases: Iterable[Case], pattern: str) -> list[Case]:
    """The cases in whose "family/name" the regular expression occurs."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise SuiteError(f"the filter {pattern!r} is not a regular expression: {error}") from error
    return [case for case in cases if expression.search(f"{case.family}/{case.name}")]


def share_of(cases: Iterable[Case], share: float, seed: int) -> list[Case]:
    """About `share` of the cases. Each is drawn by its name, so a new case leaves the others' lot alone."""
    return [case for case in cases if random.Random(f"{seed} {case.name}").random() < share]
