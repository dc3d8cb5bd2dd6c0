"""An op's samples as one model, and a way to compile it in which a refused sample hides no other."""

from __future__ import annotations

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree

import quantir

from ...compare import compare, to_numpy
from ...configs import Compiler, Executable, compile_for_cpu
from ...framework import Allowance, Example, SuiteError
from .draws import DRAWS, Draws, Reseeding, compare_distributions

_ROUND_EVERY_STEP = (
    "grid_sampler_2d",
    "grid_sampler_3d",
    "matrix_exp",
    "nn.functional.grid_sample",
    "nn.functional.nll_loss",
)
"""Their half-precision kernels lose most of their bits on the way, so float32 is the reference."""

_RANDOM_SAMPLES = 3
"""The most samples of a case whose results are random, in addition to its others."""

Results = list[list[Tensor]]


@dataclass(frozen=True)
class Sample:
    """One call of an op. Its tensors become dense inputs of the model, and its other arguments constants."""

    op: Any
    arguments: tuple[Any, Any]
    compared: slice
    is_random: bool = False
    writes_inputs: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        """Copies, since samples share tensors that some write to. A view with an offset stays one."""
        dense = [leaf.to_dense() for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]
        return [x.clone() if x.is_contiguous() and not x.storage_offset() else x for x in dense]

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
    """What is compared is each sample's results, and then its inputs if it writes to them.

    Those of a random sample are compared by distribution, and count as zeros after that.
    """

    def __init__(self, samples: Sequence[Sample], allowance: Allowance) -> None:
        super().__init__()
        self.samples, self.allowance = samples, allowance

    def forward(self, *inputs: Sequence[Tensor]) -> Results:
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]

    def example(self) -> Example:
        inputs = tuple(sample.tensors for sample in self.samples)
        return Example(self, inputs, reference=self.reference, options={"seed": 0})

    def reference(self, *inputs: Sequence[Tensor]) -> Results:
        dtype = inputs[0][0].dtype if self.samples[0].op.name in _ROUND_EVERY_STEP else None
        if dtype not in (torch.float16, torch.bfloat16):
            return self._without_draws(self._observe(self, inputs))
        wide = pytree.tree_map(lambda x: x.float() if x.dtype == dtype else x, inputs)
        return pytree.tree_map(lambda x: x.to(dtype), self(*wide))

    def results_of(self, compiled: Callable[..., Results], *inputs: Sequence[Tensor]) -> Results:
        drawing = [index for index, sample in enumerate(self.samples) if sample.is_random]
        ours = [self._observe(compiled, inputs) for _ in range(DRAWS if drawing else 1)]
        for index in drawing:
            alone = Samples([self.samples[index]], self.allowance)
            with Reseeding():
                theirs = [alone._observe(alone, [inputs[index]])[0] for _ in range(DRAWS)]
            compare_distributions([each[index] for each in ours], theirs, self.allowance)
        return self._without_draws(ours[0])

    def results_like(
        self, peer: Callable[..., Results], compiled: Callable[..., Results], *inputs: Sequence[Tensor]
    ) -> Results:
        """`results_of`, where random results must instead be those of `peer`, which has the same seed."""
        ours = self._observe(compiled, inputs)
        compare(ours, self._observe(peer, inputs), self.allowance)
        return self._without_draws(ours)

    def _observe(self, call: Callable[..., Results], inputs: Sequence[Sequence[Tensor]]) -> Results:
        pairs = zip(self.samples, inputs, strict=True)
        copies = [[x.clone() for x in tensors] if sample.writes_inputs else [] for sample, tensors in pairs]
        results = call(*(copy or tensors for copy, tensors in zip(copies, inputs, strict=True)))
        return [[*each, *copy] for each, copy in zip(results, copies, strict=True)]

    def _without_draws(self, results: Results) -> Results:
        pairs = zip(self.samples, results, strict=True)
        return [list(map(torch.zeros_like, each)) if sample.is_random else each for sample, each in pairs]


def _specified_results(op: Any, sample: Any) -> slice:
    """PyTorch leaves open which of two equal elements these ops give the position of."""
    chooses = op.name in ("kthvalue", "median", "mode", "nanmedian", "sort", "topk")
    is_open = (
        chooses and not sample.kwargs.get("stable") and sample.input.unique().numel() < sample.input.numel()
    )
    return slice(1 if is_open else None)


def _tried(sample: Sample) -> Sample | None:
    """The sample with what a call in eager mode shows about it, or None if that rejects it."""
    copies = [tensor.clone() for tensor in sample.tensors]
    try:
        with Draws() as draws:
            sample(copies)
    except Exception:
        return None
    pairs = zip(copies, sample.tensors, strict=True)
    writes = any(to_numpy(after).tobytes() != to_numpy(before).tobytes() for after, before in pairs)
    return replace(sample, is_random=draws.seen, writes_inputs=writes)


def _spread(listed: list[Sample], count: int, chance: random.Random, is_random: bool) -> Iterator[Sample]:
    """A sample from each of `count` stretches of the list."""
    for stretch in range(count):
        among = listed[stretch * len(listed) // count : (stretch + 1) * len(listed) // count]
        chance.shuffle(among)
        yield from itertools.islice((s for s in map(_tried, among) if s and s.is_random == is_random), 1)


def draw_samples(op: Any, dtype: torch.dtype, count: int) -> list[Sample]:
    """Up to `count` of the op's samples that eager mode accepts, and a few more whose results are random."""
    set_rng_seed(0)
    with warnings.catch_warnings(action="ignore"):
        listed = [
            Sample(op, ((each.input, *each.args), each.kwargs), _specified_results(op, each))
            for each in op.sample_inputs_func(op, "cpu", dtype, requires_grad=False)
        ]
        chance = random.Random(f"{op.full_name} {dtype}")
        drawn = [*_spread(listed, count, chance, False), *_spread(listed, _RANDOM_SAMPLES, chance, True)]
    if not drawn:
        raise SuiteError(f"eager mode rejects every sample of {op.full_name} in {dtype}")
    return drawn


def _compile(example: Example, compiler: Compiler) -> Executable:
    executable = compiler(example)
    results = example.model.results_of
    if compiler is not compile_for_cpu and any(sample.is_random for sample in example.model.samples):
        results = functools.partial(example.model.results_like, compile_for_cpu(example).call)
    return replace(executable, call=functools.partial(results, executable.call))


def compile_samples(example: Example, compiler: Compiler = compile_for_cpu) -> Executable:
    """If the model is refused, each sample is tried alone, and must be refused too or be right."""
    try:
        return _compile(example, compiler)
    except quantir.UnsupportedError:
        for sample in example.model.samples:
            alone = Samples([sample], example.model.allowance).example()
            try:
                call = _compile(alone, compiler).call
            except quantir.UnsupportedError:
                continue
            assert call is not None
            compare(call(*alone.args), alone.model.reference(*alone.args), alone.model.allowance)
        raise


def interpret_samples(example: Example) -> Executable:
    from ...configs.triton import interpreted  # Only this configuration needs Triton.

    return compile_samples(example, interpreted)
