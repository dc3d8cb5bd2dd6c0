"""Each workload as the quantized model that Quantir compiles, and how its answer is judged."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.portable.models import GROUP, Workload
from benchmarks.race.prepare import quantize_pt2e
from e2e_tests.framework import WHOLE_MODEL, Allowance

FLOAT8_SUMS = Allowance("tensor cores sum float8 products with about 14 bits, into float16", relative=2e-3)
HALF_LAYERS = Allowance("each layer rounds its sums to float16", relative=5e-3)


def quantized(workload: Workload, batch: int) -> Any:
    """A model for that batch size. Whatever the size, it has the same codes and scales."""
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model = workload.model()
    if workload.scheme == "int4":
        quantize_(model.half(), IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP)))
    if workload.scheme != "int8":
        return model
    return quantize_pt2e(model, [workload.inputs(2)], example=workload.inputs(batch))


def allowance(workload: Workload) -> Allowance | None:
    by_scheme = {"int8": WHOLE_MODEL, "int4": HALF_LAYERS}
    return FLOAT8_SUMS if workload.name.endswith("fp8") else by_scheme.get(workload.scheme)
