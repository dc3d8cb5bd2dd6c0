"""Making PyTorch's own fake quantizers visible to the back end.

Dynamo skips most code under `torch.ao`, so a model from `prepare_qat` would reach no back end.
It has no public switch for one module, so this edits its lists, for the whole process.
"""

from torch._dynamo import trace_rules

_FAKE_QUANTIZERS = ("torch.ao.quantization.fake_quantize", "torch.ao.quantization._learnable_fake_quantize")
_HOOKS = "torch.ao.quantization.quantize"


def trace_stock_fake_quantizers() -> None:
    """The "legacy" list also covers code that follows a graph break, as a fake quantizer's flags cause."""
    trace_rules.LEGACY_MOD_INLINELIST.update(_FAKE_QUANTIZERS)
    trace_rules.MOD_INLINELIST.add(_HOOKS)  # type: ignore[attr-defined]
    trace_rules.get_legacy_mod_inlinelist.cache_clear()
    trace_rules.get_mod_inlinelist.cache_clear()
