"""Running the compiler on a model: to the IR of a stage, to a program, or to its code as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from torch_mlir import ir

from quantir import extras, pipeline
from quantir.api.choices import STAGES, check_choice
from quantir.api.sources import open_source
from quantir.frontend.dimensions import Dims
from quantir.frontend.imported import Imported
from quantir.frontend.mlir.signatures import in_32_bits, record_signature
from quantir.ir.reproducer import reproducible
from quantir.passes.options import PipelineOptions
from quantir.runtime.backends import BACKENDS, CodegenOptions, find_backend
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature


def build(
    imported: Imported, codegen: CodegenOptions, progress: Callable[[str], object], **settings: bool
) -> tuple[Program, Signature]:
    """Take an imported model through the passes and the back end. `settings` are `PipelineOptions`."""
    name, backend = codegen.backend, find_backend(codegen.backend)
    progress("optimizing")
    module, signature = _lowered(imported, backend.stage, PipelineOptions(backend=name, **settings))
    progress("generating code")
    flags = f"--backend={name}", f"--target={codegen.target}"
    with reproducible(module, f"The {name} back end", *flags, owner=BACKENDS.owner(name)):
        return backend.compile(module, signature, codegen), signature


def _lowered(imported: Imported, to: str, options: PipelineOptions) -> tuple[ir.Module, Signature]:
    module = pipeline.lower(imported, to, options)
    return module, in_32_bits(imported.signature) if to == "tosa" else imported.signature


def build_entry_points(entry_points: Iterable[Imported], codegen: CodegenOptions) -> Program:
    """One CPU program, whose entry points have the names in their signatures and share equal weights."""
    cpu = extras.require("quantir.backends.cpu")
    with closing(cpu.ProgramBuilder(cpu.CpuOptions.of(codegen))) as builder:
        for imported in entry_points:
            module = pipeline.lower(imported, "linalg", PipelineOptions())
            with reproducible(module, "The cpu back end", "--backend=cpu", f"--target={codegen.target}"):
                builder.add(module, imported.signature)
        program: Program = builder.finish()
    return program


def lower(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    to: str = "linalg",
    dynamic_shapes: Any = None,
    dims: Dims | None = None,
    precompute_scales: bool = True,
    fixed_point: bool = False,
    backend: str = "cpu",
) -> ir.Module:
    """The model as an MLIR module, which `str()` prints and `compile` takes. The rest is as for `compile`.

    Args:
        to: "imported" is the frontend's translation, "optimized" follows the quantization passes, and
            "linalg" is what the back ends get, in upstream dialects only. "named-linalg" has linalg's named
            quantized ops for its integer contractions. "tosa" is integer-only, and implies `fixed_point`.
        backend: Chooses the passes of plug-ins that are for one back end.
    """
    check_choice("to", to, STAGES)
    options = PipelineOptions(precompute_scales, fixed_point, find_backend(backend).name)
    imported = open_source(model, args, kwargs, dynamic_shapes, dims).import_model()
    module, signature = _lowered(imported, to, options)
    record_signature(module, signature)
    return module


def emit(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    form: str = "assembly",
    dims: Dims | None = None,
    backend: str = "cpu",
    threads: int | None = None,
    target: str | None = None,
    precompute_scales: bool = True,
    fixed_point: bool = False,
) -> str:
    """The code that `compile` generates, as text in one of the forms that the back end prints."""
    generator = find_backend(backend)
    codegen = generator.options(target, threads)
    printer = generator.emitter(form)
    imported = open_source(model, args, kwargs, None, dims).import_model()
    options = PipelineOptions(precompute_scales, fixed_point, backend)
    return printer(*_lowered(imported, generator.stage, options), codegen)
