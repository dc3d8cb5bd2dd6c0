"""From whatever the user hands over to an `ExportedProgram`."""

from __future__ import annotations

import logging
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import torch
from torch.export import Dim, ExportedProgram

from quantir import extras
from quantir.errors import Error, InvalidModelError, UnsupportedError, UsageError
from quantir.frontend.torch import attributes, autocast, storage
from quantir.frontend.torch.fixed_branches import FixedBranches
from quantir.frontend.torch.freezing import frozen_copy
from quantir.frontend.torch.locations import raised_at
from quantir.frontend.torch.meta_kernels import register_missing_shape_functions
from quantir.frontend.torch.respelling import Respelling
from quantir.frontend.torch.rules import RULES
from quantir.frontend.torch.schemas import updates_statistics
from quantir.frontend.torch.subclasses import Interception, replace_subclasses
from quantir.torch_internals import (
    compile_lock,
    pytree,
    register_quantized_decomposed_ops,
    unwrap_compiled,
    visit_dynamic_shapes,
)

_LONGEST_REASON = 2000
"""PyTorch lists every guard that a dynamic size breaks, which can fill hundreds of lines."""

logger = logging.getLogger(__name__)

register_quantized_decomposed_ops()


@contextmanager
def exclusively() -> Iterator[None]:
    """One thread at a time, and without warnings about PyTorch's internals.

    Tracing patches `nn.Module` and sets flags for the whole process. So does TorchDynamo, whose lock this is.
    """
    with compile_lock(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, message=".*LeafSpec")
        yield


@exclusively()
def export_model(
    model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> ExportedProgram:
    """Export a module. A program, or the path of one, is taken as it is unless it is given new shapes."""
    given = tuple(args), dict(kwargs or {})
    args, kwargs = _examples(given)
    if is_file := isinstance(model, str | os.PathLike):
        RULES.load()  # A plug-in may define ops that the file uses.
        model = _load(model)
    if isinstance(model, ExportedProgram):
        specialize = is_file and (args or kwargs) and model.range_constraints
        if not specialize and dynamic_shapes is None:
            return model
        if not args and not kwargs:
            raise UsageError("`dynamic_shapes` needs example inputs. Without it, the program's own are kept.")
        model = model.module()
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"The model is a {type(model).__name__}, not a torch.nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError(
            "torch.export does not take TorchScript. Pass the module that it was made from."
        )
    model = unwrap_compiled(model)
    stand_in = frozen_copy(model)
    interception = Interception() if replace_subclasses(stand_in) else nullcontext()
    _warn_of_training_mode(model)
    register_missing_shape_functions()
    try:
        program = _export_with_state(stand_in, args, kwargs, dynamic_shapes, interception)
    except Error:
        raise
    except Exception as error:
        raise _explain(error, model, has_examples=bool(args or kwargs)) from error
    storage.check_examples(program, pytree.tree_leaves(given))
    return program


