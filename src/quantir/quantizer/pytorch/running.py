"""Run the float model on calibration data, reading each weight when an op first needs it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from quantir.errors import Error, InputError
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration, Layer, release_memory
from quantir.quantizer.job import Job
from quantir.quantizer.pytorch.source import Source, key_of
from quantir.quantizer.statistics import Observer
from quantir.torch_internals import DisableTorchFunction, pytree

# Properties and methods that look at no element.
_METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_meta", "is_nested", "layout"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "__len__"}


class Stop(BaseException):
    """Ends a call of the model once the part of interest has run. No `except Exception` catches it."""


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes no memory, and spoils whatever is computed from it."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype).expand(tuple(shape))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class Runner(TorchFunctionMode):
    """Calls the model in float32. Its parameters are placeholders until an op reads them.

    Watching ops, and not modules, also catches a weight that is used from outside its own module.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.model = source.model
        self.on_read: Callable[[torch.Tensor], None] = lambda _tensor: None
        self._stored: dict[int, LazyTensor] = {}
        self._loaded: dict[int, torch.Tensor] = {}
        for name, module in self.model.named_modules():
            for key, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                stored = source.tensors[key_of(name, key)]
                parameter = nn.Parameter(
                    placeholder(stored.shape, _widened(stored.dtype)), requires_grad=False
                )
                setattr(module, key, parameter)
                self._stored[id(parameter)] = stored
            for key, buffer in list(module.named_buffers(recurse=False)):
                value = read(source.tensors.get(key_of(name, key), buffer))
                setattr(module, key, value.to(_widened(buffer.dtype), copy=True))

        self._defaults: dict[str, Any] = {}
        self._needs_decoder_input = bool(source.config.get("is_encoder_decoder"))
        if source.config and "use_cache" in inspect.signature(self.model.forward).parameters:
            self._defaults["use_cache"] = False
        if source.head is not None:
            source.head.register_forward_pre_hook(_stop)

    def run(self, batch: Batch) -> None:
        args, kwargs = batch.tensors()
        if self._needs_decoder_input and "input_ids" in kwargs and "labels" not in kwargs:
            kwargs.setdefault("decoder_input_ids", kwargs["input_ids"])
        try:
            with self, contextlib.suppress(Stop):
                self.model(*args, **self._defaults | kwargs)
        except (Error, OSError, MemoryError):
            raise
        except Exception as error:
            described = pytree.tree_map_only(
                torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs)
            )
            raise InputError(
                f"The model fails on a calibration batch with the arguments {described[0]} and the keywords "
                f"{described[1]}: {type(error).__name__}: {error}"
            ) from error

    def unload(self) -> None:
        with DisableTorchFunction():
            while self._loaded:
                _, parameter = self._loaded.popitem()
                parameter.data = placeholder(parameter.shape, parameter.dtype)
        release_memory()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA:
            return func(*args, **kwargs)
        if func is F.embedding and id(args[1]) in self._stored and kwargs.get("max_norm") is None:
            self.on_read(args[0])
            return _gather(self._stored[id(args[1])], args[0])
        for leaf in pytree.tree_leaves((args, kwargs)):
            if id(leaf) in self._stored and id(leaf) not in self._loaded:
                leaf.data = read(self._stored[id(leaf)]).to(leaf.dtype, copy=True)
                self._loaded[id(leaf)] = leaf
            elif isinstance(leaf, torch.Tensor):
                self.on_read(leaf)
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def observing(
        self, layers: Iterable[Layer], observe: Callable[[str, torch.Tensor], None]
    ) -> Iterator[None]:
        def hook(name: str, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            with DisableTorchFunction():
                observe(name, args[0] if args else next(iter(kwargs.values())))

        with contextlib.ExitStack() as hooks:
            for layer in layers:
                module, bound = self.model.get_submodule(layer.name), functools.partial(hook, layer.name)
                hooks.enter_context(module.register_forward_pre_hook(bound, with_kwargs=True))
            yield


def _stop(_module: nn.Module, _args: Any) -> None:
    raise Stop


def _gather(table: LazyTensor, indices: torch.Tensor) -> torch.Tensor:
    """An embedding that reads only the rows it needs. The table is often a model's largest tensor."""
    rows, positions = torch.unique(indices, return_inverse=True)
    if len(rows) and not 0 <= rows[0] <= rows[-1] < table.shape[0]:
        raise IndexError(f"indices from {rows[0]} to {rows[-1]} do not fit a table of {table.shape[0]} rows")
    return F.embedding(positions, torch.cat([table[0:0], *(table[i : i + 1] for i in rows.tolist())]).float())


def calibrate_whole(
    runner: Runner, layers: Sequence[Layer], batches: Sequence[Batch], with_gram: bool, job: Job
) -> Calibration:
    """Run each batch through the whole model, whose weights stay in memory."""
    observer = Observer(with_gram)
    with runner.observing(layers, observer.observe):
        for index, batch in enumerate(batches):
            runner.run(batch)
            job.progress(f"Calibrated on batch {index + 1} of {len(batches)}")
    runner.unload()
    yield observer.statistics
