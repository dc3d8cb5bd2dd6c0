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

from quantir.errors import UnsupportedError
from quantir.frontend.imported import Imported
from quantir.frontend.mlir.reading import read_module
from quantir.frontend.mlir.signatures import ATTRIBUTE, signature_of
from quantir.ir.context import entered
from quantir.ir.locations import describe
from quantir.ir.traversal import entry_function, name_of, walk
from quantir.passes.contract import is_allowed_op
from quantir.runtime.interface import Interface
from quantir.runtime.nesting import Parameters
from quantir.runtime.signature import Signature

_LOWERED_LATER = ("quantir.", "torch.", "torch_c.", "tm_tensor.")


def import_mlir(
    source: Path | ir.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Imported:
    """Example inputs fix the sizes that the function's types leave open."""
    module = read_module(source)
    with entered(module):
        function = entry_function(module)
        *body, _ = function.regions[0].blocks[0].operations
        if (
            body
            and ATTRIBUTE not in function.attributes
            and all(name_of(op).startswith("torch.") for op in body)
        ):
            from quantir.frontend.mlir.torch_function import import_function, input_signature

            return import_function(function, _with_examples(input_signature(function), args, kwargs))
        _check_ops(module)
        return Imported(module, _with_examples(signature_of(function), args, kwargs))


def _check_ops(module: ir.Module) -> None:
    unknown = {
        name_of(op): describe(op.location)
        for op in reversed(walk(module))
        if not is_allowed_op(name_of(op)) and not name_of(op).startswith(_LOWERED_LATER)
    }
    if unknown:
        listed = "".join(f"\n  {name}, at {place}" for name, place in reversed(unknown.items()))
        raise UnsupportedError(
            f"Quantir cannot compile these ops:{listed}\n"
            "It takes the torch and quantir dialects, and linalg on tensors."
        )


def _with_examples(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Signature:
    if not args and not kwargs:
        return signature
    shapes = [np.shape(example) for example in Parameters(signature).flatten(args, kwargs or {})]
    Interface(signature).check(shapes)
    inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(signature.inputs, shapes, strict=True))
    return replace(signature, inputs=inputs)
