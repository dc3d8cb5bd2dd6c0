"""The interface of `onnxruntime.InferenceSession`, over code that Quantir compiled."""

from __future__ import annotations

import copy
import functools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from quantir import extras
from quantir.api.compiled import Compiled
from quantir.api.session import interop
from quantir.api.session.binding import IOBinding
from quantir.api.session.description import Description, ModelMetadata, NodeArg
from quantir.api.session.feeds import Arrays, read_feed
from quantir.api.session.saved import SavedModel, save_described
from quantir.errors import Error, InputError, UnsupportedError, UsageError
from quantir.runtime import archive
from quantir.runtime.threads import MAX_THREADS

logger = logging.getLogger(__name__)

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

_CPU = "CPUExecutionProvider"
_WITHOUT_A_DEVICE = {_CPU, "AzureExecutionProvider"}  # Some clients ask for the first that is available.
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ORT_FORMAT = b"ORTM"  # A FlatBuffer's identifier, which follows an offset of four bytes.


class Model(Protocol):
    @property
    def description(self) -> Description: ...

    @property
    def compiled(self) -> Compiled | None:
        """The program for the shapes that the model declares, if one covers them."""

    @property
    def sources(self) -> tuple[Path, ...]:
        """The files that saving must not replace."""

    def run(self, arrays: Arrays) -> Sequence[NDArray[Any]]: ...


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`. It is safe to call from several threads at once.

    Args:
        path_or_bytes: An ONNX model's file or its bytes, or a saved .quantir file.
        sess_options: ONNX Runtime's `SessionOptions`, or any object with some of its attributes.
            `intra_op_num_threads` sets the threads, and `enable_profiling` records each call's time.
        providers: Accepted with their `provider_options`. The model runs on the CPU in any case.
        cache: Whether to use the disk cache, or a folder to keep it in.
        kwargs: ONNX Runtime's other options, which have no effect.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        cache: bool | str | os.PathLike[str] = True,
        **kwargs: Any,
    ) -> None:
        if isinstance(sess_options, str | list | tuple | Mapping):
            raise TypeError(f"`sess_options` must be a `SessionOptions` or None, not {sess_options!r}.")
        # These three are private in ONNX Runtime too, but its clients read them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = interop.default_options() if sess_options is None else sess_options

        self.set_providers(providers, provider_options)
        self._started_ns = time.time_ns() if getattr(sess_options, "enable_profiling", False) else 0
        self._events: list[dict[str, Any]] | None = [] if self._started_ns else None
        source = _checked_source(path_or_bytes)
        try:
            self._model = _open_model(source, sess_options, cache)
        except Error as error:
            interop.catchable(error)
            raise
        self._inputs = {port.name: port for port in self._model.description.inputs}
        self._outputs = {port.name: at for at, port in enumerate(self._model.description.outputs)}

    def get_inputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._inputs.values() if not port.initializer]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._inputs.values() if port.initializer]

    def get_outputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._model.description.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._model.description.metadata)

    def get_session_options(self) -> Any:
        return self._sess_options

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[NDArray[Any]]:
        """The outputs of these names, or all if there are none. Every output is computed in either case."""
        started_ns = time.time_ns() if self._started_ns else 0
        try:
            wanted = self._positions(output_names) if output_names else None
            if run_options is not None and getattr(run_options, "terminate", False):
                raise InputError("The call was not started, because its run options have `terminate` set.")
            outputs = self._model.run(read_feed(self._inputs, input_feed))
        except Error as error:
            interop.catchable(error)
            raise
        if (events := self._events) is not None:
            events.append(_trace_event(started_ns - self._started_ns, time.time_ns() - started_ns))
        return list(outputs) if wanted is None else [outputs[at] for at in wanted]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return list(map(interop.ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[NDArray[Any]], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error_message)`."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error)
            try:
                callback(outputs, user_data, problem)
            except Exception:
                logger.exception("The callback of `run_async` failed.")

        self._workers.submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding.session is not self:
            raise UsageError(
                "The binding must come from this session's `io_binding()`. For a client that constructs "
                "its own, set `onnxruntime.IOBinding = quantir.api.session.IOBinding`."
            )
        try:
            iobinding.call(functools.partial(self.run, run_options=run_options))
        except Error as error:
            interop.catchable(error)
            raise

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        listed = [providers] if isinstance(providers, str) else providers or ()
        names = [each[0] if isinstance(each, tuple | list) else each for each in listed]
        if names and _WITHOUT_A_DEVICE.isdisjoint(names):
            logger.warning("The session was asked for %s, and runs on the CPU.", providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self._started_ns

    def end_profiling(self) -> str:
        """Write the calls' times in Chrome's trace format, and return the file's name if there is one."""
        events, self._events = self._events, None
        if events is None:
            return ""
        prefix = getattr(self._sess_options, "profile_file_prefix", "onnxruntime_profile_")
        name = f"{prefix}_{self._started_ns}.json"
        Path(name).write_text(json.dumps(events))
        return name

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .quantir file that keeps the model's metadata and the names of its dimensions."""
        if (compiled := self._model.compiled) is None:
            raise UnsupportedError(
                "No one program covers the shapes that the model declares. "
                "Use `quantir.compile` with example inputs, and save that."
            )
        save_described(compiled, self._model.description, path, self._model.sources)

    @property
    def _sess(self) -> Any:
        """For `onnxruntime.IOBinding(session)`, which Optimum constructs even if it never binds anything."""
        return interop.empty_native_session()

    @functools.cached_property
    def _workers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(thread_name_prefix="quantir-session")

    def _positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise InputError(f"`output_names` must be a list of names or None, not {names!r}.")
        if unknown := [name for name in names if name not in self._outputs]:
            raise InputError(
                f"The model has no output `{unknown[0]}`. Its outputs are {list(self._outputs)}."
            )
        return [self._outputs[name] for name in names]


def _checked_source(model: object) -> Path | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"A session takes the path or the bytes of a model, not a {type(model).__name__}.")
    if not os.path.isfile(model) or not os.access(model, os.R_OK):
        error = UsageError(f"{os.fspath(model)} is not a file that can be read.")
        raise interop.catchable(error, "NoSuchFile")
    return Path(model).absolute()


def _open_model(source: Path | bytes, options: Any, cache: bool | str | os.PathLike[str]) -> Model:
    threads = min(max(getattr(options, "intra_op_num_threads", 0), 0), MAX_THREADS) or None
    if isinstance(source, Path) and source.suffix == ".quantir":
        return SavedModel(source, threads)
    if (head := _head(source)) == archive.MAGIC:
        # Clients take an ONNX file for plain data, and download it from anywhere.
        raise UnsupportedError(
            "This is a saved Quantir model, which holds native code. "
            "A session opens one only from a path that ends in .quantir."
        )
    if head[4:] == _ORT_FORMAT:
        raise UnsupportedError("The model is in ONNX Runtime's own .ort format. Give its .onnx file.")
    folder = interop.config_entry(options, _DATA_FOLDER)
    variants = extras.require("quantir.api.session.variants")  # It needs the compiler.
    model: Model = variants.OnnxModel(source, Path(folder).absolute() if folder else None, threads, cache)
    return model


def _head(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source[:8]
    with source.open("rb") as file:
        return file.read(8)


def _trace_event(start_ns: int, duration_ns: int) -> dict[str, Any]:
    times = {"ts": start_ns // 1000, "dur": duration_ns // 1000}
    place = {"pid": os.getpid(), "tid": threading.get_native_id()}
    return {"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **place}
