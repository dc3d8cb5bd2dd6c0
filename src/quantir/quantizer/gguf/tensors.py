"""The name, type and layout that each tensor of a checkpoint has in a GGUF file."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from quantir.errors import UnsupportedError, naming
from quantir.frontend.huggingface.gguf.architectures import ARCHITECTURES, tensor_names
from quantir.frontend.huggingface.gguf.weights import FLOATS
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.gguf.blocks import Parts, block_type, to_blocks
from quantir.quantizer.gguf.settings import Settings

_TYPE_OF_DTYPE = {dtype: name for name, dtype in FLOATS.items()}
# Gemma's embedding stores its factor, which follows from the hidden size.
_KEYS = {
    "weight",
    "bias",
    "weight_packed",
    "weight_scale",
    "weight_shape",
    "weight_zero_point",
    "embed_scale",
}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


@dataclass(frozen=True)
class Tensor:
    """`read` gives the bytes of each row."""

    name: str
    type: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


def plan_tensors(stored: Mapping[str, LazyTensor], settings: Settings) -> list[Tensor]:
    """No weight is read."""
    names = tensor_names(settings.architecture, settings.config.num_hidden_layers)
    tensors = [_floats(name, factors) for name, factors in settings.rotary_factors.items()]
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for layer, parts in _layers(stored).items():
        if parts.keys() == {
            "weight_scale"
        }:  # All that is stored of a head that shares the embedding's codes.
            continue
        with naming(f"`{layer}`"):
            name = names.get_name(_EXPERT.sub("", layer))
            if name is None or parts.keys() - _KEYS:
                extra = min(parts.keys() - _KEYS, default="weight")
                raise UnsupportedError(f"The architecture `{settings.architecture}` has no such `{extra}`.")
            for tensor in _layer_tensors(name, parts, settings):
                if number := _EXPERT.search(layer):
                    experts[tensor.name][int(number[1])] = tensor
                else:
                    tensors.append(tensor)
    tensors += [_stacked([each[number] for number in sorted(each)]) for each in experts.values()]
    return sorted(tensors, key=_in_running_order)


def _layers(stored: Mapping[str, LazyTensor]) -> dict[str, dict[str, LazyTensor]]:
    """Float experts are stored as stacks, in which the gate and the up projection are one."""
    layers: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        layer, _, key = name.rpartition(".")
        if key == "gate_up_proj":
            count, rows, columns = tensor.shape
            for place, half in enumerate(("gate_proj", "up_proj")):
                shape = (count, rows // 2, columns)
                layers[f"{layer}.{half}"]["weight"] = _Half(tensor, place, shape, tensor.dtype)
        elif key == "down_proj":
            layers[name]["weight"] = tensor
        else:
            layers[layer][key] = tensor
    return layers


@dataclass(frozen=True)
class _Half:
    stack: LazyTensor
    place: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        return self.stack[rows].chunk(2, 1)[self.place]


def _layer_tensors(name: str, parts: Parts, settings: Settings) -> list[Tensor]:
    architecture, role = ARCHITECTURES[settings.architecture], name.rpartition(".")[2]
    if "weight_scale" in parts:
        weight = Tensor(f"{name}.weight", *block_type(parts), lambda: to_blocks(parts))
    else:
        shift = architecture.norm_shift if role.endswith("norm") else 0
        weight = _floats(f"{name}.weight", parts["weight"], shift, widen=role == "ffn_gate_inp")
    tensors = [weight, _floats(f"{name}.bias", parts["bias"])] if "bias" in parts else [weight]
    if architecture.interleaved and role in ("attn_q", "attn_k"):
        return [_interleaved(tensor, settings.config.head_dim) for tensor in tensors]
    return tensors


def _floats(name: str, values: LazyTensor, shift: float = 0, widen: bool = False) -> Tensor:
    """ggml wants vectors and routers in float32."""
    kind = "F32" if widen or len(values.shape) == 1 else _TYPE_OF_DTYPE.get(values.dtype, "F32")

    def rows() -> torch.Tensor:
        typed = read(values).to(FLOATS[kind])
        return (typed + shift if shift else typed).reshape(values.shape[0], -1).contiguous().view(torch.uint8)

    return Tensor(name, kind, tuple(values.shape), rows)


def _interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """ggml rotates neighbouring rows of a head with each other, and transformers the head's two halves."""
    order = torch.arange(tensor.shape[0]).view(-1, 2, head_size // 2).transpose(1, 2).flatten()
    return replace(tensor, read=lambda: tensor.read()[order])


def _stacked(experts: list[Tensor]) -> Tensor:
    first = experts[0]
    if len(types := {each.type for each in experts}) > 1:
        raise UnsupportedError(
            f"`{first.name}` holds all the experts in one type, and they are {' and '.join(sorted(types))}. "
            "Exclude all the experts of a layer, or none."
        )
    shape = (len(experts), *first.shape)
    return replace(first, shape=shape, read=lambda: torch.stack([each.read() for each in experts]))


def _in_running_order(tensor: Tensor) -> tuple[bool, int, str]:
    block = re.match(r"blk\.(\d+)", tensor.name)
    return tensor.name.startswith("output"), int(block[1]) if block else -1, tensor.name
