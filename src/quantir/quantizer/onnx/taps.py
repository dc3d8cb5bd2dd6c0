"""Find the outputs to quantize so that a runtime keeps a convolutional network in integers.

    DQ -> Conv -> Relu -> Q      is one integer kernel in ONNX Runtime, where
    DQ -> Conv -> Relu           is a float convolution of dequantized weights.

So a convolution's output gets a Q/DQ pair, a *tap*, after its rectifier. The sum of two tapped values gets
one too, and so does a maximum pool of one. A matrix product needs none: it has kernels with float outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import onnx_ir as ir
import torch

from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.tensors import read
from quantir.frontend.onnx.graphs import is_op, name_of, operand
from quantir.quantizer.assembly import Assembly, input_quantizer
from quantir.quantizer.job import Job
from quantir.quantizer.layers import Feed, is_convolutional
from quantir.quantizer.onnx.graph import Graph
from quantir.quantizer.onnx.layers import Site, sole_user
from quantir.quantizer.precisions import INT8
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.results import load_feed

# An output stays in float if its channels would be less than this many dB above their rounding error.
_LEAST_DECIBELS = 12
_SUFFIX = " (output)"


@dataclass(frozen=True)
class Tap:
    """`value` is rounded if the `layer` that computes it is in int8, or else if all its `operands` are.

    It takes the range of the value `like`: before a maximum pool, that is the pool's output.
    """

    value: str
    like: str
    bounds: tuple[float, float]
    layer: str | None = None
    operands: tuple[str, ...] = ()


def find_taps(graph: Graph, sites: Sequence[Site], recipe: Recipe) -> list[Tap]:
    if recipe.scheme != "int8" or not recipe.fitted or not is_convolutional(sites):
        return []
    convolutions = {
        each.position: each for each in sites if each.window and each.weight.dtype == torch.float32
    }
    taps: dict[str, Tap] = {}
    for position, node in enumerate(graph.model.graph):
        operands, site = tuple(map(name_of, node.inputs)), convolutions.get(position)
        if not (site or (is_op(node, "Add", "MaxPool") and operands and all(x in taps for x in operands))):
            continue
        value, bounds = node.outputs[0], (-math.inf, math.inf)
        if is_op(node, "MaxPool"):
            source = operand(node, 0)
            if len(node.outputs) > 1 or source is None or not sole_user(source) or value.is_graph_output():
                continue
            bounds = taps[operands[0]].bounds
            taps |= {key: replace(x, like=name_of(value)) for key, x in taps.items() if x.like == operands[0]}
        elif (user := sole_user(value)) and is_op(user, "Relu", "Clip") and operand(user, 0) is value:
            value, bounds = user.outputs[0], _bounds(graph, user)
        if not value.is_graph_output():
            name = name_of(value)
            taps[name] = (
                Tap(name, name, bounds, site.name) if site else Tap(name, name, bounds, None, operands)
            )
    return list(taps.values())


def _bounds(graph: Graph, node: ir.Node) -> tuple[float, float]:
    """A runtime drops a Clip only if the codes after it can go no further than it does."""
    low, high = (graph.stored(operand(node, index)) for index in (1, 2))
    return (
        -math.inf if low is None else min(0.0, float(read(low).min())),
        math.inf if high is None else max(0.0, float(read(high).max())),
    )


def value_of(feed: Feed) -> str:
    return cast(Site, feed.layers[0]).activation if feed.layers else feed.name.removesuffix(_SUFFIX)


def with_taps(feeds: Sequence[Feed], taps: Sequence[Tap]) -> list[Feed]:
    """A tap that no layer reads is a feed of its own. No op may come between a tap and its readers."""
    bounds = {tap.like: tap.bounds for tap in taps}
    tapped = [
        replace(feed, smoothable=False, bounds=bounds[value]) if (value := value_of(feed)) in bounds else feed
        for feed in feeds
    ]
    read_by_layers = set(map(value_of, feeds))
    return tapped + [
        Feed(name + _SUFFIX, (), bounds=each) for name, each in bounds.items() if name not in read_by_layers
    ]


def tap_quantizers(
    taps: Sequence[Tap], feeds: Sequence[Feed], assembly: Assembly, recipe: Recipe, job: Job
) -> dict[str, InputQuantizer]:
    """By value, for the taps that apply. A layer that is not in int8 reads unrounded values."""
    in_int8 = {each.layer.name for each in assembly.layers if each.precision is INT8}
    readers: dict[str, list[Feed]] = {}
    for feed in feeds:
        readers.setdefault(value_of(feed), []).append(feed)
    quantizers: dict[str, InputQuantizer] = {}
    for tap in taps:
        if len(readers.get(tap.like, ())) != 1:
            continue
        (feed,) = readers[tap.like]
        if not all(layer.name in in_int8 for layer in feed.layers):
            continue
        if not (tap.layer in in_int8 if tap.layer else all(name in quantizers for name in tap.operands)):
            continue
        result = load_feed(job, feed)
        quantizer = input_quantizer(feed, result, INT8, recipe)
        assert quantizer and isinstance(quantizer.scale, float)
        noise = quantizer.scale / math.sqrt(12)
        if result.deviation is None or result.deviation >= noise * 10 ** (_LEAST_DECIBELS / 20):
            quantizers[tap.value] = quantizer
    return quantizers
