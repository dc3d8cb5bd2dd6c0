"""An op's samples as one model, and a way to compile it in which a refused sample hides no other."""

from __future__ import annotations

import itertools
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import quantir
from e2e_tests.compare import compare
from e2e_tests.configs import Executable
from e2e_tests.configs.native import compile_for_cpu
from e2e_tests.framework import Allowance, Example, SuiteError

_ROUND_EVERY_STEP = ("grid_sampler_2d", "nn.functional.grid_sample", "nn.functional.nll_loss")
"""Their half-precision kernels lose most of their bits on the way, so float32 is the reference."""


@dataclass(frozen=True)
class Sample:
    """One call of an op. Its tensors become dense inputs of the model, and its other arguments constants."""

    op: Any
    arguments: tuple[Any, Any]
    compared: slice

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf.to_dense() for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = iter(tensors)

        def take(original: Tensor) -> Tensor:
            is_dense = original.layout == torch.strided
            return next(given) if is_dense else next(given).to_sparse(layout=original.layout)

        args, kwargs = pytree.tree_map_only(
            Tensor, take, self.arguments, is_leaf=lambda value: isinstance(value, torch.Size)
        )
        results = [
            result if isinstance(result, Tensor) else torch.scalar_tensor(result, dtype=torch.float64)
            for result in pytree.tree_leaves(self.op(*args, **kwargs))[self.compared]
            if result is not None
        ]
        is_uninitialized = "empty" in self.op.name
        return [torch.zeros_like(result) for result in results] if is_uninitialized else results


class Samples(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample], allowance: Allowance) -> None:
        super().__init__()
        self.samples, self.allowance = samples, allowance

    def forward(self, *inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]

    def example(self) -> Example:
        inputs = tuple(sample.tensors for sample in self.samples)
        return Example(self, inputs, reference=self.reference)

    def reference(self, *inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        dtype = inputs[0][0].dtype if self.samples[0].op.name in _ROUND_EVERY_STEP else None
        if dtype not in (torch.float16, torch.bfloat16):
            return self(*inputs)
        wide = pytree.tree_map(lambda x: x.float() if x.dtype == dtype else x, inputs)
        return pytree.tree_map(lambda x: x.to(dtype), self(*wide))


class _Draws(TorchDispatchMode):
    """Notices an op that draws random numbers, even if its caller restores the generator afterwards."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.seen |= not torch.equal(before, torch.get_rng_state())
        return result


def _specified_results(op: Any, sample: Any) -> slice:
    """PyTorch leaves open which of two equal elements these ops give the position of."""
    chooses = op.name in ("kthvalue", "median", "mode", "nanmedian", "sort", "topk")
    is_open = (
        chooses and not sample.kwargs.get("stable") and sample.input.unique().numel() < sample.input.numel()
    )
    return slice(1 if is_open else None)


def _is_random(sample: Sample) -> bool | None:
    """None if eager mode rejects the sample."""
    try:
        with _Draws() as draws:
            sample([tensor.clone() for tensor in sample.tensors])
    except Exception:
        return None
    return draws.seen


def draw_samples(op: Any, dtype: torch.dtype, count: int) -> list[Sample]:
    """`count` of the op's samples, one from each of as many stretches of its list.

    A sample is passed over if eager mode rejects it. So is a random one, unless the op has no others.
    """
    set_rng_seed(0)
    with warnings.catch_warnings(action="ignore"):
        listed = [
            Sample(op, ((each.input, *each.args), each.kwargs), _specified_results(op, each))
            for each in op.sample_inputs_func(op, "cpu", dtype, requires_grad=False)
        ]
        chance, drawn = random.Random(f"{op.full_name} {dtype}"), []
        for stretch in range(count):
            among = listed[stretch * len(listed) // count : (stretch + 1) * len(listed) // count]
            chance.shuffle(among)
            drawn += itertools.islice((sample for sample in among if _is_random(sample) is False), 1)
        drawn = drawn or list(itertools.islice(filter(_is_random, listed), 1))
    if not drawn:
        raise SuiteError(f"eager mode rejects every sample of {op.full_name} in {dtype}")
    return drawn


def compile_samples(example: Example) -> Executable:
    """If the model is refused, each sample is tried alone, and must be refused too or be right."""
    try:
        return compile_for_cpu(example)
    except quantir.UnsupportedError:
        for sample in example.model.samples:
            alone = Samples([sample], example.model.allowance).example()
            try:
                call = compile_for_cpu(alone).call
            except quantir.UnsupportedError:
                continue
            assert call is not None
            compare(call(*alone.args), alone.model.reference(*alone.args), alone.model.allowance)
        raise
