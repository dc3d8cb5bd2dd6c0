"""A rule for each op that is not left to PyTorch's decompositions, by family."""

import importlib

_MODULES = """
    fake_quantize decomposed affine own_ops quantized_matmuls casts
    contractions recurrent normalization pooling interpolation losses
    elementwise division error_functions reductions movement indexing scatters creation
"""

FAMILIES = tuple(importlib.import_module(f"{__name__}.{name}").rules for name in _MODULES.split())
"""In the order of the page of supported ops."""

RULES = {name: rule for family in FAMILIES for name, rule in family.by_name.items()}
