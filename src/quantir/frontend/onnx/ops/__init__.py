"""The translation of each operator, by domain and name, from the tables of all modules of this package."""

import importlib
import pkgutil

from quantir.frontend.calls import Operator

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_TABLES = {"": "OPERATORS", "com.microsoft": "MICROSOFT_OPERATORS"}
_IN_BOTH = ("DequantizeLinear", "QuantizeLinear", "Trilu")

OPERATORS: dict[tuple[str, str], Operator] = {
    (domain, name): operator
    for module in _MODULES
    for domain, table in _TABLES.items()
    for name, operator in getattr(module, table, {}).items()
}
OPERATORS |= {("com.microsoft", name): OPERATORS["", name] for name in _IN_BOTH}
