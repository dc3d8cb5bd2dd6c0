"""Import a module of MLIR.

A function as torch-mlir writes it goes back to PyTorch and through its importer, so that each op means what
it does in eager mode. Any other is taken as it stands, and the pipeline leaves alone what is lowered already.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.frontend.imported import Imported
from quantir.frontend.mlir.reading import read_module, refuse_ops
from quantir.frontend.mlir.signatures import ATTRIBUTE, signature_of
from quantir.ir.context import entered
from quantir.ir.traversal import entry_function, name_of, walk
from quantir.passes.contract import is_allowed_op
from quantir.passes.lower_foreign import PREFIXES
from quantir.runtime.interface import Interface
from quantir.runtime.nesting import Parameters
from quantir.runtime.signature import Signature


def import_mlir(
    source: Path | ir.Module | bytes, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Imported:
    """Example inputs fix the sizes that the function's types leave open."""
    module = read_module(source)
    with entered(module):
        function = entry_function(module)
        block = function.regions[0].blocks[0]
        *body, terminator = block.operations
        is_torch = body and all(name_of(op).startswith("torch.") for op in body)
        if is_torch and ATTRIBUTE not in function.attributes:
            from quantir.frontend.mlir.torch_function import import_ops, input_signature

            shapes = [spec.shape for spec in _with_examples(input_signature(function), args, kwargs).inputs]
            return import_ops(list(block.arguments), body, list(terminator.operands), shapes)
        unknown = [op for op in walk(module) if not _is_known(name_of(op))]
        refuse_ops(unknown, "It takes the quantir, torch, TOSA and StableHLO dialects, and linalg.")
        return Imported(module, _with_examples(signature_of(function), args, kwargs))


def _is_known(name: str) -> bool:
    return is_allowed_op(name) or name.startswith(("quantir.", "torch.", "torch_c.", "tm_tensor.", *PREFIXES))


def _with_examples(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Signature:
    if not args and not kwargs:
        return signature
    shapes: list[Any] = list(map(np.shape, Parameters(signature).flatten(args, kwargs or {})))
    shapes += [spec.shape for spec in signature.inputs[len(shapes) :]]
    Interface(signature).check(shapes)
    inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(signature.inputs, shapes, strict=True))
    return replace(signature, inputs=inputs)
