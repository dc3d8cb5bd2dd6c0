"""What the reader of a quantization method is given, and what it gives back."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from quantir.arithmetic.formats import WHOLE, WeightFormat
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.activations import CacheQuantizer, InputQuantizer
from quantir.frontend.huggingface.layers import (
    QuantizedLinear,
    ReorderedLinear,
    acts_as,
    embedding_with,
    is_transposed_linear,
)
from quantir.frontend.huggingface.methods.packing import unpack, words_for
from quantir.frontend.huggingface.methods.settings import ADVICE
from quantir.frontend.huggingface.weights import NarrowWeight

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Load = Callable[[str], torch.Tensor]
Parts = dict[str, torch.Tensor]


@dataclass(frozen=True)
class StoredLayer:
    """A module of `model` that has no weights yet, and the tensors that are stored for it.

    `stored_name` is its name in the file, which is the one that a config's patterns were written for.
    """

    model: nn.Module
    name: str
    stored_name: str
    module: nn.Module
    stored: Container[str]
    load: Load

    @property
    def is_layer(self) -> bool:
        return isinstance(self.module, nn.Linear | nn.Embedding) or is_transposed_linear(self.module)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        if not self.is_layer:
            raise self.unsupported(f"it is a quantized {type(self.module).__name__}")
        rows, columns = self.module.get_parameter("weight").shape
        return (columns, rows) if is_transposed_linear(self.module) else (rows, columns)

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.stored

    def tensor(self, key: str, shape: Sequence[int] | None = None, *dtypes: torch.dtype) -> torch.Tensor:
        tensor = self.load(f"{self.name}.{key}")
        if dtypes and tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise self.invalid(key, f"is stored as {tensor.dtype}, and its format has {wanted}")
        if shape is None:
            return tensor
        if not fits(tensor, shape):
            raise self.invalid(
                key, f"has the sizes {list(tensor.shape)}, which do not fit the layer: it needs {list(shape)}"
            )
        return tensor.reshape(shape)

    def scale(self, key: str) -> float:
        """A scale that activations are divided by."""
        if not 0 < (value := float(self.tensor(key, (), *FLOATS))) < math.inf:
            raise self.invalid(key, f"is {value}, and a scale must be positive and finite")
        return value

    def codes(self, key: str, shape: tuple[int, int], bits: int, dtype: torch.dtype) -> torch.Tensor:
        """A matrix whose rows are packed in words of `dtype`."""
        rows, columns = shape
        return unpack(self.tensor(key, (rows, words_for(columns, bits, dtype)), dtype), bits, columns)

    def sort_by_group(self, key: str, format_: WeightFormat, parts: Parts) -> "Weight":
        """The tensor `key` gives each column its group. Sorting by it makes the groups blocks."""
        columns, count = parts["codes"].shape[1], parts["scale"].shape[1]
        groups = self.tensor(key, (columns,), torch.int16, torch.int32, torch.int64).long()
        if (strays := groups[(groups < 0) | (groups >= count)]).numel():
            raise self.invalid(key, f"names the group {int(strays[0])}, and the layer has {count} groups")
        ordered, order = groups.sort(stable=True)
        parts = parts | {"codes": parts["codes"].index_select(1, order)}
        rows, size = format_.block
        if not ordered.equal(torch.arange(columns) // (size or columns)):  # Groups of unequal sizes are cut.
            size = math.gcd(*ordered.bincount().tolist())
            parts |= {name: parts[name][:, ordered[::size]] for name in parts.keys() - {"codes"}}
        return Weight(replace(format_, block=(rows, size)), parts, None if ordered.equal(groups) else order)

    def build(
        self,
        weight: "Weight | NarrowWeight",
        inputs: InputQuantizer | None = None,
        outputs: InputQuantizer | None = None,
    ) -> nn.Module:
        """The module that replaces this one."""
        narrow, order = (weight.narrow(), weight.order) if isinstance(weight, Weight) else (weight, None)
        if isinstance(self.module, nn.Embedding) and not inputs and not outputs and order is None:
            return embedding_with(self.module, narrow)
        if not acts_as(self.module, nn.Linear) and not is_transposed_linear(self.module):
            raise self.unsupported(f"it is a {type(self.module).__name__}, which cannot take this scheme")
        bias = None if self.module.bias is None else self.tensor("bias", self.shape[:1], *FLOATS)
        layer = (
            QuantizedLinear(narrow, bias, inputs)
            if order is None
            else ReorderedLinear(narrow, bias, inputs, order)
        )
        layer.output_quantizer = outputs
        return layer

    def invalid(self, key: str, finding: str) -> InvalidModelError:
        return InvalidModelError(
            f"`{self.name}.{key}` {finding}. Check that the configuration describes these weights."
        )

    def unsupported(self, finding: str) -> UnsupportedError:
        return UnsupportedError(
            f"`{self.name}`: {finding}. Linear and embedding layers are supported, with weights and "
            f"activations in fp8, in fp4 or in integers of at most 8 bits. {ADVICE}"
        )


@dataclass(frozen=True)
class Weight:
    """A format and its parts. With `order`, column n of the codes belongs to the input `order[n]`."""

    format: WeightFormat
    parts: Parts
    order: torch.Tensor | None = None

    def narrow(self) -> NarrowWeight:
        format_, parts = self.format, self.parts
        if isinstance(format_.scale, str):
            format_ = replace(format_, scale=str(parts["scale"].dtype).removeprefix("torch."))
        if not format_.flat:
            sizes = zip(format_.block, parts["codes"].shape, strict=True)
            rows, columns = (step if step < size else WHOLE for step, size in sizes)
            format_ = replace(format_, block=(rows, columns))
        return NarrowWeight.of(format_, parts)


def fits(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    """A vector stands for a matrix of one row or column, and a single number may have any rank."""
    if tensor.dim() == len(shape):
        return list(tensor.shape) == list(shape)
    return [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]


def blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """How many blocks each axis has. The last may be short."""
    rows, columns = (-(-size // (step or size)) for size, step in zip(shape, block, strict=True))
    return rows, columns


@dataclass(frozen=True)
class Quantization:
    """How to read a checkpoint's layers.

    `read_layer` sees each module that no pattern of `ignore` matches, and gives its replacement, or None for
    one that is stored in float. `read_cache` sees each attention module, if keys and values are rounded.
    """

    read_layer: Callable[[StoredLayer], nn.Module | None]
    read_cache: Callable[[StoredLayer], CacheQuantizer] | None = None
    ignore: Sequence[str] = ()
    stored_names: Mapping[str, str] = field(default_factory=dict)
