"""The converter of each TFLite op, under its name in the schema.

On integers each gives the bits of LiteRT's reference kernel. Like those, the converters work out multipliers
in float64, and tables and the bounds of activations in float32.
"""

from quantir.frontend.tflite.node import Converter
from quantir.frontend.tflite.ops import (
    activations,
    arithmetic,
    control_flow,
    detection,
    layers,
    movement,
    normalization,
    recurrent,
    reductions,
    resize,
    signal,
)

CONVERTERS: dict[str, Converter] = {
    **activations.CONVERTERS,
    **arithmetic.CONVERTERS,
    **control_flow.CONVERTERS,
    **detection.CONVERTERS,
    **layers.CONVERTERS,
    **movement.CONVERTERS,
    **normalization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **signal.CONVERTERS,
}
