"""A rule for each op that is not left to PyTorch's decompositions, by family."""

from quantir.frontend.torch.rules import (
    affine,
    casts,
    contractions,
    creation,
    decomposed,
    elementwise,
    fake_quantize,
    indexing,
    movement,
    normalization,
    pooling,
    quantized_matmuls,
    recurrent,
    reductions,
)

FAMILIES = tuple(
    family.rules
    for family in (
        fake_quantize,
        decomposed,
        affine,
        quantized_matmuls,
        casts,
        contractions,
        recurrent,
        normalization,
        pooling,
        elementwise,
        reductions,
        movement,
        indexing,
        creation,
    )
)

RULES = {name: rule for family in FAMILIES for name, rule in family.by_name.items()}
