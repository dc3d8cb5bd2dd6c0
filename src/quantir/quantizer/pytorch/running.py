"""Run the float model on calibration data, reading each weight when an op first needs it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from quantir.errors import Error, InputError
from quantir.frontend.huggingface.tensors import FileTensor, LazyTensor, read, row_chunks
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration
from quantir.quantizer.job import Job, release_memory
from quantir.quantizer.layers import Feed
from quantir.quantizer.pytorch.source import Source, key_of
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.statistics import Observer
from quantir.torch_internals import DisableTorchFunction, pytree, without_dispatch

# Properties and methods that look at no element.
_METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_meta", "is_nested", "layout"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "__len__"}
# A run that is to forget weights does so when it holds this many bytes of them.
_REMEMBERED_BYTES = 16 << 20


class Stop(BaseException):
    """Ends a call of the model once the part of interest has run. No `except Exception` catches it."""


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes no memory, and spoils whatever is computed from it."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype).expand(tuple(shape))


@contextlib.contextmanager
def wrapping(labels: Mapping[nn.Module, Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each module's `forward` becomes `wrapper(its label, the real one, *args, **kwargs)`."""
    originals = {module: module.forward for module in labels}
    try:
        for module, label in labels.items():  # `nn.Module.__setattr__` is slow, and this runs for each batch.
            vars(module)["forward"] = functools.partial(wrapper, label, originals[module])
        yield
    finally:
        for module, original in originals.items():
            vars(module)["forward"] = original


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class Runner(TorchFunctionMode):
    """Calls the model in float32. Its parameters are placeholders until an op reads them.

    Watching ops, and not modules, also catches a weight that is used from outside its own module.
    """

    def __init__(self, source: Source, is_frugal: bool) -> None:
        super().__init__()
        self.source, self.model, self.head = source, source.model, source.head
        self._is_frugal, self._forgets = is_frugal, False
        self.on_read: Callable[[torch.Tensor], None] = lambda _tensor: None
        self.on_result: Callable[[str, Sequence[Any], Any], None] = lambda _op, _operands, _result: None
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

    def run(self, batch: Batch, finish: Callable[[Any], None] = lambda _result: None) -> None:
        """`finish` gets the model's result, or if it has a head that layer's input. A head does not run."""

        def stop(_module: nn.Module, args: tuple[Any, ...]) -> None:
            finish(args[0])
            raise Stop

        args, kwargs = batch.tensors()
        if self._needs_decoder_input and "input_ids" in kwargs and "labels" not in kwargs:
            kwargs.setdefault("decoder_input_ids", kwargs["input_ids"])
        try:
            with self, contextlib.suppress(Stop), contextlib.ExitStack() as hooks:
                if self.head is not None:
                    hooks.enter_context(self.head.register_forward_pre_hook(stop))
                finish(self.model(*args, **self._defaults | kwargs))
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
        for key in list(self._loaded):
            self._unload(key)
        release_memory()

    def _unload(self, key: int) -> None:
        if (parameter := self._loaded.pop(key, None)) is not None:
            with DisableTorchFunction(), without_dispatch():
                parameter.data = placeholder(parameter.shape, parameter.dtype)

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """If the runner is frugal, it holds only the latest weights, and none afterwards."""
        self._forgets = self._is_frugal
        try:
            yield
        finally:
            if self._forgets:
                self.unload()
            self._forgets = False

    @contextlib.contextmanager
    def substituting(self, tensors: Mapping[str, LazyTensor]) -> Iterator[None]:
        """Give these parameters other values."""

        def assign(key: int, tensor: LazyTensor) -> None:
            self._unload(key)
            self._stored[key] = tensor

        with contextlib.ExitStack() as restoring:
            for name, tensor in tensors.items():
                key = id(self.model.get_parameter(name))
                restoring.callback(assign, key, self._stored[key])
                assign(key, tensor)
            yield

    def stored(self, parameter: torch.Tensor) -> LazyTensor:
        return self._stored[id(parameter)]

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
        if self._forgets and sum(each.nbytes for each in self._loaded.values()) > _REMEMBERED_BYTES:
            self.unload()
        for leaf in (leaves := pytree.tree_leaves((args, kwargs))):
            if id(leaf) in self._stored and id(leaf) not in self._loaded:
                with without_dispatch():
                    leaf.data = _load(self._stored[id(leaf)], leaf.dtype)
                self._loaded[id(leaf)] = leaf
            elif isinstance(leaf, torch.Tensor):
                self.on_read(leaf)
        self.on_result(name, leaves, result := func(*args, **kwargs))
        return result

    @contextlib.contextmanager
    def observing(
        self, layers: Iterable[str], observe: Callable[[str, torch.Tensor], None]
    ) -> Iterator[None]:
        def hook(name: str, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            with DisableTorchFunction():
                observe(name, args[0] if args else next(iter(kwargs.values())))

        with contextlib.ExitStack() as hooks:
            for name in layers:
                module, bound = self.model.get_submodule(name), functools.partial(hook, name)
                hooks.enter_context(module.register_forward_pre_hook(bound, with_kwargs=True))
            yield


def _load(stored: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy. One from a file is widened in parts, so that it is never in memory twice."""
    if not isinstance(stored, FileTensor) or len(stored.shape) < 2:
        return read(stored).to(dtype, copy=True)
    tensor, start = torch.empty(stored.shape, dtype=dtype), 0
    for rows in row_chunks(stored):
        tensor[start : (start := start + len(rows))] = rows
    return tensor


def _gather(table: LazyTensor, indices: torch.Tensor) -> torch.Tensor:
    """An embedding that reads only the rows it needs. The table is often a model's largest tensor."""
    rows, positions = torch.unique(indices, return_inverse=True)
    if len(rows) and not 0 <= rows[0] <= rows[-1] < table.shape[0]:
        raise IndexError(f"indices from {rows[0]} to {rows[-1]} do not fit a table of {table.shape[0]} rows")
    return F.embedding(positions, torch.cat([table[0:0], *(table[i : i + 1] for i in rows.tolist())]).float())


def calibrate_whole(
    runner: Runner, feeds: Sequence[Feed], batches: Sequence[Batch], recipe: Recipe, job: Job
) -> Calibration:
    """Run each batch through the whole model, whose weights stay in memory."""
    observer = Observer(feeds, recipe, len(batches))
    for position, batch in enumerate(batches):
        with runner.observing(observer.feeds, observer.observe):
            runner.run(batch)
        job.progress(f"Calibrated on batch {position + 1} of {len(batches)}")
    runner.unload()
    yield observer.statistics
