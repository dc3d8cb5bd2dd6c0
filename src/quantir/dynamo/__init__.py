"""The back end of `torch.compile(model, backend="quantir")`.

A graph that needs no gradients is compiled whole (`inference`), with its weights packed into the code for as
long as they keep their values (`weights`). In one that needs gradients, fake quantization runs on Quantir's
kernels in both directions (`training`, `kernels`), and the rest stays with PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from quantir.dynamo import inference, training
from quantir.dynamo.options import Options
from quantir.errors import UnsupportedError
from quantir.torch_internals import trace_stock_fake_quantizers

__all__ = ["backend"]

# torch.compile imports this module to find the back end, and calls the back end only after it has traced.
trace_stock_fake_quantizers()


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one graph for TorchDynamo. See `Options`. `mode` is for Inductor, and is ignored."""
    devices = {value.device.type for value in example_inputs if isinstance(value, torch.Tensor)}
    if others := devices - {"cpu", "cuda"}:
        raise UnsupportedError(
            f"The torch.compile back end takes CPU and CUDA tensors, but got {min(others)} ones. "
            "For another GPU, use `quantir.compile(model, args, backend=...)`."
        )
    settings = Options.read({"backend": "triton" if "cuda" in devices else "cpu", **(options or {})})
    if training.needs_gradients(graph):
        return training.with_our_fake_quantize(graph, settings)
    return inference.compile_graph(graph, example_inputs, settings)
