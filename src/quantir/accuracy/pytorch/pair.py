"""Two PyTorch models whose layers are the submodules that have the same path in both."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram

from quantir.accuracy.folds import Fold, read_folds
from quantir.accuracy.pair import Call, Layer, Pair, Simulation, Trace
from quantir.accuracy.pytorch.outline import outline_layers
from quantir.accuracy.pytorch.quantizers import QuantizerWatch
from quantir.api.compiler import compile
from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InputError, UsageError
from quantir.frontend.checkpoint_files import FOLDS
from quantir.frontend.huggingface.layers import QuantizedLayer, is_transposed_linear
from quantir.frontend.torch import export_model
from quantir.quantizer.calibration import Batch
from quantir.torch_internals import Convolution, FusedModule, positional_count, pytree

Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], Any]

_FOLDS_UNUSED = (
    "The models were compared as exported graphs, which keep no record of the channels that were rescaled. "
    'Unless the model was quantized with method="minmax", only the whole model\'s error can be trusted. '
    "Compare the two modules instead."
)


def _to_numpy(tensor: torch.Tensor) -> Array:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True).numpy()


def _tensors(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fresh tensors, which a model may write to."""
    arguments = pytree.tree_map_only(torch.Tensor, torch.clone, (batch.args, batch.kwargs))
    args, kwargs = pytree.tree_map_only(np.ndarray, torch.tensor, arguments)
    return args, kwargs


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An exported graph takes each argument only as it was given at export: by position, or by name."""
    if not isinstance(model, fx.GraphModule):
        return model(*args, **kwargs)
    named = list(inspect.signature(model.forward).bind(*args, **kwargs).arguments.items())
    positional = positional_count(model)
    return model(*(value for _, value in named[:positional]), **dict(named[positional:]))


def _run(model: nn.Module, batch: Batch, hooks: Mapping[str, Hook]) -> list[Array]:
    args, kwargs = _tensors(batch)
    with ExitStack() as stack, torch.no_grad():
        for path, hook in hooks.items():
            stack.enter_context(model.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
        try:
            result = _call(model, args, kwargs)
        except Exception as error:  # The user's own code, on the user's own inputs.
            raise InputError(f"The model does not run on these inputs: {error}") from error
    return [
        _to_numpy(each)
        for each in pytree.tree_leaves(result)
        if torch.is_tensor(each) and each.is_floating_point()
    ]


def _inference_copy(model: nn.Module) -> nn.Module:
    """A copy for inference, sharing the weights. Observers are off, so that its scales stay put."""
    weights = [*model.parameters(), *(buffer for buffer in model.buffers() if buffer.dim() > 1)]
    frozen = copy.deepcopy(model, {id(weight): weight for weight in weights}).eval()
    for module in frozen.modules():
        is_dynamic = getattr(getattr(module, "activation_post_process", None), "is_dynamic", False)
        if hasattr(module, "disable_observer") and not is_dynamic:
            module.disable_observer()  # type: ignore[operator]
    return frozen


def _as_graph(model: nn.Module | ExportedProgram, batch: Batch) -> fx.GraphModule:
    if not isinstance(model, ExportedProgram):
        module = model if isinstance(model, fx.GraphModule) else _inference_copy(model)
        model = export_model(module, *_tensors(batch))
    return model.module()


def _is_layer(module: nn.Module) -> bool:
    kinds = (nn.Linear, Convolution, nn.Embedding, QuantizedLayer)
    return isinstance(module, kinds) or is_transposed_linear(module)


def _match_modules(float_model: nn.Module, quantized: nn.Module) -> tuple[dict[Layer, str], list[str]]:
    partners = dict(quantized.named_modules(remove_duplicate=False))
    paths: dict[Layer, str] = {}
    notes = []
    for path, module in float_model.named_modules():
        partner = partners.get(path)
        is_fused = [isinstance(each, FusedModule) for each in (module, partner)]
        if is_fused == [False, True]:
            raise UsageError(
                f"`{path}` is fused in the quantized model. Fuse the float model in the same way."
            )
        if not (_is_layer(module) or all(is_fused)) or path.rpartition(".")[0] in paths.values():
            continue
        if partner is None:
            notes.append(f"{path} is left out: the quantized model has no module of that name.")
        else:
            op = type(module).__name__.removeprefix("Quantized")
            paths[Layer(path or op, op)] = path
    return paths, notes


def _folds(float_model: nn.Module, quantized: nn.Module) -> dict[str, Fold]:
    """By path. A model that was quantized may have become a part of another."""
    layers = {
        path: each for path, each in float_model.named_modules(remove_duplicate=False) if _is_layer(each)
    }
    axes = {path: -1 - len(getattr(each, "kernel_size", ())) for path, each in layers.items()}
    folds: dict[str, Fold] = {}
    for path, module in quantized.named_modules():
        folds |= read_folds(vars(module).get(FOLDS), axes, path)
    return folds


class TorchPair(Pair):
    """If either model is a graph, both are exported with the shapes of `batch`. Neither is changed."""

    def __init__(
        self, float_model: nn.Module | ExportedProgram, quantized: nn.Module | ExportedProgram, batch: Batch
    ) -> None:
        self._float: nn.Module
        self._quantized: nn.Module
        graphs = (ExportedProgram, fx.GraphModule)
        if isinstance(float_model, graphs) or isinstance(quantized, graphs):
            self._float, self._quantized = _as_graph(float_model, batch), _as_graph(quantized, batch)
            self._paths, self.notes = outline_layers(self._float, self._quantized)
            folds = {}
            if any("narrow_weight." in name for name in self._quantized.state_dict()):
                self.notes.insert(0, _FOLDS_UNUSED)
        else:
            self._float, self._quantized = _inference_copy(float_model), _inference_copy(quantized)
            self._paths, self.notes = _match_modules(self._float, self._quantized)
            folds = _folds(self._float, self._quantized)
        self.folds = {layer: folds.get(path, Fold()) for layer, path in self._paths.items()}

    def _trace(self, model: nn.Module, batch: Batch, keep_inputs: bool) -> Trace:
        calls: dict[Layer, list[Call]] = {}

        def record(layer: Layer, _: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
            inputs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs)) if keep_inputs else ()
            calls.setdefault(layer, []).append(Call(inputs, _to_numpy(output)))

        hooks = {path: functools.partial(record, layer) for layer, path in self._paths.items()}
        return Trace(_run(model, batch, hooks), calls)

    def trace(self, batch: Batch) -> tuple[Trace, Trace]:
        exact = self._trace(self._float, batch, keep_inputs=True)
        return exact, self._trace(self._quantized, batch, keep_inputs=False)

    def perturb(self, batch: Batch, layer: Layer, errors: Sequence[Array]) -> list[Array]:
        remaining = iter(errors)

        def add_error(_: nn.Module, _args: Any, _kwargs: Any, output: torch.Tensor) -> torch.Tensor:
            return output + torch.from_numpy(next(remaining)).to(output.dtype)

        return _run(self._float, batch, {self._paths[layer]: add_error})

    def _arguments(self, layer: Layer, call: Call) -> Any:
        """The `args` and `kwargs` of the quantized layer."""
        fold = self.folds[layer]

        def rescaled(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(fold.input(_to_numpy(x))).to(x.dtype) if fold.inputs else x

        return pytree.tree_map_only(torch.Tensor, rescaled, call.inputs)

    def simulate(self, layer: Layer, call: Call) -> Simulation:
        args, kwargs = self._arguments(layer, call)
        with torch.no_grad(), QuantizerWatch(pytree.tree_leaves((args, kwargs))) as watch:
            try:
                output = self._quantized.get_submodule(self._paths[layer])(*args, **kwargs)
            except (RuntimeError, TypeError) as error:
                raise UsageError(
                    f"The quantized `{layer.name}` does not take the float one's inputs: {error}"
                ) from error
        return Simulation(_to_numpy(output), watch.clipped, watch.step_of(output))

    def run_compiled(self, layer: Layer, call: Call) -> Array:
        args, kwargs = self._arguments(layer, call)
        module = self._quantized.get_submodule(self._paths[layer])
        output = compile(module, args, kwargs, cache=False)(*args, **kwargs)
        # Its own dtype says how closely it can agree with the simulation.
        return _to_numpy(output).astype(numpy_dtype(str(output.dtype).removeprefix("torch.")))
