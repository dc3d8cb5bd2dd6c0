"""Reading one stored tensor: as floats, or as a narrow weight in the format of its type."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantir.arithmetic.formats import FORMATS
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.ggml_layouts import LAYOUTS
from quantir.frontend.huggingface.gguf.blocks import cut
from quantir.frontend.huggingface.gguf.container import StoredTensor
from quantir.frontend.huggingface.tensors import read
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.tables import printable

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_type(tensor: StoredTensor) -> None:
    if tensor.type not in FLOATS and tensor.type not in LAYOUTS:
        raise UnsupportedError(
            f"`{printable(tensor.name)}` has the type {tensor.type}. Quantir reads "
            f"{', '.join([*FLOATS, *LAYOUTS])}: take a file in one of those."
        )


def check_shape(tensor: StoredTensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise InvalidModelError(
            f"`{tensor.name}` has the shape {list(tensor.shape)}, and the metadata makes it {list(shape)}."
        )


def rows_of(tensor: StoredTensor, start: int, count: int) -> StoredTensor:
    """A part of the first axis. In a vector that is elements, which only floats can be cut into."""
    data = tensor.data
    step = data.shape[0] * data.shape[1] // tensor.shape[0]
    shape = (count, step) if len(tensor.shape) > 1 else (1, count * step)
    part = replace(data, offset=data.offset + start * step, shape=shape)
    return replace(tensor, shape=(count, *tensor.shape[1:]), data=part)


def read_floats(tensor: StoredTensor, shape: Sequence[int], heads: int = 0) -> torch.Tensor:
    check_shape(tensor, shape)
    if tensor.type not in FLOATS:
        raise UnsupportedError(f"`{tensor.name}` has the type {tensor.type}. Only a matrix can be quantized.")
    return _in_halves(read(tensor.data).view(FLOATS[tensor.type]).view(tensor.shape), heads)


def read_narrow(
    tensor: StoredTensor, shape: Sequence[int], heads: int = 0, scale: StoredTensor | None = None
) -> NarrowWeight:
    """`scale` is that of a whole NVFP4 weight."""
    if tensor.type in FLOATS:
        return NarrowWeight(read_floats(tensor, shape, heads))
    check_shape(tensor, shape)
    whole = read_floats(scale, (1,))[0].float() if scale else torch.ones(())
    parts = cut(tensor.type, _in_halves(read(tensor.data), heads) if heads else tensor.data)
    return NarrowWeight.of(FORMATS[tensor.type], {"scale_scale": whole} | parts)


def _in_halves(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """ggml rotates neighbouring rows of a head with each other, and transformers the head's two halves."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else rows
