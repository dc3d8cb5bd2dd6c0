"""The ways in which a layer can be run, from the fastest to float."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from quantir.quantizer.layers import Feed, is_convolutional
from quantir.quantizer.recipe import Recipe


@dataclass(frozen=True)
class Precision:
    """`weights` of "scheme" are those that calibration fitted. `time` is roughly that of a CPU's product."""

    name: str
    weights: Literal["scheme", "int8", "float"]
    inputs: Literal["static", "dynamic", "int16", "float"]
    time: float


INT8 = Precision("int8", "scheme", "static", 1.0)
DYNAMIC = Precision("int8-dynamic", "scheme", "dynamic", 1.15)
INT16 = Precision("int8 with 16-bit activations", "scheme", "int16", 2.0)
INT8_WEIGHTS = Precision("int8 with float activations", "scheme", "float", 3.5)
FLOAT = Precision("float", "float", "float", 4.0)

# Each scheme's own precision, and those that a search may raise a layer to, short of float.
_LADDERS = {
    "int8": (INT8, DYNAMIC, INT16),
    "int8-dynamic": (DYNAMIC, INT16),
    "fp8": (Precision("fp8", "scheme", "static", 1.0),),
    # Generating text takes as long as reading the weights.
    "int4": (Precision("int4", "scheme", "float", 0.56), Precision(INT8_WEIGHTS.name, "int8", "float", 1.0)),
}

# The precision of each feed's layers, by the feed's name. One that is left out is in float.
Plan = Mapping[str, Precision]


def ladder(recipe: Recipe, has_int16: bool) -> tuple[Precision, ...]:
    """`has_int16` says whether the output's format has 16-bit activations."""
    return tuple(
        INT8_WEIGHTS if each is INT16 and not has_int16 else each for each in _LADDERS[recipe.scheme]
    )


def first_plan(feeds: Iterable[Feed], recipe: Recipe, rungs: tuple[Precision, ...]) -> dict[str, Precision]:
    """The scheme's own precision, but for the convolutions before a dynamically quantized transformer.

    Those have one scale for a whole signal, where a linear layer has one for each token, and all that follows
    inherits their error. They are a small part of the work.
    """
    feeds = [feed for feed in feeds if feed.layers]
    has_stem = not is_convolutional(layer for feed in feeds for layer in feed.layers)
    widens = has_stem and recipe.fitted and rungs[0] is DYNAMIC
    return {feed.name: rungs[-1 if widens and feed.layers[0].window else 0] for feed in feeds}
