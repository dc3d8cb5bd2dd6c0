"""A custom PyTorch op, and its rule."""

import torch
from torch import Tensor

from acme.ops import Deadzone
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer


@torch.library.custom_op("acme::deadzone", mutates_args=())
def deadzone(x: Tensor, width: float) -> Tensor:
    return x - x.clamp(-width, width)


deadzone.register_fake(lambda x, width: torch.empty_like(x))

rules = Rules("ACME")


@rules("acme::deadzone")
def convert(t: Tracer, x: Tensor, width: float) -> Tensor:
    return t.build(x.shape, lambda g, value: g.apply(Deadzone(width), value), x)