def _warn_of_training_mode(model: torch.nn.Module) -> None:
    """It compiles, but is seldom meant."""
    kinds = (torch.nn.Dropout, torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
    active = (
        name or type(module).__name__
        for name, module in model.named_modules()
        if isinstance(module, kinds)
        and module.training
        and getattr(module, "p", True)
        and not isinstance(module, torch.ao.nn.quantized.Dropout)  # It drops nothing.
    )
    if name := next(active, None):
        logger.warning(
            "`%s` is in training mode, and is compiled so. For inference, call `model.eval()`.", name
        )


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """The program with no in-place ops, tensor subclasses or autocast regions. This traces it again."""
    norm = torch.ops.aten.instance_norm.default  # Kept whole, it would hide its writes.
    nodes = program.graph.find_nodes(op="call_function", target=norm)
    writes = any(updates_statistics(norm, node.args, node.kwargs) for node in nodes)
    table: Any = {norm: torch.export.default_decompositions()[norm]} if writes else {}
    try:
        with autocast.reaching_into_composites(program, kept=RULES):
            return program.run_decompositions(table)
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot turn the model into a pure function: {error}") from error


def _examples(values: Any) -> Any:
    """Copies, since export takes a tensor that is passed twice for one input, and relies on strides."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            raise UnsupportedError("An example input is a sparse tensor. Pass its `to_dense()`.")
        if tensor.is_quantized:
            raise UnsupportedError(
                f"An example input is a {tensor.dtype} tensor. Pass floats, and quantize them in the model."
            )
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    return pytree.tree_map_only(torch.Tensor, copy, values)


def _export_with_state(model: torch.nn.Module, *call: Any) -> ExportedProgram:
    """A model that turns out to update plain attributes is traced again, with buffers for them."""
    assigned: set[str] = set()
    with attributes.noting_assignments(assigned):
        program = _export(model, *call)
        if attributes.register_updated(model, program, assigned):
            program = _export(model, *call)
    attributes.keep_old_tensors(program)
    return program


def _export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    interception: Any,
) -> ExportedProgram:
    with torch.no_grad(), FixedBranches(model) as branches, Respelling(), interception:
        if isinstance(dynamic_shapes, dict | tuple | list):
            args, kwargs = _at_least_two(model, args, kwargs, dynamic_shapes)
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    branches.check(program)
    return program


def _at_least_two(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """Export fixes an axis whose example has size 0 or 1, so grow those that must be dynamic."""
    grown: dict[int, torch.Tensor] = {}

    def grow(example: Any, dims: Any) -> None:
        if isinstance(example, torch.Tensor) and isinstance(dims, dict | tuple | list):
            marks = dims if isinstance(dims, dict) else dict(enumerate(dims))
            shape = [max(n, 2) if _must_vary(marks.get(axis)) else n for axis, n in enumerate(example.shape)]
            if shape != list(example.shape):
                grown[id(example)] = example.new_zeros(shape)

    visit_dynamic_shapes(grow, model, args, kwargs, dynamic_shapes)
    return pytree.tree_map_only(torch.Tensor, lambda example: grown.get(id(example), example), (args, kwargs))


def _must_vary(mark: Any) -> bool:
    return type(mark) is Dim or getattr(mark, "type", None) == Dim.DYNAMIC.type


def _load(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            if _names_torchao(file):
                extras.require("torchao.quantization")
            return torch.export.load(file)
    except Error:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise InvalidModelError(
            f"{path} is not a program that this PyTorch can load: {error}\n"
            "Write it with `torch.export.save`, and import first any package whose ops it uses."
        ) from error


def _names_torchao(file: BinaryIO) -> bool:
    """Whether the archive's graph needs torchao's ops, which take seconds to register."""
    with zipfile.ZipFile(file) as archive:
        graphs = [entry for entry in archive.infolist() if entry.filename.endswith(".json")]
        found = any(
            entry.file_size > 1 << 30 or b"torch.ops.torchao." in archive.read(entry) for entry in graphs
        )
    file.seek(0)
    return found


def _explain(error: Exception, model: torch.nn.Module, *, has_examples: bool) -> Error:
    text = str(error).strip()
    where = f" at {line}" if (line := raised_at(error)) else ""
    if not has_examples and isinstance(error, TypeError):
        return UsageError(f"A module needs example inputs: `quantir.compile(model, (x,))`. {text}")
    if any(word in type(error).__name__ for word in ("DataDependent", "Unbacked", "DynamicOutputShape")):
        return UnsupportedError(
            f"The model's control flow or shapes depend on the values in a tensor{where}, which torch.export "
            "cannot trace. Use `torch.where` or `torch.cond` there."
        )
    if "Cache'> in output" in text and hasattr(model, "config"):
        return UnsupportedError(
            "The model returns a key-value cache, which torch.export cannot trace. Set "
            "`model.config.use_cache = False`, or pass `use_cache=False` in `kwargs`."
        )
    if len(text) > _LONGEST_REASON:
        text = f"{text[:_LONGEST_REASON]} ..."
    return InvalidModelError(
        f"torch.export cannot trace the model with these inputs{where}. {type(error).__name__}: {text}"
    )
