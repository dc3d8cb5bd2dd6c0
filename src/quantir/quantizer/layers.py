"""What the quantizer works on, whatever the framework: layers, and the tensors that they read."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from quantir.errors import UnsupportedError, UsageError
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.channels import Fold, Readers
from quantir.quantizer.rounding import WeightFormat
from quantir.tables import format_names

logger = logging.getLogger("quantir.quantizer")

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Window:
    """What one output of a convolution reads. `padding` has the counts before and after each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int
    padding_mode: str = "constant"


@dataclass(frozen=True)
class Layer:
    """A linear layer, or with a `window` a convolution, to quantize.

    `weight` has its outputs on the first axis, or if it is `transposed` on the last of two.
    It may also be a language model's head, or the table of an embedding. The same layer of all
    the experts of a mixture is one `family`. A layer that `gains_bias` can be given one that it lacks.
    One that `is_shared` has parameters that something else reads, so they must keep their meaning.
    """

    name: str
    weight: LazyTensor
    format: WeightFormat
    transposed: bool = False
    is_head: bool = False
    family: str | None = None
    window: Window | None = None
    bias: LazyTensor | None = None
    gains_bias: bool = False
    is_shared: bool = False
    is_table: bool = False

    @property
    def is_apart(self) -> bool:
        """Whether it has an option of its own. It is then rounded without data, and its input is not."""
        return self.is_head or self.is_table

    @property
    def axis(self) -> int:
        """The axis of the features, in its input and in its output."""
        return -1 - len(self.window.kernel) if self.window else -1

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def takes_bias(self) -> bool:
        return (self.bias is not None or self.gains_bias) and not self.is_shared

    @property
    def takes_token_scales(self) -> bool:
        return self.window is None

    def rows(self) -> LazyTensor:
        """The weight with its outputs first."""
        return read(self.weight).T if self.transposed else self.weight

    def obstacle(self) -> str | None:
        """Why the layer must stay float, if it must."""
        shape, group_size = self.weight.shape, self.format.group_size
        if self.weight.dtype not in FLOAT_TYPES:
            return f"the weight is {self.weight.dtype}"
        if not math.prod(shape):
            return "the weight is empty"
        if group_size and len(shape) != 2:
            return "int4 is for linear layers"
        if group_size and (inputs := shape[0 if self.transposed else 1]) % group_size:
            return f"groups of {group_size} do not divide {inputs} inputs"
        return None


@dataclass(frozen=True)
class Feed:
    """A tensor that is quantized once for all the `layers` that read it. It is observed at the first of them.

    Its channels can be rescaled for free by the `fold`, if there is one. If it is `smoothable`, they can also
    be by an elementwise op. One with no layers is quantized for the sake of the op that computes it. No value
    of it can lie outside `bounds`. If it gets its scale at run time, that may be one `per_token`.
    """

    name: str
    layers: tuple[Layer, ...]
    fold: Fold | None = None
    smoothable: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    per_token: bool = False

    @property
    def is_raisable(self) -> bool:
        """Whether a target may change it. Experts are all stored alike, and heads and tables as asked."""
        return bool(self.layers) and not (self.layers[0].family or self.layers[0].is_apart)

    @property
    def dtype(self) -> torch.dtype:
        return self.layers[0].weight.dtype if self.layers else torch.float32


L = TypeVar("L", bound=Layer)


def group_into_feeds(
    layers: Sequence[Layer], traced: Iterable[Readers], smoothable: bool, per_token: bool
) -> list[Feed]:
    """A layer that was not traced has a feed to itself. The flags say what the output's format allows."""
    by_name = {layer.name: layer for layer in layers}

    def feed_of(group: tuple[Layer, ...], fold: Fold | None) -> Feed:
        is_free = not any(layer.is_shared or layer.family or layer.is_apart for layer in group)
        return Feed(
            group[0].name,
            group,
            fold if is_free else None,
            smoothable and is_free,
            per_token=per_token and all(layer.takes_token_scales for layer in group),
        )

    feeds: dict[str, Feed] = {}
    for readers in traced:
        group, fold = tuple(map(by_name.__getitem__, readers.layers)), readers.fold
        if fold and fold.origin.layer is not None and by_name[fold.origin.layer].is_shared:
            fold = None
        feeds |= dict.fromkeys(readers.layers, feed_of(group, fold))
    found = (feeds.get(layer.name) or feed_of((layer,), None) for layer in layers)
    return list({feed.name: feed for feed in found}.values())


def is_convolutional(layers: Iterable[Layer]) -> bool:
    """Whether convolutions are the body of the model, and not a stem before its linear layers."""
    return sum(1 if layer.window else -1 for layer in layers if not layer.is_apart) >= 0


def large_tables(tables: Sequence[L]) -> list[L]:
    """A small table, such as one of positions, would add its error and save little."""
    if not tables:
        raise UsageError(
            "The model has no embedding that can be quantized. Leave the `embeddings` option out."
        )
    least = max(math.prod(each.weight.shape) for each in tables) / 16
    return [each for each in tables if math.prod(each.weight.shape) >= least]


def select(layers: Collection[L], obstacles: dict[str, str]) -> list[L]:
    """The layers that can be quantized. `obstacles` says what stands in the way of others, by name."""
    obstacles |= {layer.name: reason for layer in layers if (reason := layer.obstacle())}
    selected = [layer for layer in layers if layer.name not in obstacles]
    if not selected:
        reasons = "; ".join(dict.fromkeys(obstacles.values()))
        reasons = reasons or "it needs a linear layer or a convolution that is not excluded"
        raise UnsupportedError(f"The model has no layer to quantize: {reasons}.")
    warn_about(obstacles, "left in float")
    return selected


def warn_about(reasons: Mapping[str, str], outcome: str) -> None:
    for reason in dict.fromkeys(reasons.values()):
        names = format_names(name for name in reasons if reasons[name] == reason)
        logger.warning("Layers %s because %s: %s", outcome, reason, names)
