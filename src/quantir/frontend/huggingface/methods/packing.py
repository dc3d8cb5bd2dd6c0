"""Codes of a few bits, from the words that they are packed in."""

import math

import torch


def words_for(count: int, bits: int, dtype: torch.dtype) -> int:
    return -(-count * bits // (8 * dtype.itemsize))


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes along the last axis, a byte each.

    Codes follow each other from the lowest bit of the first word, and one may straddle two words.
    """
    data = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    period = math.lcm(bits, 8)  # After so many bits, a code starts a byte again.
    if missing := -data.shape[-1] % (period // 8):
        data = torch.nn.functional.pad(data, (0, missing))
    data = data.unflatten(-1, (-1, period // 8))
    codes = []
    for byte, shift in (divmod(start, 8) for start in range(0, period, bits)):
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(-2)[..., :count]


def centred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned codes less the middle one, as int8."""
    return (codes - 2 ** (bits - 1)).view(torch.int8)
