"""Follow the channels of a PyTorch model through the ATen ops of one call."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from quantir.frontend.huggingface.experts import ExpertLayers
from quantir.quantizer.calibration import Batch
from quantir.quantizer.channels import Flow, Known, Parameter, Readers, Tag, Vector
from quantir.quantizer.layers import Layer
from quantir.quantizer.pytorch.running import Runner, wrapping
from quantir.torch_internals import DisableTorchFunction, TorchDispatchMode, pytree, without_dispatch


@dataclass(frozen=True)
class _Op:
    """One call. `known` has what is known of each of the `args`, and `shape` is that of the first result."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    known: Sequence[Known]
    shape: Sequence[int]


def _reshape(flow: Flow, op: _Op) -> Any:
    x = op.known[0]
    if isinstance(x, Vector):
        return replace(x, shape=op.shape)
    return x and replace(x, channels=x.channels.reshape(op.shape))


def _rearrange(flow: Flow, op: _Op) -> Any:
    if not isinstance(x := op.known[0], Tag):
        return flow.pin(x)
    moved = op.function(x.channels, *op.args[1:], **op.kwargs)
    return pytree.tree_map(lambda channels: replace(x, channels=channels), moved)


def _add(flow: Flow, op: _Op) -> Any:
    x, y = op.known[:2]
    if op.kwargs or len(op.args) > 2:
        return flow.pin(x, y)
    if isinstance(x, Vector) and isinstance(op.args[1], int | float):  # Gemma's gain is one plus its weight.
        return replace(x, parameter=replace(x.parameter, offset=x.parameter.offset + op.args[1]))
    return flow.add(x, y, op.shape)


def _norm(axis: int, gain: int, flow: Flow, op: _Op) -> Any:
    affine = op.known[gain : gain + 1 + (op.args[gain + 1] is not None)]
    return flow.normalize(op.known[0], affine, op.shape, axis)


def _mean(flow: Flow, op: _Op) -> Any:
    rank = op.args[0].dim()
    axes = [axis % (rank or 1) for axis in (op.args[1] if len(op.args) > 1 else None) or range(rank)]
    kept = [1 if axis in axes else size for axis, size in enumerate(op.args[0].shape)]
    tag = flow.scaled(op.known[0], kept, axes)
    return tag and replace(tag, channels=tag.channels.reshape(op.shape))


def _pad(flow: Flow, op: _Op) -> Any:
    if any(op.args[2:]):
        return flow.pin(op.known[0])
    return flow.scaled(op.known[0], op.shape, {-1 - at // 2 for at, size in enumerate(op.args[1]) if size})


def _attention(flow: Flow, op: _Op) -> Any:
    if isinstance(values := op.known[2], Tag) and len(op.shape) == 4:
        sharing = op.shape[1] // values.channels.shape[1]
        values = replace(values, channels=values.channels.repeat_interleave(sharing, 1))
    return flow.scaled(values, op.shape, [-2])


def _rectifier(flow: Flow, op: _Op) -> Any:
    return flow.scaled(op.known[0], op.shape)


def _pool(flow: Flow, op: _Op) -> Any:
    return flow.scaled(op.known[0], op.shape, [-1, -2])


# For each op, the positions of the operands that its rule accounts for, and the rule. The rest are pinned.
_ROWS: list[tuple[str, Sequence[int], Callable[[Flow, _Op], Any]]] = [
    ("view _unsafe_view squeeze unsqueeze alias detach clone _to_copy", [0], _reshape),
    ("t transpose permute expand select slice split split_with_sizes unbind", [0], _rearrange),
    ("relu relu_ leaky_relu leaky_relu_ neg", [0], _rectifier),
    ("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d", [0], _pool),
    ("mean", [0], _mean),
    ("constant_pad_nd", [0], _pad),
    ("mul", [0, 1], lambda flow, op: flow.multiply(op.known[0], op.known[1], op.shape)),
    ("add", [0, 1], _add),
    ("bmm", [1], lambda flow, op: flow.scaled(op.known[1], op.shape, [-2])),
    ("_scaled_dot_product_flash_attention_for_cpu", [2], _attention),
    ("native_layer_norm", [0, 2, 3], functools.partial(_norm, -1, 2)),
    ("native_batch_norm native_group_norm", [0, 1, 2], functools.partial(_norm, 1, 1)),
]
_RULES = {name: (positions, rule) for names, positions, rule in _ROWS for name in names.split()}


def trace_channels(runner: Runner, layers: Sequence[Layer], batch: Batch) -> tuple[list[Readers], set[str]]:
    """Which layers read the same values, and the names of those whose parameters other code reads too.

    One call says nothing of the next if a model branches on its activations. Such a model gets no readers.
    """
    tracer = _Tracer(runner)
    opaque: dict[nn.Module, Layer | None] = {
        each: None for each in runner.model.modules() if isinstance(each, ExpertLayers)
    }
    opaque |= {runner.model.get_submodule(each.name): each for each in layers if not each.family}
    with wrapping(opaque, tracer.call), runner.forgetting(), tracer:
        runner.run(batch, finish=tracer.finish)
    return [] if tracer.branches else tracer.flow.readers(), {key.rpartition(".")[0] for key in tracer.used}


class _Tracer(TorchDispatchMode):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.flow, self.branches = Flow(), False
        parameters = dict(runner.model.named_parameters())
        owners = collections.Counter(id(runner.source.tensors[name]) for name in parameters)
        shared = {name for name in parameters if owners[id(runner.source.tensors[name])] > 1}
        self.used = {name for name in shared if name.endswith("bias")}
        self._names = {id(each): name for name, each in parameters.items()}
        self._known = WeakIdKeyDictionary(
            (each, Vector(Parameter(name), each.shape))
            for name, each in parameters.items()
            if name not in shared
        )
        # A number for each tensor that depends on floats, which changes when the tensor does.
        self._values, self._numbers = WeakIdKeyDictionary(), itertools.count()

    def finish(self, _result: Any) -> None:
        """What is still alive at the end has been returned, or stored for later."""
        with _untraced():
            self.flow.pin(*(each for each in self._known.values() if isinstance(each, Tag)))

    def call(self, layer: Layer | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with without_dispatch():
            result = forward(*args, **kwargs)
        with _untraced():
            x, *others = _tensors((args, kwargs))
            self.flow.pin(*map(self._known.get, others if layer else [x, *others]))
            if layer:
                value = self._values.setdefault(x, next(self._numbers))
                self.flow.read(layer.name, (value, layer.axis), self._known.get(x), layer.axis)
                self._known[result] = self.flow.written(layer.name, result.shape, layer.axis)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        with DisableTorchFunction():
            operands, results = _tensors((args, kwargs)), _tensors(result)
            self.used.update(self._names[id(each)] for each in operands if id(each) in self._names)
            if any(each.is_floating_point() or each in self._values for each in operands):
                self.branches |= isinstance(result, int | float)
                self._values.update((each, next(self._numbers)) for each in results)

            positions, rule = _RULES.get(func.overloadpacket.__name__, ((), None))
            if not (results and results[0].dtype == torch.float32 and results[0].numel()):
                positions, rule = (), None
            others = [each for position, each in enumerate(args) if position not in positions]
            self.flow.pin(*map(self._known.get, _tensors((others, kwargs))))
            known = [self._known.get(each) if isinstance(each, torch.Tensor) else None for each in args]
            found = rule(self.flow, _Op(func, args, kwargs, known, results[0].shape)) if rule else None
            self._known.update(itertools.zip_longest(results, pytree.tree_leaves(found)[: len(results)]))
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with DisableTorchFunction(), without_dispatch():
        yield
