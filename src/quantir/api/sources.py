"""Telling what kind of model the caller gave, and handing it to the right frontend."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantir import extras
from quantir.api.model_files import ModelFiles, is_ir_text
from quantir.errors import UsageError
from quantir.extras import is_instance
from quantir.files import gguf_shards
from quantir.frontend.checkpoint_files import locate
from quantir.frontend.dimensions import check_dims, with_fixed_sizes
from quantir.runtime import archive, tensors
from quantir.runtime.nesting import Parameters
from quantir.runtime.signature import Default
from quantir.runtime.targets import host_target

if TYPE_CHECKING:
    from quantir.frontend.imported import Imported

_FORMAT_OF_SUFFIX = {
    ".pt2": "torch",
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".pdmodel": "paddle",
    ".json": "paddle",
    ".mlir": "mlir",
    ".mlirbc": "mlir",
    ".gguf": "checkpoint",
}
_CHECKPOINT_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "gptq_model*.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ACCEPTED = (
    "Quantir takes an nn.Module, a GraphModule, an ExportedProgram, an onnx.ModelProto, MLIR as a module, "
    "text or bytecode, or the path of a .pt2, an .onnx, a .tflite, an .mlir, a .gguf, a Paddle .pdmodel or "
    ".json, a folder that holds one model, or the name of a Hugging Face checkpoint."
)


@dataclass(frozen=True)
class Source:
    """A model with its example inputs. Nothing is imported until `import_model` is first called.

    `fingerprint` identifies the model without importing it, or gives None. If it `reads_files`, it reads
    them anew in each call, and so tells whether they have changed.
    """

    import_model: Callable[[], Imported]
    fingerprint: Callable[[], str | None] = lambda: None
    reads_files: bool = False

    def digest(self) -> str:
        if fingerprint := self.fingerprint():
            return fingerprint
        imported = self.import_model()
        return f"{extras.require('quantir.ir.constants').digest(imported.module)}{imported.signature!r}"


def open_source(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, dims: Any = None) -> Source:
    """Find the model's format. A PyTorch model is exported here, and nothing is imported yet."""
    args, kwargs = _check_examples(args, kwargs)
    format_, model = _format_of(model)
    if dims is None or not (dims := check_dims(dims)):
        return _open(format_, model, args, kwargs, dynamic_shapes)
    if args or kwargs:
        raise UsageError(
            "Example inputs fix every dimension, so they cannot be combined with `dims`. "
            "For a PyTorch module, use `dynamic_shapes`."
        )
    source = _open(format_, model, (), {}, dynamic_shapes)

    @cache
    def import_model() -> Imported:
        if format_ == "onnx":
            changed: Imported = extras.require("quantir.frontend.onnx.dimensions").import_with_dims(
                model, dims
            )
            return changed
        if format_ == "tflite":
            changed = extras.require("quantir.frontend.tflite").import_tflite(model, dims=dims)
            return changed
        imported = source.import_model()
        return replace(imported, signature=with_fixed_sizes(imported.signature, dims))

    def fingerprint() -> str | None:
        return (digest := source.fingerprint()) and f"{digest}{sorted(dims.items())}"

    return Source(import_model, fingerprint, source.reads_files)


def _format_of(model: Any) -> tuple[str, Any]:
    if isinstance(model, bytes | bytearray | memoryview):
        return "mlir", bytes(model)
    if is_ir_text(model):
        return "mlir", model.encode(errors="surrogateescape")
    if isinstance(model, str | os.PathLike):
        return find_model(Path(model))
    if is_instance(model, "onnx", "ModelProto"):
        return "onnx", model
    if is_instance(model, "torch_mlir.ir", "Module"):
        return "mlir", model
    if is_instance(model, "torch.nn", "Module") or is_instance(model, "torch.export", "ExportedProgram"):
        return "torch", model
    raise UsageError(f"Cannot compile an object of type {type(model).__name__}. {_ACCEPTED}")


