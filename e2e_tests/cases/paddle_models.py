"""Models that real Paddle saved, against its own outputs. ../paddle_models/make_models.py makes them."""

from pathlib import Path

import numpy as np

from ..framework import WHOLE_MODEL, Allowance, Example, case

MODELS = Path(__file__).parents[1] / "paddle_models"
FLOAT_OPS = Allowance("sums are regrouped, and exp, erf and tanh differ in their last bits", relative=2e-6)


def read_recording(folder):
    """The inputs, Paddle's outputs, and the float model's outputs if there are any."""
    with np.load(folder / "recorded.npz") as arrays:
        counts = {
            group: sum(name.startswith(group) for name in arrays) for group in ("input", "output", "float")
        }
        return [tuple(arrays[f"{group}{i}"] for i in range(count)) for group, count in counts.items()]


def recorded(name, *, dynamic=False):
    inputs, outputs, unquantized = read_recording(MODELS / name)
    return Example(
        MODELS / name,
        inputs,
        specialize=not dynamic,
        reference=lambda *_: outputs,
        float_model=lambda *_: unquantized,
    )


def at_any_batch(name):
    """Compiled once, and run on the recorded batch and on its first example."""
    inputs, outputs, unquantized = read_recording(MODELS / name)
    return Example(
        MODELS / name,
        inputs,
        other_args=[tuple(x[:1] for x in inputs)],
        specialize=False,
        reference=lambda x, *_: tuple(y[: len(x)] for y in outputs),
        float_model=lambda x, *_: tuple(y[: len(x)] for y in unquantized),
    )


@case(source="paddle", integer=4)
def paddle_quantizer_rules():
    """Round types, bit lengths, axes, observers, shared and zero scales, adjacent pairs, vectors."""
    return recorded("rules_pdmodel", dynamic=True)


@case(source="paddle", integer=True, allowance=FLOAT_OPS)
def paddle_cnn():
    """A network that the static quantizer wrote, where most pairs only observe."""
    return recorded("cnn_pdmodel")


@case(source="paddle", integer=True, allowance=FLOAT_OPS)
def paddle_cnn_json():
    """A network with a residual and a depthwise convolution, in Paddle 3's format."""
    return recorded("cnn_json")


@case(source="paddle", integer=True, allowance=FLOAT_OPS)
def paddle_attention():
    """An encoder layer with a live pair before every op."""
    return recorded("attention_pdmodel")


@case(source="paddle", integer=True, allowance=WHOLE_MODEL)
def paddle_resnet():
    """ResNet's stem, bottleneck and head, with a dynamic batch."""
    return at_any_batch("resnet_pdmodel")


@case(source="paddle", integer=True, allowance=WHOLE_MODEL)
def paddle_resnet_json():
    """ResNet's stem, bottleneck and head, in Paddle 3's format."""
    return recorded("resnet_json")


@case(source="paddle", integer=True, allowance=WHOLE_MODEL)
def paddle_mobilenet():
    """The blocks of MobileNet V2 and V3, specialized to the example's batch."""
    return recorded("mobilenet_pdmodel")


@case(source="paddle", integer=True, allowance=WHOLE_MODEL, slow=True)
def paddle_mobilenet_json():
    """The blocks of MobileNet V2 and V3, in Paddle 3's format."""
    return recorded("mobilenet_json")


@case(source="paddle", integer=True, allowance=WHOLE_MODEL)
def paddle_ernie():
    """ERNIE's embeddings, mask, encoder and pooler, with a dynamic batch and length."""
    return at_any_batch("ernie_pdmodel")


@case(source="paddle", integer=7, allowance=WHOLE_MODEL, slow=True)
def paddle_ernie_json():
    """Paddle 3 quantizes ERNIE's seven linear layers, and leaves attention in float."""
    return recorded("ernie_json")


@case(source="paddle", allowance=FLOAT_OPS)
def paddle_image_ops():
    """Convolution, pooling, padding and interpolation in their variants."""
    return at_any_batch("image_ops_pdmodel")


@case(source="paddle", allowance=FLOAT_OPS, slow=True)
def paddle_image_ops_json():
    """Convolution, pooling, padding and interpolation in their variants, in Paddle 3's format."""
    return recorded("image_ops_json")


@case(source="paddle", allowance=FLOAT_OPS, slow=True)
def paddle_tensor_ops():
    """Activations, slices, reductions and shape arithmetic, with a dynamic batch."""
    return recorded("tensor_ops_pdmodel", dynamic=True)


@case(source="paddle", allowance=FLOAT_OPS, slow=True)
def paddle_tensor_ops_json():
    """Activations, slices, reductions and shape arithmetic, in Paddle 3's format."""
    return recorded("tensor_ops_json", dynamic=True)


@case(source="paddle", allowance=FLOAT_OPS)
def paddle_variants():
    """Interpolation's ratios and sizes, the divisors of padded averages, and Paddle 2's equal floats."""
    return recorded("variants_pdmodel")


@case(source="paddle", allowance=FLOAT_OPS, slow=True)
def paddle_variants_json():
    """The same in Paddle 3, whose scales are float64, with a dynamic height and width."""
    return recorded("variants_json", dynamic=True)
