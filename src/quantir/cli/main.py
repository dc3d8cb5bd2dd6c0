"""The `quantir` command: finds the subcommand, runs it, and turns its errors into one paragraph.

The subcommand NAME lives in `quantir.cli.NAME`, which is imported only when it is asked for. That module's
docstring is its help, and it defines `add_arguments(parser)` and `run(arguments)`, which may return an exit
status. It runs under the guard of `quantir.cli.paths`.
"""

from __future__ import annotations

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from quantir import __version__, extras
from quantir.cli.output import entry_point
from quantir.cli.paths import guarded
from quantir.errors import Error, UsageError
from quantir.tables import printable

COMMANDS = {
    "quantize": "quantize a Hugging Face or ONNX model, layer by layer if it is large",
    "compile": "compile a model to a .quantir file, or print its IR",
    "run": "run a model on .npy or .npz inputs",
    "bench": "time a model, as a whole or kernel by kernel",
    "inspect": "describe a .quantir file",
    "export": "turn a .quantir file into a C library",
    "upgrade": "rewrite a .quantir file in the current format",
    "devices": "list the CPU and the GPUs that models can run on here",
    "shapes": "print the dtype and symbolic shape of every value of an ONNX or TFLite model",
    "compare": "find the layers where a quantized model lost its accuracy",
    "generate": "generate text with a language model, or chat with it",
    "transcribe": "turn speech into text with a Whisper model",
    "conformance": "check a back end against PyTorch, ONNX and Paddle",
}

FAILED, MISUSED = 1, 2
_TRACEBACK_HELP = "show the Python traceback of an error"
# Importing torchao warns about CUDA extensions that Quantir does not use, and about its own use of PyTorch.
_NOISY_LOGGERS = ("torchao", "torch.utils._pytree", "transformers.integrations.hub_kernels")


def command_parser(name: str) -> argparse.ArgumentParser:
    module = extras.require(f"quantir.cli.{name}")
    parser = argparse.ArgumentParser(
        prog=f"quantir {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    parser.add_argument("--traceback", action="store_true", help=_TRACEBACK_HELP)
    parser.set_defaults(run=module.run)
    return parser


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="quantir",
        description="Compile quantized neural networks to native code, and run them.",
        epilog="Run `quantir COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"quantir {__version__}")
    parser.add_argument("--traceback", action="store_true", help=_TRACEBACK_HELP)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    # A subparser could not take input files on both sides of an option.
    command = command_parser(chosen.command)
    arguments = command.parse_intermixed_args(rest)
    with guarded(command, arguments):
        return arguments.run(arguments) or 0


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        error = extras.explain_missing(error)
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return str(error) or "Out of memory."
    return f"unexpected {type(error).__name__}: {error}\nRun again with --traceback to see where."


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@entry_point
def main(argv: Sequence[str]) -> int:
    try:
        for name in () if "--traceback" in argv else _NOISY_LOGGERS:
            logging.getLogger(name).addFilter(_is_error)
        status = _run(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("quantir: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) or "--traceback" in argv:
            raise
        lines = [printable(line) for line in _describe(error).splitlines() if line.strip()]
        print("quantir: error:", "\n".join(lines), file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
