"""Load a float or quantized checkpoint as a PyTorch model that Quantir compiles."""

import copy
import os
from collections.abc import Mapping

import torch
from torch import nn

from quantir.errors import InvalidModelError
from quantir.extras import require
from quantir.frontend.checkpoint_files import FOLDS, locate, read_config
from quantir.frontend.huggingface.checkpoint import open_checkpoint, open_weights
from quantir.frontend.huggingface.experts import stack_expert_layers
from quantir.frontend.huggingface.layers import (
    QuantizedLinear,
    acts_as,
    embedding_with,
    is_transposed_linear,
)
from quantir.frontend.huggingface.methods import (
    Quantization,
    quantization_config,
    read_quantization,
    read_quantized_layers,
)
from quantir.frontend.huggingface.mixtures import float_experts, is_plain_mixture
from quantir.frontend.huggingface.names import tensor_ledger
from quantir.frontend.huggingface.tensors import FileTensor, LazyTensor, read, read_metadata
from quantir.frontend.huggingface.weights import NarrowWeight

__all__ = ["load_checkpoint"]


def load_checkpoint(name_or_folder: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Load a checkpoint from a folder, a GGUF file or the Hugging Face Hub, in eval mode and in float32.

    Quantized layers keep their codes, and 16-bit linear, expert and embedding weights their 16 bits: the
    compiled kernels widen them. The architecture is the one that config.json names. For a checkpoint of
    another kind of module, pass an instance as `model`; it is left unchanged.
    """
    folder = locate(name_or_folder)
    if model is None and folder.is_file():
        loaded: nn.Module = require("quantir.frontend.huggingface.gguf").load_model(folder)
        return loaded
    stored: Mapping[str, LazyTensor]
    if model is None:
        checkpoint = open_checkpoint(folder)
        model, stored, quantization = checkpoint.model, checkpoint.tensors, checkpoint.quantization
    else:
        quantization = read_quantization(quantization_config(folder, read_config))
        model, stored = copy.deepcopy(model), open_weights(folder)
    with tensor_ledger(stored) as tensors:
        replacements = _load_tensors(model, tensors, quantization)
    # Only now, since transformers asks the model for its own layers when it splits a fused weight.
    for name in list(replacements):
        model.set_submodule(name, replacements.pop(name))
    stack_expert_layers(model)
    files = {each.path for each in stored.values() if isinstance(each, FileTensor)}
    if files and (folds := read_metadata(min(files)).get(FOLDS)):
        setattr(model, FOLDS, folds)
    return model.eval()


def _load_tensors(
    model: nn.Module, tensors: Mapping[str, LazyTensor], quantization: Quantization | None
) -> dict[str, nn.Module]:
    """Fill the model's parameters and buffers, and return the narrow layers that are to replace others."""
    loaded: dict[int, torch.Tensor] = {}

    def load(name: str) -> torch.Tensor:
        """Tied names get one tensor."""
        if name not in tensors:
            raise InvalidModelError(f"The checkpoint has no `{name}`, which {type(model).__name__} needs.")
        if id(tensors[name]) not in loaded:
            loaded[id(tensors[name])] = read(tensors[name])
        return loaded[id(tensors[name])]

    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in tensors:
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, load(name).to(buffer.dtype))
    replacements = read_quantized_layers(model, quantization, tensors, load) if quantization else {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if name in replacements:
            continue
        named = module.named_parameters(recurse=False, remove_duplicate=False)
        parameters = {key: load(prefix + key) for key, _ in named}
        if name and (narrow := _keep_16_bits(module, parameters)):
            replacements[name] = narrow
            continue
        for key, tensor in parameters.items():
            if tensor.dtype.itemsize == 1 and module.get_parameter(key).is_floating_point():
                raise InvalidModelError(
                    f"`{prefix}{key}` holds {tensor.dtype} codes, but has no scale or no scheme."
                )
            widened = tensor.float() if tensor.is_floating_point() else tensor
            setattr(module, key, nn.Parameter(widened, requires_grad=False))
    return replacements


def _keep_16_bits(module: nn.Module, parameters: Mapping[str, torch.Tensor]) -> nn.Module | None:
    weight = parameters.get("down_proj" if is_plain_mixture(module) else "weight")
    if weight is None or weight.dtype not in (torch.float16, torch.bfloat16):
        return None
    if is_plain_mixture(module):
        return float_experts(module, parameters)
    if isinstance(module, nn.Embedding) and len(list(module.parameters())) == 1:
        return embedding_with(module, NarrowWeight(weight))
    if is_transposed_linear(module):
        return QuantizedLinear(NarrowWeight(weight.T.contiguous()), parameters.get("bias"), None)
    if acts_as(module, nn.Linear):
        return QuantizedLinear(NarrowWeight(weight), parameters.get("bias"), None)
    return None
