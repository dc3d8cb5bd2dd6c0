"""Run a PyTorch model as an assembly has it, without building it, and so within the memory of calibration."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from quantir.arithmetic import Array
from quantir.frontend.huggingface.layers import ChannelSmoothing
from quantir.frontend.huggingface.tensors import read, row_chunks
from quantir.quantizer.assembly import Assembly, Finished
from quantir.quantizer.calibration import Batch
from quantir.quantizer.pytorch.edits import Dequantized, float_edits, smoothing_of
from quantir.quantizer.pytorch.running import Runner
from quantir.quantizer.pytorch.source import key_of
from quantir.torch_internals import DisableTorchFunction, pytree

# A language model's logits are computed at evenly spaced positions, up to this many elements in a batch.
_LOGITS = 1 << 22


def outputs(runner: Runner, assembly: Assembly, batches: Sequence[Batch]) -> Iterator[list[Array]]:
    for batch in batches:
        results: list[Any] = []
        with runner.forgetting(), simulating(runner, assembly):
            runner.run(batch, results.append)
            leaves = [each for each in pytree.tree_leaves(results) if isinstance(each, torch.Tensor)]
            if runner.head is not None and len(leaves) == 1:
                leaves = [_logits(runner, runner.head, leaves[0])]
        yield [each.float().numpy() for each in leaves if each.is_floating_point()]


@contextlib.contextmanager
def simulating(runner: Runner, assembly: Assembly) -> Iterator[None]:
    tensors = float_edits(runner.source, assembly)
    embedding = runner.source.tied_embedding([each.layer for each in assembly.layers])
    with contextlib.ExitStack() as stack:
        for finished in assembly.layers:
            layer, module = finished.layer, runner.model.get_submodule(finished.layer.name)
            for name in [layer.name, embedding] if layer.is_head and embedding else [layer.name]:
                tensors[key_of(name, "weight")] = Dequantized(finished)
            if finished.inputs or finished.smoothing:
                hook = functools.partial(_round_input, finished, smoothing_of(finished))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if (bias := finished.bias()) is not None and layer.bias is not None:
                tensors[key_of(layer.name, "bias")] = bias
            elif bias is not None:
                stack.callback(setattr, module, "bias", None)
                module.bias = nn.Parameter(bias.float(), requires_grad=False)
        with runner.substituting(tensors):
            yield


def _round_input(
    finished: Finished, smoothing: ChannelSmoothing | None, _module: nn.Module, args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    x = args[0] if args else next(iter(kwargs.values()))
    with DisableTorchFunction():
        x = smoothing(x) if smoothing else x
        return (finished.inputs(x) if finished.inputs and x.numel() else x,), {}


def _logits(runner: Runner, head: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    """The head is often the largest weight by far, so it is read in parts."""
    if not isinstance(head, nn.Linear) or hidden.shape[-1] != head.in_features:
        return hidden
    rows = hidden.reshape(-1, head.in_features)
    rows = rows[:: max(1, -(-len(rows) * head.out_features // _LOGITS))]
    # Results that were kept between the parts would leave each part's memory a hole in the heap.
    logits, start = torch.empty(len(rows), head.out_features), 0
    for part in row_chunks(runner.stored(head.weight)):
        logits[:, start : start + len(part)] = F.linear(rows, part.float())
        start += len(part)
    return logits if head.bias is None else logits + read(runner.stored(head.bias))
