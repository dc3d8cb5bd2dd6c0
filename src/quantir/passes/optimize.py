"""The optimization passes, in the order in which they run."""

from __future__ import annotations

from quantir.passes.clean_up import clean_up
from quantir.passes.fake_quantize import decompose_cachemask, split_fake_quantize
from quantir.passes.fold_constants import fold_constants
from quantir.passes.fuse_epilogues import fuse_epilogues
from quantir.passes.integer import form_integer_contractions
from quantir.passes.move_quantization import move_quantization
from quantir.passes.options import Pass
from quantir.passes.propagate_layout import propagate_layout
from quantir.passes.raise_contractions import raise_contractions
from quantir.passes.raise_linalg_matmuls import raise_linalg_matmuls

TORCH_PASSES: tuple[Pass, ...] = (decompose_cachemask, raise_contractions)
"""These run while the ordinary ops are still in the torch dialect."""

TENSOR_PASSES: tuple[Pass, ...] = (
    clean_up,
    raise_linalg_matmuls,
    split_fake_quantize,
    fold_constants,
    move_quantization,
    form_integer_contractions,
    propagate_layout,
    fuse_epilogues,
    fold_constants,
)
"""These run on linalg and quantir ops. The last fold rearranges the weights that the others have moved."""
