"""The optimization passes, in the order in which they run."""

from __future__ import annotations

from quantir.passes.clean_up import clean_up
from quantir.passes.fake_quantize import decompose_cachemask, split_fake_quantize
from quantir.passes.fold_constants import fold_constants
from quantir.passes.fuse_epilogues import fuse_epilogues
from quantir.passes.integer import form_integer_contractions
from quantir.passes.join_composites import join_composites
from quantir.passes.move_quantization import move_quantization
from quantir.passes.options import Pass
from quantir.passes.propagate_layout import propagate_layout
from quantir.passes.raise_linalg_matmuls import raise_linalg_matmuls
from quantir.passes.raise_torch_ops import raise_contractions, raise_torch_ops

TORCH_PASSES: tuple[Pass, ...] = (decompose_cachemask, raise_contractions, raise_torch_ops)
"""These run while IR from elsewhere may still hold ops of the torch dialect."""

TENSOR_PASSES: tuple[Pass, ...] = (
    clean_up,
    raise_linalg_matmuls,
    split_fake_quantize,
    fold_constants,
    move_quantization,
    form_integer_contractions,
    join_composites,
    propagate_layout,
    fuse_epilogues,
    fold_constants,
)
"""These run on the graph. The last fold rearranges the weights that the others have moved."""
