"""Read MLIR, run Quantir's passes and upstream ones on it, and print the result.

Passes run in the order of their flags. Any pass of MLIR or torch-mlir may be named too, as in --canonicalize
or --cse, with options as in --canonicalize="top-down=false".
"""

from __future__ import annotations

import argparse
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from quantir import __version__, dialects, pipeline
from quantir.cli import instrumentation, paths
from quantir.cli.expectations import Diagnostic, check_diagnostics, diagnostics_of, with_notes
from quantir.cli.instrumentation import Instrumentation
from quantir.cli.output import entry_point
from quantir.errors import Error, UsageError
from quantir.files import atomic_write
from quantir.frontend.mlir.reading import bytecode
from quantir.frontend.mlir.signatures import signature_of
from quantir.ir.context import entered, new_context, run_upstream
from quantir.ir.traversal import entry_function
from quantir.passes.options import Pass, PipelineOptions, Placed
from quantir.runtime.backends import Backend, find_backend
from quantir.runtime.signature import Signature

SEPARATOR = "// -----"
_DIALECTS = "affine,arith,builtin,cf,func,linalg,math,quantir,scf,tensor,tm_tensor,torch,torch_c,tosa"
_THREADS = 2  # The same on every machine, so that a test can check what is printed.
_SWITCHES = {
    "split-input-file": f"treat the parts between '{SEPARATOR}' lines as separate inputs",
    "verify-diagnostics": "check diagnostics against the input's expected-error, -warning, -remark and -note",
    "allow-unregistered-dialect": "accept ops of unknown dialects",
    "emit-bytecode": "write bytecode, not text",
    "mlir-print-debuginfo": "print locations",
    "mlir-print-local-scope": "print maps and locations in place, not as aliases",
    "mlir-print-op-generic": "print every op in generic form",
    **instrumentation.SWITCHES,
    "dump-pass-pipeline": "print the passes that will run to stderr",
    "list-passes": "list the passes of Quantir and of its plug-ins, and exit",
    "mlir-disable-threading": "accepted for compatibility: passes always run on one thread",
    "show-dialects": "list the dialects that Quantir's stages use, and exit",
    "explain": "print to stderr why each pattern declined an op",
    "no-precompute-scales": "leave the scales and codes of float weights to be computed at run time",
    "fixed-point": "have --to compute in integers throughout",
}


def _summary(each: Pass) -> str:
    """The first sentence of its docstring, or of its module's."""
    function = each.function if isinstance(each, Placed) else each
    text = function.__doc__ or getattr(inspect.getmodule(function), "__doc__", None) or ""
    return re.split(r"(?<=\.)\s|\n\n", text.strip())[0].replace("\n", " ")


def _listed_passes() -> str:
    width = max(map(len, pipeline.PASSES))
    return "\n".join(f"  --{name:{width}}  {_summary(each)}" for name, each in pipeline.PASSES.items())


def _options(arguments: argparse.Namespace) -> PipelineOptions:
    return PipelineOptions(
        not arguments.no_precompute_scales, arguments.fixed_point, arguments.backend or "cpu"
    )


