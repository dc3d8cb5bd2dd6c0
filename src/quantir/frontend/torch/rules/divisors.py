"""Greatest common divisors. PyTorch decomposes `lcm` into them."""

from __future__ import annotations

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.control_flow import loop
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import Extent
from quantir.torch_internals import common_dtype

rules = Rules("Common divisors")


def _euclid(g: Builder, a: Value, b: Value) -> Value:
    def divide(_: Extent, a: Value, b: Value) -> list[Value]:
        is_done = b.equals(0)
        return [g.where(is_done, a, b), g.map("remainder", a, g.where(is_done, 1, b))]

    def has_remainders(_: Value, b: Value) -> Value:
        return reduce(g, "maximum", ~b.equals(0), range(b.rank), keep=False)

    return loop(g, [a, b], divide, condition=has_remainders)[0]


@rules("aten.gcd")
def greatest_common_divisor(t: Tracer, a: Tensor, b: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    a, b = torch.broadcast_tensors(a.to(dtype).abs(), b.to(dtype).abs())
    return t.build(a.shape, _euclid, b, a)
