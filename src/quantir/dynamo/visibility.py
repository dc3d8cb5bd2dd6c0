"""Making PyTorch's own fake quantizers visible to the back end.

Dynamo skips most code under `torch.ao`, so a model from `prepare_qat` would reach no back end.
It has no public switch for one module, so this edits its lists, for the whole process.
"""

from quantir.torch_internals import trace_into

_FAKE_QUANTIZERS = ("torch.ao.quantization.fake_quantize", "torch.ao.quantization._learnable_fake_quantize")
_HOOKS = "torch.ao.quantization.quantize"


def trace_stock_fake_quantizers() -> None:
    """A fake quantizer's flags break the graph, so the code that follows a break must be traced too."""
    trace_into(_FAKE_QUANTIZERS, after_graph_breaks=True)
    trace_into([_HOOKS], after_graph_breaks=False)
