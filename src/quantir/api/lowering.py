"""Running the compiler on a model: to the IR of a stage, to a program, or to its code as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from torch_mlir import ir

from quantir import extras, pipeline
from quantir.api.choices import STAGES, check_choice
from quantir.api.sources import open_source
from quantir.errors import UsageError
from quantir.frontend.dimensions import Dims
from quantir.frontend.imported import Imported
from quantir.frontend.mlir.signatures import record_signature
from quantir.ir.reproducer import reproducible
from quantir.passes.options import PipelineOptions
from quantir.runtime.backends import CodegenOptions, find_backend
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature


def build(
    imported: Imported, codegen: CodegenOptions, precompute_scales: bool, progress: Callable[[str], object]
) -> tuple[Program, Signature]:
    """Take an imported model through the passes and the back end."""
    progress("optimizing")
    module = pipeline.lower(imported, "linalg", PipelineOptions(precompute_scales=precompute_scales))
    progress("generating code")
    name = codegen.backend
    with reproducible(module, f"The {name} back end", f"--backend={name}", f"--target={codegen.target}"):
        return find_backend(name).compile(module, imported.signature, codegen), imported.signature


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
) -> ir.Module:
    """The model as an MLIR module, which `str()` prints and `compile` takes. The rest is as for `compile`.

    Args:
        to: "imported" is the frontend's translation, "optimized" follows the quantization passes, and
            "linalg" is what the back ends get, in upstream dialects only.
    """
    check_choice("to", to, STAGES)
    imported = open_source(model, args, kwargs, dynamic_shapes, dims).import_model()
    module = pipeline.lower(imported, to, PipelineOptions(precompute_scales=precompute_scales))
    record_signature(module, imported.signature)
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
) -> str:
    """The code that `compile` generates, as text in one of the forms that the back end prints."""
    generator = find_backend(backend)
    codegen = generator.options(target, threads)
    if form not in generator.emitters:
        raise UsageError(f"The {backend} back end prints {', '.join(generator.emitters)}, and not {form}.")
    imported = open_source(model, args, kwargs, None, dims).import_model()
    module = pipeline.lower(imported, "linalg", PipelineOptions(precompute_scales=precompute_scales))
    return generator.emitters[form](module, imported.signature, codegen)
