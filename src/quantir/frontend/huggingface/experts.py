"""Experts that transformers keeps in stacked tensors, but in a quantized checkpoint as a layer each."""

from dataclasses import dataclass
from typing import Any

import torch

from quantir.frontend.huggingface.tensors import LazyTensor

# For each stack of [expert, input, output], the layers whose outputs lie side by side in it.
_STACKS = {"Llama4TextExperts": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}}


@dataclass(frozen=True)
class _ExpertWeight:
    stack: LazyTensor
    expert: int
    first_output: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        weights = self.stack[self.expert : self.expert + 1][0].T
        return weights.narrow(0, self.first_output, self.shape[0])[rows].contiguous()


def unstack_experts(model: Any, tensors: dict[str, LazyTensor]) -> None:
    """Swap the modules as transformers does, and split the stacks that `tensors` holds to match."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for name, module in list(model.named_modules()):
        if (kind := type(module).__name__) not in _STACKS:
            continue
        with torch.device("meta"):
            experts = MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["module_name"](model.config.get_text_config())
        model.set_submodule(name, experts.eval())
        for key, layers in _STACKS[kind].items():
            if (stack := tensors.pop(f"{name}.{key}", None)) is None:
                continue
            count, inputs, outputs = *stack.shape[:2], stack.shape[2] // len(layers)
            tensors |= {
                f"{name}.{expert}.{layer}.weight": _ExpertWeight(
                    stack, expert, position * outputs, (outputs, inputs), stack.dtype
                )
                for expert in range(count)
                for position, layer in enumerate(layers)
            }
