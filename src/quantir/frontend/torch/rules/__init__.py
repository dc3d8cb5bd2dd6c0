"""A rule for each op that is not left to PyTorch's decompositions, from all modules of this package."""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

FAMILIES = tuple(module.rules for module in _MODULES if hasattr(module, "rules"))

RULES = {name: rule for family in FAMILIES for name, rule in family.by_name.items()}
