"""Watches the ops that a layer runs, to learn what its quantizers of activations do, whoever wrote them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from quantir.torch_internals import TorchDispatchMode, pytree

_WIDE_RANGE = (-(2**30), 2**30, torch.int32)


class QuantizerWatch(TorchDispatchMode):
    """Records the share that each quantizer clips of a tensor computed from `inputs`, and so of no weight."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        super().__init__()
        self.clipped: list[float] = []
        # By id, with the tensors kept alive so that their ids stay theirs.
        self._activations = {id(each): each for each in inputs}
        self._steps: dict[int, float] = {}

    def step_of(self, tensor: torch.Tensor) -> float:
        """The largest step of the fake-quantize op that made `tensor`, or 0 if none did."""
        return self._steps.get(id(tensor), 0.0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(each) in self._activations for each in pytree.tree_leaves(args) if torch.is_tensor(each)):
            self._activations.update(
                (id(each), each) for each in pytree.tree_leaves(result) if torch.is_tensor(each)
            )
            in_range = self._in_range(func, args, result)
            if in_range is not None and in_range.numel():
                self.clipped.append(float((~in_range).sum()) / in_range.numel())
        return result

    def _in_range(self, func: Any, args: Any, result: Any) -> Any:
        name = func.name()
        if "cachemask" in name or "fused_moving_avg_obs_fq" in name:
            values, mask = result
            scale = args[1] if "cachemask" in name else args[5]
            self._steps[id(values)] = float(torch.as_tensor(scale).max())
            return mask
        if name.startswith("quantized_decomposed::quantize_per") and isinstance(args[-1], torch.dtype):
            quant_min, quant_max, _ = args[-3:]
            codes = func(*args[:-3], *_WIDE_RANGE)
            return (codes >= quant_min) & (codes <= quant_max)
        # torchao's quantizers and our own are arithmetic that ends in a clamp. A scale's has one bound only.
        if func is torch.ops.aten.clamp.default and len(args) == 3 and None not in args[1:]:
            return result == args[0]
        return None
