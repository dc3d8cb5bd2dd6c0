"""A rule for each op that is not left to PyTorch's decompositions, from all modules of this package."""

import importlib
import pkgutil

from quantir.frontend.torch.rules.table import Rules
from quantir.plugins import Registry, expect

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

FAMILIES = tuple(module.rules for module in _MODULES if hasattr(module, "rules"))

RULES = Registry(
    "torch_rules", lambda rules: expect(rules, Rules).by_name.items(), FAMILIES, replaceable=True
)
