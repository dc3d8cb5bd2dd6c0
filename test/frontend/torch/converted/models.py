"""The ways to convert a model, and how to compare one with eager mode."""

import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

from quantir.torch_internals import pytree
from test.frontend.torch.eager import compiled_from

# Seven-bit activations keep eager mode's own kernels from saturating on a CPU without VNNI.
ACTIVATIONS = ao.MinMaxObserver.with_args(reduce_range=True)
PER_TENSOR = ao.QConfig(ACTIVATIONS, ao.default_weight_observer)
PER_CHANNEL = ao.QConfig(ACTIVATIONS, ao.default_per_channel_weight_observer)


class Calling(nn.Module):
    """`function(*layers, *inputs)`, as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class Branches(nn.Module):
    """Many layers on one input, so that they are compiled at once."""

    def __init__(self, **layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        return {name: layer(x) for name, layer in self.layers.items()}


class Stubbed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.quantize, self.model = ao.QuantStub(), model

    def forward(self, x, *plain):
        return pytree.tree_map(
            lambda y: y if y is None else y.dequantize(), self.model(self.quantize(x), *plain)
        )


def converted(model, *inputs, qconfig=PER_TENSOR):
    model = Stubbed(model).eval()
    model.qconfig = qconfig
    model = ao.prepare(model)
    model(*inputs)
    return ao.convert(model)


def converted_fx(model, *inputs, qconfig=None, convert=quantize_fx.convert_fx, **options):
    mapping = ao.QConfigMapping().set_global(qconfig) if qconfig else ao.get_default_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_fx(model.eval(), mapping, inputs, **options)
    prepared(*inputs)
    return convert(prepared, **options)


def reference_fx(model, *inputs, **options):
    return converted_fx(model, *inputs, convert=quantize_fx.convert_to_reference_fx, **options)


def assert_same_codes(model, *inputs, share=0.005, compiled=None):
    """Eager mode rounds float sums, so a `share` of each result may differ, by one step.

    Results that were never quantized may differ by the rounding of a float32 sum.
    """
    compiled = compiled or compiled_from(model, *inputs)
    results, differences = pytree.tree_leaves(compiled(*inputs)), []
    with torch.no_grad():
        wanted = pytree.tree_leaves_with_path(model(*inputs))
    for actual, (path, expected) in zip(results, wanted, strict=True):
        if expected is None:
            assert actual is None
            continue
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), path
        errors, values = (actual.float() - expected.float()).abs(), expected.float().unique()
        step = values.diff().min() if len(values) > 1 else 0
        if (wrong := (errors > 1e-5).float().mean()) > share or errors.max() > 1.01 * step + 1e-5:
            differences.append(f"{pytree.keystr(path)}: {wrong:.2%} differ, by up to {errors.max():.3g}")
    assert not differences, "\n".join(differences)
    return compiled


def integer_contractions(compiled):
    return [each.integer for each in compiled.report().contractions]