def _open(
    format_: str, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> Source:
    if format_ == "timm":
        timm = extras.require("quantir.frontend.timm")
        format_, model = "torch", timm.load_timm_model(model)
        if not args and not kwargs:
            args, dynamic_shapes = timm.default_call(model, dynamic_shapes)
    if format_ == "checkpoint":
        checkpoints = extras.require("quantir.frontend.huggingface.inputs")
        call = checkpoints.prepare_call(model, args, kwargs, dynamic_shapes)
        return _open_torch(call.model, args, call.kwargs, call.dynamic_shapes, call.defaults)
    if format_ == "torch":
        return _open_torch(model, args, kwargs, dynamic_shapes)
    if dynamic_shapes is not None:
        raise UsageError(
            "`dynamic_shapes` is for PyTorch models. An ONNX, TFLite, Paddle or MLIR model keeps its "
            "symbolic dimensions when it is compiled without example inputs, and `dims` changes them."
        )
    args, kwargs = tuple(map(_without_torch, args)), {name: _without_torch(v) for name, v in kwargs.items()}

    @cache
    def import_model() -> Imported:
        importer = getattr(extras.require(f"quantir.frontend.{format_}"), f"import_{format_}")
        imported: Imported = importer(model, args, kwargs)
        return imported

    examples = [*enumerate(args), *kwargs.items()]
    if not isinstance(model, Path) or not all(isinstance(value, np.ndarray) for _, value in examples):
        return Source(import_model)
    # Messages and reports name the ops of an MLIR file by its path, and PyTorch may fold its constants.
    origin = (str(model), host_target().name) if format_ == "mlir" else model.suffix.lower()
    context = repr((origin, [(key, value.shape) for key, value in examples]))
    return Source(import_model, ModelFiles(model, context, format_ == "onnx").digest, reads_files=True)


def find_model(path: Path) -> tuple[str, Path]:
    """The format of the model at `path`, and its file if `path` is the folder around it."""
    if _is_hub_name(path):
        path = locate(str(path))
    if not os.path.exists(path):
        raise UsageError(f"There is no file or folder {path}.")
    if path.is_dir():
        if _describes_timm_model(path / "config.json"):
            return "timm", path
        if (path / "config.json").is_file() and any(any(path.glob(name)) for name in _CHECKPOINT_WEIGHTS):
            return "checkpoint", path
        path = _only_model_in(path)
    if not path.is_file() or not os.access(path, os.R_OK):
        raise UsageError(f"{path} is not a file that can be read.")
    if archive.is_archive(path):
        raise UsageError(f"{path} is compiled already. Open it with `quantir.load`.")
    if path.suffix.lower() not in _FORMAT_OF_SUFFIX:
        raise UsageError(f"Cannot tell the format of {path} from its name. {_ACCEPTED}")
    return _FORMAT_OF_SUFFIX[path.suffix.lower()], path


def _is_hub_name(path: Path) -> bool:
    """Such as "timm/resnet18.a1_in1k". What looks like a mistyped path is not looked up."""
    if not _HUB_NAME.fullmatch(str(path)) or os.path.exists(path):
        return False
    is_file_name = path.suffix.lower() in (*_FORMAT_OF_SUFFIX, ".quantir")
    return not is_file_name and (path.parts[0] == "timm" or not os.path.exists(path.parent))


def _describes_timm_model(config: Path) -> bool:
    try:
        keys = json.loads(config.read_bytes()).keys() if config.is_file() else ()
    except (
        AttributeError,
        OSError,
        RecursionError,
        ValueError,
    ):  # The checkpoint's reader says what is wrong.
        return False
    return "architecture" in keys and ("pretrained_cfg" in keys or "input_size" in keys)


def _only_model_in(folder: Path) -> Path:
    files = sorted({gguf_shards(p)[0] for p in folder.iterdir() if p.suffix.lower() in _FORMAT_OF_SUFFIX})
    # Conversions for other runtimes often lie beside a model. They count only if no other model does.
    others = [p for p in files if p.suffix.lower() not in (".tflite", ".gguf")]
    if any(p.suffix.lower() != ".json" or p.with_suffix(".pdiparams").exists() for p in others):
        files = others
    # JSON and IR lie beside many models. They count only if alone, or as a Paddle program with parameters.
    models = [p for p in files if p.suffix.lower() != ".json" or p.with_suffix(".pdiparams").exists()]
    models = [p for p in models if _FORMAT_OF_SUFFIX[p.suffix.lower()] != "mlir"]
    if not models and len(files) == 1:
        return files[0]
    if not models:
        raise UsageError(f"The folder {folder} holds no model. {_ACCEPTED}")
    if len(models) > 1:
        raise UsageError(
            f"The folder {folder} holds several models. Name one: {', '.join(p.name for p in models)}."
        )
    return models[0]


def _check_examples(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, np.ndarray) or tensors.is_torch(args):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise UsageError(
            f"`args` is a {type(args).__name__}. Give examples as a tuple in `args`, or by name in `kwargs`."
        )
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"`kwargs` is a {type(kwargs).__name__}. It must map input names to examples.")
    return tuple(args or ()), dict(kwargs or {})


def _without_torch(value: Any) -> Any:
    return tensors.to_numpy(value) if tensors.is_torch(value) else value


def _open_torch(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    defaults: tuple[Default, ...] = (),
) -> Source:
    from quantir.api.fingerprint import fingerprint_program
    from quantir.frontend.torch import export_model, import_program
    from quantir.torch_internals import pytree

    args, kwargs = pytree.tree_map_only(np.ndarray, lambda a: tensors.to_torch(a.copy()), (args, kwargs))
    program = export_model(model, args, kwargs, dynamic_shapes)
    call = program.module_call_graph[0].signature
    count = call.in_spec.child(0).num_children if call else 0
    later = _positional_parameters(model)[count:]

    @cache
    def import_model() -> Imported:
        """Export forgets the positions of examples given by name, and a call may still use them."""
        imported = import_program(program)
        exported = Parameters(imported.signature).names[:count]
        signature = replace(imported.signature, positional=(*exported, *later), defaults=defaults)
        return replace(imported, signature=signature)

    return Source(import_model, partial(fingerprint_program, program, (later, defaults)))


def _positional_parameters(model: Any) -> tuple[str, ...]:
    if not is_instance(model, "torch.nn", "Module"):
        return ()
    from quantir.torch_internals import unwrap_compiled

    try:
        parameters = inspect.signature(unwrap_compiled(model).forward).parameters.values()
    except ValueError:  # `forward` is a builtin.
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
