"""A rule for each op that is not left to PyTorch's decompositions, by family."""

from quantir.frontend.torch.rules import (
    affine,
    casts,
    contractions,
    creation,
    decomposed,
    division,
    elementwise,
    error_functions,
    fake_quantize,
    indexing,
    interpolation,
    losses,
    movement,
    narrow,
    normalization,
    pooling,
    quantized_matmuls,
    quantized_tensors,
    recurrent,
    reductions,
    scatters,
)

FAMILIES = tuple(
    family.rules
    for family in (
        fake_quantize,
        decomposed,
        quantized_tensors,
        affine,
        narrow,
        quantized_matmuls,
        casts,
        contractions,
        recurrent,
        normalization,
        pooling,
        interpolation,
        losses,
        elementwise,
        division,
        error_functions,
        reductions,
        movement,
        indexing,
        scatters,
        creation,
    )
)

RULES = {name: rule for family in FAMILIES for name, rule in family.by_name.items()}
