"""An ONNX model, compiled in as many variants as its calls need.

ONNX Runtime learns shapes anew in each call, and so takes calls that no single symbolic program covers. A
call runs the first of these that can take it:

1. The model as it is declared, which is compiled when the session opens.
2. A symbolic variant. It has the call's ranks, takes the inputs that the call gives, and has a symbol for
   each size that the call gives to one name.
3. The variant for exactly the call's sizes.
"""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from numpy.typing import NDArray

from quantir import extras
from quantir.api.cache import Cache, cache_key, find_or_build
from quantir.api.collecting import collecting_seldom
from quantir.api.compiled import Compiled
from quantir.api.digests import digest_of, file_digest
from quantir.api.model_files import external_data, paths_among
from quantir.api.session.description import Description, Port
from quantir.api.session.feeds import Arrays, check_shape
from quantir.errors import InputError, InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.dimensions import TRY_FIXED_SIZES
from quantir.runtime.backends import find_backend
from quantir.runtime.program import Program
from quantir.runtime.signature import Dim, Signature

logger = logging.getLogger(__name__)

Variant: TypeAlias = tuple[tuple[str, tuple[Dim, ...]], ...]
"""The name and shape of each input that a program takes, in the model's order."""

MOST_VARIANTS = 16
"""In memory at once, beside the declared one. Each has its own weights. The disk cache has the others."""

_MOST_SHAPES = 1024


class OnnxModel:
    """`compiled` is the declared variant, or None if the model needs more than it declares."""

    def __init__(
        self,
        source: Path | bytes,
        data_folder: Path | None,
        threads: int | None,
        cache: bool | str | os.PathLike[str],
    ) -> None:
        self.sources = paths_among(source)
        self._source, self._data_folder, self._threads = source, data_folder, threads
        self._store = Cache.open(cache)
        self._data_files = external_data(source, data_folder, checked=True)
        self._digest = self._current_digest()
        self._slots: dict[Variant, _Slot] = {}
        self._lock = threading.Lock()

        self.description = self._describe()
        ports = {port.name: port for port in self.description.inputs}
        self._variant_for = functools.lru_cache(_MOST_SHAPES)(functools.partial(_symbolic_variant, ports))
        self._declared = tuple((name, port.dims) for name, port in ports.items() if not port.initializer)
        self.compiled = self._compile_declared()
        if self.compiled:
            self.description = self.description.with_inferred_outputs(self.compiled.signature)
        elif isinstance(source, Path) and not self._data_files:
            self._source = source.read_bytes()  # The first call needs it, and the file may be gone by then.

    def run(self, arrays: Arrays) -> Sequence[NDArray[Any]]:
        exact = tuple([(name, array.shape) for name, array in arrays.items()])
        variant = self._variant_for(exact)
        if variant != exact and (compiled := self._symbolic(variant)):
            try:
                return _call(compiled, arrays)
            except InputError as error:
                # Symbolic code may assume that an axis is not empty.
                if TRY_FIXED_SIZES not in str(error) and all(array.size for array in arrays.values()):
                    raise
        return _call(self._exact(exact), arrays)

    def _symbolic(self, variant: Variant) -> Compiled | None:
        outcome = self._find(variant)
        return outcome if isinstance(outcome, Compiled) else None

    def _exact(self, variant: Variant) -> Compiled:
        if isinstance(outcome := self._find(variant), Compiled):
            return outcome
        kind, problem = outcome
        shapes = ", ".join(f"`{name}` {list(shape)}" for name, shape in variant)
        raise kind(f"The model cannot run on {shapes}: {problem}")

    def _find(self, variant: Variant) -> Compiled | _Refusal:
        if variant == self._declared and self.compiled:
            return self.compiled
        with self._lock:  # The dict is in the order of last use.
            slot = self._slots[variant] = self._slots.pop(variant, _Slot())
            if len(self._slots) > MOST_VARIANTS:
                del self._slots[next(iter(self._slots))]
        return slot.get(lambda: self._compile(variant))

    def _compile_declared(self) -> Compiled | None:
        ports = [port for port in self.description.inputs if not port.initializer]
        problem = "an input declares no rank"
        if all(port.shape is not None for port in ports):
            try:
                return self._compile(self._declared)
            except (ShapeError, UnsupportedError) as error:
                if all(isinstance(dim, int) for port in ports for dim in port.dims):
                    raise
                problem = str(error)
        _onnx_graph().check_translatable(self._read(), ports)
        logger.warning("The model will be compiled for the shapes of its calls: %s", problem)
        return None

    @collecting_seldom()
    def _compile(self, variant: Variant) -> Compiled:
        codegen = find_backend("cpu").options(None, self._threads)

        def build() -> tuple[Program, Signature]:
            logger.info("Compiling for %s", dict(variant))
            imported = _onnx_graph().import_variant(self._read(), dict(variant))
            lowering = extras.require("quantir.api.lowering")
            built: tuple[Program, Signature] = lowering.build(
                imported, replace(codegen, kernel_cache=self._store), logger.debug
            )
            self._check_unchanged()
            return built

        def key() -> str:
            return cache_key(self._digest, variant, codegen)

        return Compiled(*find_or_build(self._store, key, build, logger.debug, False), self._threads)

    def _describe(self) -> Description:
        key = cache_key(self._digest, "description")
        if self._store and (stored := self._store.get_data(key)):
            return Description.decode(stored)
        description: Description = _onnx_graph().describe(self._read().proto)
        if self._store:
            self._store.put_data(key, description.encode())
        return description

    def _read(self) -> Any:
        self._check_unchanged()
        return _onnx_graph().read_model(self._source, self._data_folder)

    def _current_digest(self) -> str:
        parts = (self._source, *self._data_files)
        return b"".join(digest_of([p]) if isinstance(p, bytes) else file_digest(p) for p in parts).hex()

    def _check_unchanged(self) -> None:
        try:
            is_unchanged = self._current_digest() == self._digest
        except OSError:
            is_unchanged = False
        if not is_unchanged:
            raise InvalidModelError(
                "The model must be compiled for this call, but its files have changed or gone since the "
                "session was opened. Keep them in place, or give the session the model's bytes."
            )


