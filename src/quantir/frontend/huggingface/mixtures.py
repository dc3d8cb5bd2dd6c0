"""The experts of a mixture, as modules that compile. Each expert sees only the tokens that chose it.

A token's results are added in the order of the experts' numbers, so its sum does not depend on other tokens.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from quantir import torch_internals
from quantir.frontend.huggingface.activations import InputQuantizer, to_codes
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.frontend.narrow_ops import dequantize

_STACKS = {f"{layer}_proj{part}" for layer in ("gate_up", "up", "down") for part in ("", "_bias")}


def routing(numbers: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` experts and each token, whether the token chose it, and with what weight."""
    chosen = numbers == torch.arange(count)[:, None, None]
    return chosen.any(-1), torch.where(chosen, weights, 0).sum(-1)


def add_expert(
    total: Tensor, expert: Callable[[Tensor], Tensor], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`total`, with the weighted result of `expert` added for each token that has `chosen` it."""
    tokens = chosen.nonzero()[:, 0]
    y = expert(x.index_select(0, tokens)) * weights.index_select(0, tokens)[:, None]
    return total.index_add(0, tokens, y.to(total.dtype))


def apply_expert(layers: Iterable[nn.Module], activation: Any, x: Tensor) -> Tensor:
    """`activation` is transformers' module of experts, which supplies what lies between the layers."""
    *first, down = layers
    hidden = [layer(x) for layer in first]
    joined = torch.cat(hidden, -1) if activation.is_concatenated else torch.stack(hidden, -1).flatten(-2)
    y: Tensor = down(activation._apply_gate(joined) if activation.has_gate else activation.act_fn(joined))
    return y


class _Expert(nn.Module):
    def __init__(self, layers: Mapping[str, nn.Module], activation: Any) -> None:
        super().__init__()
        self.layers, self.activation = nn.ModuleDict(layers), activation

    def forward(self, x: Tensor) -> Tensor:
        return apply_expert(self.layers.values(), self.activation, x)


class StackedExperts(nn.Module):
    """Stands for a module of experts. Each tensor of its `layers` has a leading axis, for the expert.

    It exports as a loop over the experts that were chosen, so one expert's kernels serve all.
    """

    def __init__(self, layers: Mapping[str, nn.Module], activation: Any) -> None:
        super().__init__()
        self.expert = _Expert(layers, activation)
        self.num_experts = len(next(self.expert.layers.buffers()))

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tensors = dict(self.expert.named_parameters()) | dict(self.expert.named_buffers())
        step = _Step(self.expert, tuple(tensors), _settings(self.expert))
        operands = x, *routing(top_k_index, top_k_weights, self.num_experts), *tensors.values()
        if not torch.compiler.is_exporting():
            total: Tensor = _mix(step, *operands)
            return total
        numbers = operands[1].any(-1).nonzero()[:, 0]
        torch_internals.assume(numbers.shape[0] > 0)
        return torch_internals.scan(lambda *each: [step(*each)], [torch.zeros_like(x)], numbers, operands)[0]


@dataclass(frozen=True)
class _Step:
    """Adds one expert's results. Two steps are equal if they compute the same from the same tensors."""

    expert: nn.Module = field(compare=False, repr=False)
    names: tuple[str, ...]
    settings: list[Any] = field(repr=False)

    def __call__(self, total: Tensor, number: Tensor, x: Tensor, chosen: Tensor, *rest: Tensor) -> Tensor:
        weights, *tensors = rest
        at: Any = number.item()
        torch_internals.assume(at >= 0)

        def row(stack: Tensor) -> Tensor:
            """As a slice, of which the compiler folds what it can. `select` would be a gather."""
            return stack.narrow_copy(0, at, 1).squeeze(0)

        own = {
            name: row(tensor) if name.startswith("layers.") else tensor
            for name, tensor in zip(self.names, tensors, strict=True)
        }
        expert = functools.partial(torch.func.functional_call, self.expert, own, tie_weights=False)
        return add_expert(total, expert, x, row(chosen), row(weights))


@torch.overrides.wrap_torch_function(lambda step, *operands: operands)
def _mix(step: _Step, x: Tensor, chosen: Tensor, *rest: Tensor) -> Tensor:
    """To a `TorchFunctionMode` this is one call, and the same one whichever experts are chosen."""
    total = torch.zeros_like(x)
    for number in chosen.any(-1).nonzero()[:, 0]:
        total = step(total, number, x, chosen, *rest)
    return total


def _settings(module: nn.Module) -> list[Any]:
    """All that decides what `module` computes, other than the contents of its tensors."""
    return [
        (name, type(each), {key: value for key, value in vars(each).items() if _is_setting(key, value)})
        for name, each in module.named_modules()
    ]


def _is_setting(key: str, value: object) -> bool:
    return not key.startswith("_") and key != "training" and not isinstance(value, Tensor)


# Making the stacks


class _StaticQuantizer(nn.Module):
    """An `InputQuantizer` with a fixed scale, whose parameters are tensors and so can be stacked."""

    scale: Tensor
    zero_point: Tensor | None
    group_size = None

    def __init__(self, plain: InputQuantizer, has_zero_point: bool) -> None:
        super().__init__()
        self.kind = replace(plain, scale=1.0, zero_point=0)
        for name, value in (
            ("scale", plain.scale),
            ("zero_point", plain.zero_point if has_zero_point else None),
        ):
            self.register_buffer(name, None if value is None else torch.tensor(value, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        kind = self.kind
        codes = to_codes(x, self.scale, self.zero_point, kind.storage, kind.bits, None, kind.narrow_range)
        values: Tensor = dequantize(codes, self.scale, self.zero_point)
        return values


def _sharing_copy(layer: nn.Linear | QuantizedLinear) -> QuantizedLinear:
    if isinstance(layer, nn.Linear):
        return QuantizedLinear(NarrowWeight(layer.weight.detach()), layer.bias, None).eval()
    return copy.deepcopy(layer, {id(each): each for each in layer.buffers()})


def stack_layers(layers: Sequence[Any]) -> nn.Module | None:
    """One layer whose tensors stack those of `layers`, if they differ in nothing but their contents."""
    layers = list(map(_sharing_copy, layers))
    for role in ("input_quantizer", "output_quantizer"):
        found = [getattr(layer, role) for layer in layers]
        if all(each and isinstance(each.scale, float) and each.storage != "fp4" for each in found):
            has_zero_point = any(each.zero_point for each in found)
            for layer, each in zip(layers, found, strict=True):
                setattr(layer, role, _StaticQuantizer(each, has_zero_point))
    kinds = [
        (_settings(layer), [(name, each.shape, each.dtype) for name, each in layer.named_buffers()])
        for layer in layers
    ]
    if any(kind != kinds[0] for kind in kinds):
        return None
    stacked: nn.Module = layers[0]
    for name, _ in list(stacked.named_buffers()):
        owner, _, key = name.rpartition(".")
        setattr(stacked.get_submodule(owner), key, torch.stack(list(map(operator.attrgetter(name), layers))))
    return stacked


def is_plain_mixture(module: nn.Module) -> bool:
    """Whether this is transformers' module of stacked experts, and each expert is just its layers."""
    stack = getattr(module, "down_proj", None)
    if not isinstance(stack, Tensor) or getattr(module, "has_post_expert_norm", True):
        return False
    return {name for name, _ in module.named_parameters(recurse=False)} <= _STACKS


def float_experts(module: Any, parameters: Mapping[str, Tensor]) -> StackedExperts:
    """What stands for a plain mixture with these `parameters`, which it shares. `module` loses its own."""
    layers = {}
    for key in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        weight = parameters[key].detach()
        narrow = NarrowWeight(weight.mT if module.is_transposed else weight)
        layers[key] = QuantizedLinear(narrow, parameters[f"{key}_bias"] if module.has_bias else None, None)
        for name in (key, f"{key}_bias")[: 1 + module.has_bias]:
            delattr(module, name)
    return StackedExperts(layers, module).eval()


def stack_float_experts(model: nn.Module) -> None:
    """Replace each plain mixture of a transformers model by `StackedExperts` of the same tensors.

    transformers' own modules compile too. But they sort all tokens' choices together, so that nothing tells
    the compiler that an expert has at most one row for each token, which is what batch-invariance needs.
    """
    for name, module in list(model.named_modules()):
        if is_plain_mixture(module):
            model.set_submodule(name, float_experts(module, dict(module.named_parameters(recurse=False))))