def _parser() -> argparse.ArgumentParser:
    stages = "\n".join(f"  --to={stage}" for stage in list(pipeline.STAGES)[1:])
    parser = argparse.ArgumentParser(
        prog="quantir-opt",
        description=__doc__,
        epilog=f"passes:\n{_listed_passes()}\n\nall the passes from an imported model to a stage:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="MLIR text or bytecode (default: stdin)")
    parser.add_argument(
        "-o",
        dest="output",
        action=paths.Output,
        default="-",
        metavar="FILE",
        help="where to write (default: stdout)",
    )
    parser.add_argument("--version", action="version", version=f"quantir-opt {__version__}")
    parser.add_argument(
        "--pass-pipeline", "-p", metavar="TEXT", help="passes as in 'builtin.module(a,func.func(b))'"
    )
    backend = parser.add_mutually_exclusive_group()
    backend.add_argument(
        "--backend", type=str, help="then compile the linalg for this back end, and print its assembly"
    )
    backend.add_argument(
        "--to-loops",
        metavar="STEP",
        help="or schedule it for the CPU up to STEP (read to stream-results), and print the loop IR",
    )
    parser.add_argument("--target", type=str, help="the CPU level or GPU architecture for those two")
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", f"-{name}", action="store_true", help=text)
    for name in ("elementsattrs", "resource-strings"):
        parser.add_argument(
            f"--mlir-elide-{name}-if-larger", type=int, metavar="N", help="leave out large constants"
        )
    for when in ("before", "after"):
        parser.add_argument(
            f"--mlir-print-ir-{when}", default="", metavar="PASSES", help=f"print the IR {when} these"
        )
    return parser


def _split_pipeline(text: str) -> Iterator[str]:
    """The elements of a textual pipeline, with the nested lists that hold Quantir's passes opened."""
    depth, start = 0, 0
    for position, character in enumerate(text + ","):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            element, start = text[start:position].strip(), position + 1
            nested = re.fullmatch(r"(builtin\.module|func\.func|any)\s*\((.*)\)", element, re.DOTALL)
            inner = list(_split_pipeline(nested[2])) if nested else []
            if nested and (nested[1] == "builtin.module" or any(name in pipeline.PASSES for name in inner)):
                yield from inner
            elif element:
                yield element
    if depth:
        raise UsageError(f"the brackets of the pipeline {text!r} do not match")


def _steps(flags: Sequence[str], text: str | None, options: PipelineOptions) -> list[str]:
    """Each step is the name of one of Quantir's passes, or the text of an upstream pipeline."""
    elements = list(_split_pipeline(text or ""))
    for flag in flags:
        name, _, value = flag.lstrip("-").partition("=")
        if not flag.startswith("-"):
            raise UsageError(f"there can be only one input, but {flag} is a second")
        elements += (
            pipeline.passes_to(value, options) if name == "to" else [f"{name}{{{value}}}" if value else name]
        )
    return [element if element in pipeline.PASSES else _anchored(element) for element in elements]


def _anchored(element: str) -> str:
    """An upstream pass, nested in `func.func` if that is where it runs."""
    for candidate in (element, f"func.func({element})"):
        try:
            PassManager.parse(f"builtin.module({candidate})", ir.Context(load_on_create_dialects=[]))
        except ValueError:
            continue
        return candidate
    raise UsageError(f"{element} is not a known option or pass; see --help")


def _text(module: ir.Module, arguments: argparse.Namespace) -> bytes:
    text: bytes = module.operation.get_asm(
        binary=True,
        large_elements_limit=arguments.mlir_elide_elementsattrs_if_larger,
        large_resource_limit=arguments.mlir_elide_resource_strings_if_larger,
        enable_debug_info=arguments.mlir_print_debuginfo,
        print_generic_op_form=arguments.mlir_print_op_generic,
        use_local_scope=arguments.mlir_print_local_scope,
    )
    return text.rstrip(b"\n") + b"\n"


def _signature(module: ir.Module, stage: str = "linalg") -> Signature:
    if stage.endswith("linalg"):
        pipeline.run_passes(module, ["check-contract"], PipelineOptions(), save_reproducer=False)
    with entered(module):
        return signature_of(entry_function(module))


def _assembly(module: ir.Module, backend: Backend, target: str | None) -> str:
    """A back end that prints no assembly still compiles, so that a failure can be repeated."""
    arguments = module, _signature(module, backend.stage), backend.options(target, _THREADS)
    if printer := backend.emitters.get("assembly"):
        return printer(*arguments)
    return f"// The {backend.name} back end made {len(backend.compile(*arguments).code):,} bytes of code.\n"


def _loops(module: ir.Module, arguments: argparse.Namespace, watch: Instrumentation) -> str:
    # Imported late, since the back end would double the time that a lit test of a pass takes.
    from quantir.backends.cpu.options import CpuOptions
    from quantir.backends.cpu.schedule.steps import run_steps
    from quantir.loops.printer import print_graph
    from quantir.loops.reader import read_module

    signature, names = _signature(module), []
    with entered(module):
        for name, graph in run_steps(read_module(module, signature), CpuOptions(arguments.target, _THREADS)):
            watch.dump("after", name, partial(print_graph, graph))
            if name == arguments.to_loops:
                return print_graph(graph)
            names.append(name)
    raise UsageError(f"--to-loops is {arguments.to_loops!r}. Choose from: {', '.join(names)}.")


def _transform(
    source: bytes,
    steps: Sequence[str],
    arguments: argparse.Namespace,
    watch: Instrumentation,
    diagnostics: list[Diagnostic],
) -> bytes:
    """Errors are raised. Warnings and remarks are added to `diagnostics`."""

    def collect(diagnostic: ir.Diagnostic) -> bool:
        diagnostics.extend(with_notes(diagnostic))
        return True

    context = new_context()
    context.attach_diagnostic_handler(collect)
    context.allow_unregistered_dialects = arguments.allow_unregistered_dialect
    dialects.load(context)
    with watch.timing("Parser"):
        module = ir.Module.parse(source, context)
    for step in steps:
        with watch.running(step, module, lambda: _text(module, arguments).decode(errors="replace")):
            if step in pipeline.PASSES:
                pipeline.run_passes(module, [step], _options(arguments), save_reproducer=False)
            else:
                run_upstream(module, step)
    with watch.timing("Output"):
        if arguments.backend:
            return _assembly(module, find_backend(arguments.backend), arguments.target).encode()
        if arguments.to_loops:
            return _loops(module, arguments, watch).encode()
        return bytecode(module) if arguments.emit_bytecode else _text(module, arguments)


def _parts(source: bytes, split: bool) -> Iterator[bytes]:
    """Each part of the input, after enough blank lines that its line numbers are the file's."""
    line = 0
    for part in re.split(rb"(?m)^" + SEPARATOR.encode() + rb"[ \t]*$", source) if split else [source]:
        yield b"\n" * line + part
        line += part.count(b"\n")


def _run(arguments: argparse.Namespace, flags: Sequence[str]) -> int:
    steps = _steps(flags, arguments.pass_pipeline, _options(arguments))
    if arguments.dump_pass_pipeline:
        print(f"builtin.module({','.join(steps)})", file=sys.stderr)
    if arguments.emit_bytecode and arguments.output == "-" and sys.stdout.isatty():
        raise UsageError("bytecode is not for a terminal; give -o, or pipe it into another command")
    if arguments.output != "-":
        paths.check_file(Path(arguments.output))
    source = sys.stdin.buffer.read() if arguments.input == "-" else Path(arguments.input).read_bytes()
    outputs, problems, watch = [], [], Instrumentation(arguments)
    for part in _parts(source, arguments.split_input_file):
        diagnostics: list[Diagnostic] = []
        try:
            outputs.append(_transform(part, steps, arguments, watch, diagnostics))
        except (ir.MLIRError, Error) as error:
            outputs.append(b"")
            if arguments.verify_diagnostics:
                diagnostics += diagnostics_of(error)
            else:
                problems.append(str(error).replace('"-":', f"{arguments.input}:"))
        if arguments.verify_diagnostics:
            problems += check_diagnostics(part.decode(errors="replace"), diagnostics)
        else:
            for each in diagnostics:
                print(
                    f"{arguments.input}:{each.line or '?'}: {each.severity}: {each.message}", file=sys.stderr
                )
    watch.finish()
    for problem in problems:
        print(f"quantir-opt: error: {problem}", file=sys.stderr)
    result = f"\n{SEPARATOR}\n".encode().join(outputs)
    if arguments.output == "-":
        sys.stdout.buffer.write(result)
    elif not problems:
        with atomic_write(arguments.output) as file:
            file.write(result)
    return 1 if problems else 0


def _main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments, flags = parser.parse_known_args(argv)
    if arguments.show_dialects or arguments.list_passes:
        print(_listed_passes() if arguments.list_passes else f"Available Dialects: {_DIALECTS}")
        return 0
    if arguments.explain:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("quantir.patterns").setLevel(logging.DEBUG)
    with paths.guarded(parser, arguments):
        return _run(arguments, flags)


@entry_point
def main(argv: Sequence[str]) -> int:
    try:
        return _main(argv)
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        print(f"quantir-opt: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
