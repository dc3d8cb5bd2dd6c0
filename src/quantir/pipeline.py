"""The passes that take an imported model to the linalg that back ends compile, in order."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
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
from quantir.passes.fold_constants import fold_constants
from quantir.passes.fuse_epilogues import fuse_epilogues
from quantir.passes.integer.contractions import form_integer_contractions
from quantir.passes.join_composites import join_composites
from quantir.passes.lowering import lower_quantir
from quantir.passes.move_quantization import move_quantization
from quantir.passes.options import Pass, PipelineOptions, pass_name
from quantir.passes.outline_serial_ops import outline_serial_ops
from quantir.passes.propagate_layout import propagate_layout
from quantir.passes.raise_linalg_matmuls import raise_linalg_matmuls
from quantir.passes.raise_quantizers import raise_quantizers
from quantir.passes.raise_torch_ops import raise_contractions, raise_torch_ops
from quantir.passes.recover_weight_codes import recover_weight_codes
from quantir.passes.refine_types import refine_types
from quantir.passes.torch_lowering import lower_torch

if TYPE_CHECKING:
    from quantir.frontend.imported import Imported

logger = logging.getLogger(__name__)

STAGES: dict[str, tuple[Pass, ...]] = {
    "imported": (),
    "optimized": (
        # IR from elsewhere may still hold ops of the torch dialect.
        convert_torch_quantization,
        decompose_cachemask,
        raise_contractions,
        raise_torch_ops,
        lower_torch,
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
    ),
    "linalg": (outline_serial_ops, lower_quantir, clean_up, check_contract),
}
"""The passes that lead to each stage from the one before it."""

PASSES: dict[str, Pass] = {pass_name(each): each for passes in STAGES.values() for each in passes}


def passes_to(stage: str) -> list[str]:
    """The names of the passes that lead from an imported model to `stage`."""
    if stage not in STAGES:
        raise UsageError(f"There is no stage {stage!r}. The stages are {', '.join(STAGES)}.")
    stages = list(STAGES)[: list(STAGES).index(stage) + 1]
    return [pass_name(each) for reached in stages for each in STAGES[reached]]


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
    flags = [] if options.precompute_scales else ["--no-precompute-scales"]
    with entered(module):
        for name in names:
            start = time.perf_counter()
            with (
                reproducible(module, f"The pass {name}", *flags, f"--{name}")
                if save_reproducer
                else nullcontext()
            ):
                PASSES[name](module, options)
                if verify_each or name == names[-1]:
                    module.operation.verify()
            logger.debug("%s took %.3f s", name, time.perf_counter() - start)


def lower(imported: Imported, to: str = "linalg", options: PipelineOptions | None = None) -> ir.Module:
    """Lower `imported.module` in place, and return it."""
    names, module = passes_to(to), imported.module
    dialects.load(module.context)
    with reproducible(module, "Importing the model"):
        module.operation.verify()
    # The dialect's verifiers are Python, and would take as long as the passes.
    run_passes(module, names, options or PipelineOptions(), verify_each=False)
    return module