_Refusal: TypeAlias = tuple[type[InputError | UnsupportedError], str]


class _Slot:
    """One variant's program, or why it has none. Threads that need it wait for the first to compile it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outcome: Compiled | _Refusal | None = None

    def get(self, compile_: Callable[[], Compiled]) -> Compiled | _Refusal:
        with self._lock:
            try:
                self._outcome = self._outcome or compile_()
            except ShapeError as error:
                self._outcome = InputError, str(error)
            except UnsupportedError as error:
                self._outcome = UnsupportedError, str(error)
            return self._outcome


def _symbolic_variant(ports: dict[str, Port], exact: Variant) -> Variant:
    """The most general variant that takes these shapes."""
    sizes_of: dict[str, dict[int, str]] = {}

    def symbol(dim: Dim, size: int) -> Dim:
        if not isinstance(dim, str):
            return dim
        symbols = sizes_of.setdefault(dim, {})
        return symbols.setdefault(size, f"{dim}#{len(symbols)}" if symbols else dim)

    def generalized(port: Port, shape: Any) -> tuple[Dim, ...]:
        check_shape(port, shape)
        return tuple(map(symbol, port.dims, shape)) if port.shape else (None,) * len(shape)

    return tuple((name, generalized(ports[name], shape)) for name, shape in exact)


def _call(compiled: Compiled, arrays: Arrays) -> Sequence[NDArray[Any]]:
    outputs: Sequence[NDArray[Any]] = compiled(*arrays.values())
    return outputs


def _onnx_graph() -> ModuleType:
    return extras.require("quantir.api.session.onnx_graph")
