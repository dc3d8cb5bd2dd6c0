"""The configurations of torchao's `quantize_` that work on a CPU."""

import torch
from torch import nn
from torch.export import Dim

from ..builders import I8, Fn, ints, pow2, randn, seeded
from ..framework import FLOAT_SUMS, Allowance, Example, case
from ..quantizers import torchao

BFLOAT16 = Allowance("a sum that is taken in another order may round to the next bfloat16", relative=2.0**-7)
DYNAMIC = {
    "dynamic_shapes": ({0: Dim("batch"), 1: Dim("tokens")},),
    "other_args": [(randn(1, 7, 128, seed=2),)],
}


def _ao():
    import torchao.quantization

    return torchao.quantization


def _layer(dtype=torch.float32):
    return seeded(nn.Sequential(nn.Linear(128, 32))).to(dtype), (randn(2, 3, 128).to(dtype),)


@case(allowance=FLOAT_SUMS)
def torchao_int8_weight_only_groups():
    """Eight-bit weights with a scale for each group."""
    return torchao(*_layer(), _ao().Int8WeightOnlyConfig(granularity=_ao().PerGroup(32)))


@case(integer=True, allowance=FLOAT_SUMS)
def torchao_int8_dynamic():
    """Each token is quantized symmetrically, for any batch and sequence."""
    return torchao(*_layer(), _ao().Int8DynamicActivationInt8WeightConfig(), **DYNAMIC)


@case(integer=True, allowance=FLOAT_SUMS)
def torchao_int8_dynamic_asymmetric():
    """Tokens have zero points, which torchao corrects for with the weights' row sums."""
    config = _ao().Int8DynamicActivationInt8WeightConfig(act_mapping_type=_ao().MappingType.ASYMMETRIC)
    return torchao(*_layer(), config)


@case(integer=True, allowance=BFLOAT16)
def torchao_int8_dynamic_bfloat16():
    """Scales are chosen in bfloat16, which must round as it does in eager mode."""
    return torchao(*_layer(torch.bfloat16), _ao().Int8DynamicActivationInt8WeightConfig())


@case(integer=True, allowance=FLOAT_SUMS)
def torchao_int8_static():
    """One calibrated scale for the activations."""
    config = _ao().Int8StaticActivationInt8WeightConfig(
        torch.full((1, 1, 1), 0.03), granularity=_ao().PerTensor()
    )
    return torchao(*_layer(), config)


@case(allowance=BFLOAT16)
def torchao_int4_weight_only_bfloat16():
    """Four-bit groups with zero points, dequantized in bfloat16."""
    config = _ao().IntxWeightOnlyConfig(torch.int4, _ao().PerGroup(32), _ao().MappingType.ASYMMETRIC)
    return torchao(*_layer(torch.bfloat16), config)


@case
def torchao_int4_embedding():
    """Rows of a four-bit table are dequantized as they are looked up."""
    config = _ao().IntxWeightOnlyConfig(torch.int4, _ao().PerGroup(16))
    model, ids = seeded(nn.Sequential(nn.Embedding(20, 32))), torch.tensor([[3, 19, 0, 3]])
    return torchao(model, (ids,), config, filter_fn=lambda module, _: isinstance(module, nn.Embedding))


@case(integer=True, allowance=FLOAT_SUMS)
def torchao_int8_activations_int4_weights():
    """Per-token activations meet grouped four-bit weights, for any batch and sequence."""
    return torchao(*_layer(), _ao().Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4), **DYNAMIC)


@case(allowance=FLOAT_SUMS)
def torchao_int4_packed_for_the_cpu():
    """The weight is in the layout of PyTorch's own CPU kernel, with an offset for each group."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    model = seeded(nn.Sequential(nn.Linear(128, 80)))
    return torchao(model, (randn(3, 128),), PrototypeInt4WeightOnlyConfig(group_size=32))


@case(allowance=FLOAT_SUMS)
def int8_packed_weight_matmul():
    """ATen's own kernel for eight-bit weights."""
    model = Fn(lambda m, x: torch._weight_int8pack_mm(x, m.w, m.s), w=ints(I8, 16, 32), s=pow2(16))
    return model, (randn(3, 32),)


@case(allowance=FLOAT_SUMS)
def torchao_float8_weight_only():
    """e4m3 weights with a scale for each row."""
    return torchao(*_layer(), _ao().Float8WeightOnlyConfig())


def _dynamic_float8(granularity, **options):
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import Float8Tensor, QuantizeTensorToFloat8Kwargs

    model, args = _layer()
    activations = QuantizeTensorToFloat8Kwargs(granularity=granularity)
    weight = Float8Tensor.from_hp(
        model[0].weight, granularity=granularity, mm_config=Float8MMConfig(), act_quant_kwargs=activations
    )
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return Example(model, args, **options)


@case(allowance=FLOAT_SUMS)
def torchao_float8_dynamic_rows():
    """Activations are cast to e4m3 with a scale for each token, and multiplied by `_scaled_mm`."""
    return _dynamic_float8(_ao().PerRow(), **DYNAMIC)


@case(allowance=FLOAT_SUMS)
def torchao_float8_dynamic_tensor():
    """The same with one scale for each tensor."""
    return _dynamic_float8(_ao().PerTensor())


@case(allowance=FLOAT_SUMS)
def torchao_float8_static():
    """The prototype configuration with a calibrated scale for the activations."""
    from torchao.prototype.quantization.quant_api import Float8StaticActivationFloat8WeightConfig as Config

    model = seeded(nn.Sequential(nn.Linear(128, 32)))
    return torchao(model, (randn(3, 128),), Config(act_quant_scale=torch.full((1, 1), 0.01)))
