"""The passes that take an imported model to each stage, in order."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING

from torch_mlir import ir

from quantir import dialects
from quantir.errors import UsageError
from quantir.frontend.mlir.quantization import convert_torch_quantization
from quantir.ir.context import entered
from quantir.ir.reproducer import reproducible
from quantir.passes.clean_up import clean_up
from quantir.passes.contract import check_contract
from quantir.passes.fake_quantize import decompose_cachemask, split_fake_quantize
from quantir.passes.fixed_point import rescale_in_fixed_point
from quantir.passes.fold_constants import fold_constants
from quantir.passes.fuse_epilogues import fuse_epilogues
from quantir.passes.integer.contractions import form_integer_contractions
from quantir.passes.join_composites import join_composites
from quantir.passes.lower_foreign import lower_foreign
from quantir.passes.lowering import lower_quantir
from quantir.passes.move_quantization import move_quantization
from quantir.passes.named_linalg import name_quantized_contractions
from quantir.passes.options import Pass, PipelineOptions, Placed, pass_name
from quantir.passes.outline_serial_ops import outline_serial_ops
from quantir.passes.propagate_layout import propagate_layout
from quantir.passes.raise_linalg_matmuls import raise_linalg_matmuls
from quantir.passes.raise_quantizers import raise_quantizers
from quantir.passes.raise_torch_ops import raise_contractions, raise_torch_ops
from quantir.passes.recover_weight_codes import recover_weight_codes
from quantir.passes.refine_types import refine_types
from quantir.passes.torch_lowering import lower_torch
from quantir.passes.tosa import convert_to_tosa
from quantir.plugins import Registry

if TYPE_CHECKING:
    from quantir.frontend.imported import Imported

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """The `passes` that lead to a form of the IR from the one that it `follows`."""

    follows: str | None
    passes: tuple[Pass, ...]


_OPTIMIZE = (
    # IR from elsewhere may still hold ops of other dialects.
    convert_torch_quantization,
    decompose_cachemask,
    raise_contractions,
    raise_torch_ops,
    lower_torch,
    lower_foreign,
    # The rest run on the graph.
    refine_types,
    clean_up,
    raise_linalg_matmuls,
    raise_quantizers,
    split_fake_quantize,
    fold_constants,
    move_quantization,
    recover_weight_codes,
    form_integer_contractions,
    join_composites,
    propagate_layout,
    fuse_epilogues,
    fold_constants,  # It rearranges the weights that the others have moved.
    rescale_in_fixed_point,  # Only if it is asked for.
)
_LOWER = (outline_serial_ops, lower_quantir, clean_up, check_contract)

STAGES = {
    "imported": Stage(None, ()),
    "optimized": Stage("imported", _OPTIMIZE),
    "linalg": Stage("optimized", _LOWER),
    "named-linalg": Stage("optimized", (name_quantized_contractions, *_LOWER)),
    "tosa": Stage("optimized", (convert_to_tosa,)),
}


def _by_name(each: Pass) -> Iterator[tuple[str, Pass]]:
    if not isinstance(each, Placed | FunctionType):
        raise TypeError(f"it gives {each!r}, which is neither a function nor a Placed")
    yield pass_name(each), each


PASSES = Registry("passes", _by_name, (each for stage in STAGES.values() for each in stage.passes))


def passes_to(stage: str, options: PipelineOptions | None = None) -> list[str]:
    """The names of the passes that lead from an imported model to `stage`, with those of plug-ins."""
    if stage not in STAGES:
        raise UsageError(f"There is no stage {stage!r}. The stages are {', '.join(STAGES)}.")
    options = options or PipelineOptions()
    waiting = {name: each for name, each in PASSES.items() if isinstance(each, Placed)}
    for name, each in list(waiting.items()):
        if each.before not in PASSES and each.after not in (*PASSES, *STAGES):
            raise UsageError(
                f"The pass {name} of {PASSES.owner(name)} is placed at {each.before or each.after!r}. It may "
                f"go after one of the stages {', '.join(STAGES)}, or before or after a pass that "
                "`quantir-opt --list-passes` shows."
            )

    def placed(side: str, point: str) -> Iterator[str]:
        for name in [name for name, each in waiting.items() if getattr(each, side) == point]:
            yield from with_neighbours(name, waiting.pop(name).backends)

    def with_neighbours(name: str, backends: Collection[str] | None = None) -> Iterator[str]:
        is_asked_for = PASSES[name] is not rescale_in_fixed_point or options.fixed_point or stage == "tosa"
        yield from placed("before", name)
        if is_asked_for and (backends is None or options.backend in backends):
            yield name
        yield from placed("after", name)

    def leading_to(reached: str) -> Iterator[str]:
        if follows := STAGES[reached].follows:
            yield from leading_to(follows)
        for each in STAGES[reached].passes:
            yield from with_neighbours(pass_name(each))
        yield from placed("after", reached)

    return list(leading_to(stage))


def run_passes(
    module: ir.Module,
    names: Sequence[str],
    options: PipelineOptions,
    *,
    save_reproducer: bool = True,
    verify_each: bool = True,
) -> None:
    """Run passes by name, and verify the result. None of them may meet a torch quantization op."""
    first = pass_name(convert_torch_quantization)
    names = [first, *(name for name in names if name != first)] if names else []
    dialects.load(module.context)
    with entered(module):
        for name in names:
            start = time.perf_counter()
            with (
                reproducible(
                    module, f"The pass {name}", *options.flags(), f"--{name}", owner=PASSES.owner(name)
                )
                if save_reproducer
                else nullcontext()
            ):
                PASSES[name](module, options)
                if verify_each or name == names[-1] or name not in PASSES.built_in:
                    module.operation.verify()
            logger.debug("%s took %.3f s", name, time.perf_counter() - start)


def lower(imported: Imported, to: str = "linalg", options: PipelineOptions | None = None) -> ir.Module:
    """Lower `imported.module` in place, and return it."""
    names, module = passes_to(to, options), imported.module
    dialects.load(module.context)
    with reproducible(module, "Importing the model"):
        module.operation.verify()
    # The dialect's verifiers are Python, and would take as long as the passes.
    run_passes(module, names, options or PipelineOptions(), verify_each=False)
    return module
