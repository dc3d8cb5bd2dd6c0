"""Codes of a few bits, from the words that they are packed in."""

import torch

from quantir.arithmetic.storage import unpack_bits


def words_for(count: int, bits: int, dtype: torch.dtype) -> int:
    return -(-count * bits // (8 * dtype.itemsize))


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes along the last axis, a byte each, from the lowest bit of the first word."""
    data = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.from_numpy(unpack_bits(data.numpy(), bits, count))


def centred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned codes less the middle one, as int8."""
    return (codes - 2 ** (bits - 1)).view(torch.int8)
