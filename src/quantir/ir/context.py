"""MLIR contexts. Each compilation has its own, which owns its weights and is freed with its last module."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo
from torch_mlir.passmanager import PassManager


def new_context() -> ir.Context:
    """A context with the upstream and torch-mlir dialects, for reading IR. An importer needs fewer."""
    from torch_mlir.dialects import torch as torch_dialect  # It is slow to import.

    context = ir.Context()
    _stablehlo.register_dialect(context, load=False)
    torch_dialect.register_dialect(context)
    with context, ir.Location.unknown():
        # The bindings can load torch_c and tm_tensor only as the dependencies of a pass.
        loader = "func.func(convert-torch-to-tmtensor),torch-func-backend-type-conversion"
        run_upstream(ir.Module.create(), loader)
    return context


@contextmanager
def entered(module: ir.Module) -> Iterator[None]:
    """Make the module's context current, with an unknown location for ops that are given none."""
    with module.context, ir.Location.unknown():
        yield


def run_upstream(module: ir.Module, pipeline: str, *, verify: bool = True) -> None:
    """Run passes of MLIR or torch-mlir, given as for `--pass-pipeline` but with no outer `builtin.module`."""
    manager = PassManager.parse(f"builtin.module({pipeline})", module.context)
    manager.enable_verifier(verify)
    manager.run(module.operation)
