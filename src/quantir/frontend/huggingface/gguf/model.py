"""Filling a transformers model from a GGUF file, one tensor at a time, undoing what the converter did."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from quantir.errors import InvalidModelError
from quantir.frontend.huggingface.checkpoint import parameters_on_meta
from quantir.frontend.huggingface.experts import ExpertLayers
from quantir.frontend.huggingface.gguf.architectures import ARCHITECTURES, Description, describe, tensor_names
from quantir.frontend.huggingface.gguf.container import Contents, StoredTensor
from quantir.frontend.huggingface.gguf.weights import (
    check_shape,
    check_type,
    read_floats,
    read_narrow,
    rows_of,
)
from quantir.frontend.huggingface.layers import QuantizedLinear, embedding_with
from quantir.frontend.huggingface.ledger import Ledger
from quantir.frontend.huggingface.mixtures import is_plain_mixture
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.tables import printable


def build_model(contents: Contents) -> nn.Module:
    description = describe(contents)
    for tensor in contents.tensors.values():
        check_type(tensor)
    try:
        with parameters_on_meta():
            model: Any = transformers.AutoModelForCausalLM.from_config(
                description.config, dtype=torch.float32
            )
    except Exception as error:  # A configuration's faults surface as any type, from any model's constructor.
        raise InvalidModelError(f"transformers cannot build this model: {error}") from error
    if description.rotary.divisors is not None:
        model.model.rotary_emb.inv_freq /= description.rotary.divisors

    stored = {printable(name): tensor for name, tensor in contents.tensors.items()}
    with Ledger(stored, "The file", f"The architecture `{description.name}` has no use for it.") as tensors:
        tensors.skip(*description.rotary.tensors)
        loader = _Loader(description, tensors)
        for name, module in list(model.named_modules()):
            if is_plain_mixture(module):
                model.set_submodule(name, loader.fill_experts(name, module))
            elif list(module.parameters(recurse=False)):
                model.set_submodule(name, loader.fill(name, module))
    loaded: nn.Module = model.eval()
    return loaded


class _Loader:
    def __init__(self, description: Description, tensors: Ledger[StoredTensor]) -> None:
        self._config, self._tensors = description.config, tensors
        self._architecture = ARCHITECTURES[description.name]
        self._names = tensor_names(description.name, self._config.num_hidden_layers)
        self._heads = {"attn_q": self._config.num_attention_heads}
        self._heads |= dict.fromkeys(("attn_k", "attn_v"), self._config.num_key_value_heads)
        self._table: NarrowWeight | nn.Parameter | None = None

    def fill(self, name: str, module: Any) -> nn.Module:
        """The module with its parameters, or the narrow layer that stands for it."""
        layer = "output" if name == "lm_head" else self._names.get_name(name)
        role, shape = layer.rpartition(".")[2], module.weight.shape
        heads = self._heads[role] if self._architecture.interleaved and role in ("attn_q", "attn_k") else 0
        bias = None
        # No key tells whether a linear layer has a bias.
        if getattr(module, "bias", None) is not None or (
            isinstance(module, nn.Linear) and self._stored_name(layer, "bias")
        ):
            bias = read_floats(self._find(layer, "bias"), shape[:1], heads).float()

        if layer == "output" and self._config.tie_word_embeddings and self._table is not None:
            weight = self._table
        elif role == "ffn_gate_inp":  # A router reads its weight itself.
            weight = nn.Parameter(read_floats(self._find(layer, "weight"), shape).float(), False)
        else:
            weight = self._read_weight(layer, shape, heads)
        if isinstance(module, nn.Embedding):
            self._table = weight
        if isinstance(weight, NarrowWeight):
            is_table = isinstance(module, nn.Embedding)
            return embedding_with(module, weight) if is_table else QuantizedLinear(weight, bias, None)
        module.weight = weight
        if bias is not None:
            module.bias = nn.Parameter(bias, requires_grad=False)
        filled: nn.Module = module
        return filled

    def fill_experts(self, name: str, module: Any) -> nn.Module:
        """The file stacks each layer of the experts on a leading axis."""
        experts = ExpertLayers(module, split_gate=True)
        for key, first in list(experts.get_submodule("0").named_children()):
            stack = self._find(self._names.get_name(f"{name}.{key}"), "weight")
            rows, columns = first.get_parameter("weight").shape
            check_shape(stack, (experts.num_experts, rows, columns))
            stack = replace(stack, shape=(experts.num_experts * rows, columns))
            for number in range(experts.num_experts):
                weight = read_narrow(rows_of(stack, number * rows, rows), (rows, columns))
                experts.set_submodule(f"{number}.{key}", QuantizedLinear(weight, None, None))
        return experts.stacked() or experts

    def _read_weight(self, layer: str, shape: torch.Size, heads: int) -> NarrowWeight | nn.Parameter:
        tensor = self._find(layer, "weight")
        if len(shape) == 1:
            return nn.Parameter(read_floats(tensor, shape).float() - self._architecture.norm_shift, False)
        if tensor.type == "F32":
            return nn.Parameter(read_floats(tensor, shape, heads), requires_grad=False)
        if tensor.type != "NVFP4":
            return read_narrow(tensor, shape, heads)
        self._tensors.skip(f"{layer}.input_scale")  # For 4-bit activations. They stay float here.
        return read_narrow(tensor, shape, heads, self._tensors.get(f"{layer}.scale"))

    def _stored_name(self, layer: str, kind: str) -> str | None:
        """The queries, keys and values may be stored one above the other."""
        block, _, role = layer.rpartition(".")
        names = [f"{layer}.{kind}", *[f"{block}.attn_qkv.{kind}"] * (role in self._heads)]
        return next((name for name in names if name in self._tensors), None)

    def _find(self, layer: str, kind: str) -> StoredTensor:
        if (name := self._stored_name(layer, kind)) is None:
            raise InvalidModelError(f"The file has no `{layer}.{kind}`.")
        tensor = self._tensors[name]
        if name == f"{layer}.{kind}":
            return tensor
        sizes = [count * self._config.head_dim for count in self._heads.values()]
        check_shape(tensor, (sum(sizes), *tensor.shape[1:]))
        place = list(self._heads).index(layer.rpartition(".")[2])
        return rows_of(tensor, sum(sizes[:place]), sizes[place])
