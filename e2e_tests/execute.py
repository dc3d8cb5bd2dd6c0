"""Running one case on one configuration, in this process."""

from __future__ import annotations

import copy
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from quantir.runtime.program import Contraction

from .compare import Mismatch, compare, is_tensor, leaves, reinterpret, to_numpy
from .configs import Config
from .expectations import Outcome, Stage
from .framework import Case, optional_package

Call = tuple[tuple[Any, ...], dict[str, Any]]


def execute(case: Case, config: Config, announce: Callable[[Stage], None] = lambda stage: None) -> Outcome:
    """Run a case. `announce` hears of each stage as it starts, so that a crash can be placed."""
    stages: list[Stage] = []

    def enter(stage: Stage) -> None:
        stages.append(stage)
        announce(stage)

    start = time.perf_counter()
    try:
        _check(case, config, enter)
    except Mismatch as error:
        return Outcome(case.name, stages[-1], str(error), seconds=time.perf_counter() - start)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        missing = optional_package(error) if stages[-1] in ("build", "reference") else ""
        return Outcome(
            case.name, stages[-1], message, traceback.format_exc(), time.perf_counter() - start, missing
        )
    return Outcome(case.name, seconds=time.perf_counter() - start)


def _check(case: Case, config: Config, enter: Callable[[Stage], None]) -> None:
    enter("build")
    torch.manual_seed(0)
    example = case.example()
    calls: list[Call] = [(example.args, example.kwargs), *((args, {}) for args in example.other_args)]

    enter("reference")
    expected = [_evaluate(example.reference or example.model, call) for call in calls]
    unquantized = [_evaluate(example.float_model, call) if example.float_model else None for call in calls]

    if config.export:
        enter("export")
        example = config.exported(example)

    enter("compile")
    executable = config.compiled(example)

    enter("report")
    _check_integer(case.integer, executable.contractions)
    if executable.call is None:
        return

    # Every call comes before any comparison: a result that lives in a reused buffer would be overwritten.
    enter("run")
    before = _contents(calls)
    results = [executable.call(*args, **kwargs) for args, kwargs in calls]

    enter("compare")
    if _contents(calls) != before:
        raise Mismatch("the compiled model changed its inputs")
    for ours, theirs, signal in zip(results, expected, unquantized, strict=True):
        if executable.signless:
            ours = reinterpret(ours, theirs)
        compare(ours, theirs, case.allowance, bitwise=case.bitwise, unquantized=signal, flat=executable.flat)


def _evaluate(function: Callable[..., Any], call: Call) -> Any:
    args, kwargs = copy.deepcopy(call)
    with torch.no_grad():
        return function(*args, **kwargs)


def _contents(calls: list[Call]) -> list[bytes]:
    return [to_numpy(value).tobytes() for _, value in leaves(calls) if is_tensor(value)]


def _check_integer(claim: bool | int, contractions: Sequence[Contraction]) -> None:
    floats = [contraction for contraction in contractions if not contraction.integer]
    integers = len(contractions) - len(floats)
    if integers < claim or (claim is True and floats):
        reasons = "".join(f"; {c.node} stayed float: {c.why}" for c in floats)
        raise Mismatch(f"{integers} of {len(contractions)} contractions are integer{reasons}")
