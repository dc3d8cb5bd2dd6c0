"""Lower the TOSA and StableHLO ops of a module that was given, with upstream's passes.

`raise-linalg-matmuls` then raises those of their matmuls and convolutions that become linalg's named ops.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.errors import UnsupportedError
from quantir.ir.context import run_upstream
from quantir.ir.locations import describe
from quantir.ir.traversal import name_of, op_names, walk
from quantir.passes.contract import is_graph_or_lowered
from quantir.passes.options import PipelineOptions

_PIPELINES = {
    "tosa.": """func.func(
        tosa-optional-decompositions, tosa-infer-shapes, tosa-make-broadcastable, tosa-to-linalg-named,
        tosa-to-linalg, tosa-to-tensor, tosa-to-arith{include-apply-rescale=true}, canonicalize
    )""",
    "stablehlo.": "stablehlo-legalize-to-linalg, canonicalize",
}
PREFIXES = tuple(_PIPELINES)


def lower_foreign(module: ir.Module, options: PipelineOptions) -> None:
    names = op_names(module)
    pipelines = [
        text for prefix, text in _PIPELINES.items() if any(name.startswith(prefix) for name in names)
    ]
    if not pipelines:
        return
    try:
        run_upstream(module, ",".join(pipelines))
    except ir.MLIRError as error:
        problem = error.error_diagnostics[0]
        raise UnsupportedError(
            f"{describe(problem.location)} has no lowering to linalg: {problem.message}"
        ) from error
    for op in walk(module):
        if not is_graph_or_lowered(op):
            raise UnsupportedError(
                f"{describe(op.location)} becomes a {name_of(op)} that Quantir cannot compile. "
                "Give it the model itself, or torch-mlir's raw output."
            )
