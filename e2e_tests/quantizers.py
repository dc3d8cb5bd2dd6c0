"""PyTorch's own quantizers, run on the small models of the cases."""

import copy

import torch

from .framework import Example


def x86(**config):
    """The stock quantizer for x86. `config` may set is_dynamic, is_qat and reduce_range."""
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as module

    return module.X86InductorQuantizer().set_global(
        module.get_default_x86_inductor_quantization_config(**config)
    )


def spec(dtype, low=None, high=None, *, axis=None, symmetric=False):
    """A static PT2E specification: per tensor, or per channel along `axis`."""
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationSpec

    kind = f"per_{'tensor' if axis is None else 'channel'}_{'symmetric' if symmetric else 'affine'}"
    return QuantizationSpec(
        dtype,
        pt2e.MinMaxObserver if axis is None else pt2e.PerChannelMinMaxObserver,
        torch.iinfo(dtype).min if low is None else low,
        torch.iinfo(dtype).max if high is None else high,
        getattr(torch, kind),
        axis,
    )


def affine_spec(granularity, low, high, *, dynamic=False, symmetric=False):
    """A PT2E specification by torchao's affine observers, which know tokens and groups."""
    from torchao.quantization import MappingType
    from torchao.quantization.pt2e import _affine_quantization as affine
    from torchao.quantization.pt2e.quantizer import QuantizationSpec

    observer = affine.AffineQuantizedPlaceholderObserver if dynamic else affine.AffineQuantizedMinMaxObserver
    mapping = MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
    dtype = torch.int8 if low < 0 else torch.uint8
    made = observer.with_args(target_dtype=dtype, mapping_type=mapping, granularity=granularity)
    return QuantizationSpec(dtype, made, low, high, is_dynamic=dynamic)


def contractions(activations, weights):
    """A PT2E quantizer for the operands of every linear, convolution and matmul. None leaves one in float."""
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, Quantizer

    class Contractions(Quantizer):
        def annotate(self, model):
            for node in model.graph.nodes:
                name = str(node.target).removeprefix("aten.")
                if node.op == "call_function" and name.startswith(("linear", "conv", "matmul", "addmm")):
                    lhs, rhs = node.args[1:3] if name.startswith("addmm") else node.args[:2]
                    specs = {lhs: activations, rhs: activations if name.startswith("matmul") else weights}
                    specs = {operand: chosen for operand, chosen in specs.items() if chosen is not None}
                    node.meta["quantization_annotation"] = QuantizationAnnotation(specs, _annotated=True)
            return model

        def validate(self, model):
            pass

    return Contractions()


def pt2e(model, args, quantizer=None, *, dynamic_shapes=None, other_args=()):
    """`model` calibrated on `args` and converted, by default with the x86 quantizer."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    graph = torch.export.export(copy.deepcopy(model), args, dynamic_shapes=dynamic_shapes).module()
    prepared = prepare_pt2e(graph, quantizer or x86())
    with torch.no_grad():
        for inputs in (args, *other_args):
            prepared(*inputs)
    converted = convert_pt2e(prepared)
    return Example(converted, args, dynamic_shapes=dynamic_shapes, other_args=other_args, float_model=model)


def torchao(model, args, config, *, filter_fn=None, **options):
    """`model` after `quantize_`."""
    from torchao.quantization import quantize_

    quantized = copy.deepcopy(model)
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # It would change global settings of PyTorch.
    quantize_(quantized, config, **({} if filter_fn is None else {"filter_fn": filter_fn}))
    return Example(quantized, args, float_model=model, **options)
