"""The code of the guarded kernels, whose idea is in `contractions/guarded.py`.

It is long, and depends on little but the shape of the tile. So it lives in two subroutines, which all the
layers of a model share: `sorting` tests a tile's activations, and `summing` follows the result.
"""
