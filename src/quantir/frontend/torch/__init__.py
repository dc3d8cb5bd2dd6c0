"""The PyTorch importer: `torch.export`, then one rule for each op of the exported graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from quantir.frontend.imported import Imported
from quantir.frontend.torch.exporting import export_model
from quantir.frontend.torch.importer import import_program

__all__ = ["export_model", "import_program", "import_torch"]


def import_torch(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Imported:
    """Import a module, an `ExportedProgram` or the path of a `.pt2` file. The model is left as it is."""
    return import_program(export_model(model, args, kwargs, dynamic_shapes))
