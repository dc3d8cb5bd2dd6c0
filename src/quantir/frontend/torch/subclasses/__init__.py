"""Stand-ins for the tensor subclasses that export would lose, or would dissolve into bit manipulation.

A weight becomes a module that holds its codes and scales as plain buffers, and a property that dequantizes
them. The libraries are known by their classes' names, and only a model that holds one has them imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from quantir.errors import naming
from quantir.frontend.torch.subclasses import microscaling, quanto
from quantir.frontend.torch.subclasses.stand_ins import Interception, Weight, lookup, substitute

__all__ = ["Interception", "has_stand_in", "replace_subclasses"]

_WEIGHTS: dict[tuple[str, str], Callable[[Any], Weight]] = {
    ("torchao", "MXTensor"): microscaling.MXWeight,
    ("torchao", "NVFP4Tensor"): microscaling.NVFP4Weight,
    **quanto.WEIGHTS,
}


def has_stand_in(tensor: object) -> bool:
    return lookup(_WEIGHTS, tensor) is not None


def replace_subclasses(model: nn.Module) -> bool:
    """Change a copy of the user's modules in place. If anything changed, tracing needs `Interception`."""
    changed = False
    for path, module in list(model.named_modules()):
        with naming(f"`{path or type(module).__name__}`", "."):
            changed |= quanto.adapt(module)
            for name, tensor in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                if (stand_in := lookup(_WEIGHTS, tensor)) is not None:
                    delattr(module, name)
                    substitute(module, stand_in(tensor), name)
                    changed = True
    return changed
