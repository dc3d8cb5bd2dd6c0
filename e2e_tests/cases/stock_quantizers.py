"""Models as PyTorch's own quantizers leave them."""

import torch

from ..builders import (
    randn,
    seeded,
)
from ..framework import FLOAT_SUMS, case


def _pt2e(module, x, **config):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(**config)
    )
    prepared = prepare_pt2e(torch.export.export(seeded(module), (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared), (x,)


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_static_conv_net():
    """A small convolutional network quantized statically by the x86 quantizer."""
    nn = torch.nn
    return _pt2e(
        nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 5)
        ),
        randn(2, 3, 8, 8),
    )


@case(integer=True, allowance=FLOAT_SUMS)
def pt2e_dynamic_linear():
    """A linear layer quantized dynamically by the x86 quantizer."""
    return _pt2e(torch.nn.Sequential(torch.nn.Linear(16, 8)), randn(4, 16), is_dynamic=True)


@case(allowance=FLOAT_SUMS)
def torchao_int8_weight_only():
    """A linear layer whose weight is a quantized tensor subclass."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    m = seeded(torch.nn.Sequential(torch.nn.Linear(32, 8)))
    quantize_(m, Int8WeightOnlyConfig())
    return m, (randn(4, 32),)
