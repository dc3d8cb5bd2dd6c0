"""The code of the guarded kernels, whose idea is in `contractions/guarded.py`.

It is long, and depends on little but the tile and K. So it lives in two subroutines, which a model's
layers share: `sorting` tests a tile's activations, and `summing` follows the result.
"""
