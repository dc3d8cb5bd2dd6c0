"""What every importer returns."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from quantir.runtime.signature import Signature


@dataclass
class Imported:
    """A model as one `func.func @main` over flat tensors, and how a caller's values map to them.

    Each op's location names the node that it came from.
    """

    module: ir.Module
    signature: Signature
