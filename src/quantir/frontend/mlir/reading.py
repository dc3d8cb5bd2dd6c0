"""From MLIR text or bytecode to a module whose function `@main` holds all of its weights."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from torch_mlir import ir

from quantir import dialects
from quantir.dialects.outlined import is_outlined
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.ir import constants
from quantir.ir.context import entered, run_upstream
from quantir.ir.locations import describe
from quantir.ir.traversal import ENTRY, name_of, torch_name, walk

DEEPEST = 256
"""How deeply brackets may nest in text. MLIR's parser recurses, and would overflow its stack."""

_BYTECODE = b"ML\xefR"
_NO_BRACKETS = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//[^\n]*|->|>=')


def read_module(source: Path | ir.Module | bytes) -> ir.Module:
    """A module in a context of its own. Its only public function becomes `@main`.

    Calls are inlined, but for those of outlined ops.
    """
    name = str(source) if isinstance(source, Path) else "The module"
    data = bytecode(source) if isinstance(source, ir.Module) else source
    data = (data.read_bytes() if isinstance(data, Path) else data).removeprefix(codecs.BOM_UTF8)
    if not data.strip():
        raise InvalidModelError(
            f"{name} is empty. If it comes through a pipe, the command before has failed."
        )
    if not data.startswith(_BYTECODE) and _depth(data) > DEEPEST:
        raise UnsupportedError(f"{name} nests brackets more than {DEEPEST} deep.")
    try:
        module = dialects.parse(data)
    except ir.MLIRError as error:
        detail = str(error).replace('"-":', f"{name}:")
        raise InvalidModelError(
            f"{name} is not valid MLIR in a dialect that Quantir knows. {detail}"
        ) from error
    with entered(module):
        _name_lines(module, name)
        _keep_only_entry(module, name)
        _check_weights(module)
    return module


def refuse_ops(ops: Sequence[ir.OpView], advice: str) -> None:
    """Unless there are none, name each kind of op among them, with its first place."""
    places: dict[str, str] = {}
    for op in ops:
        name = f"torch.{torch_name(op)}" if name_of(op) == "torch.operator" else name_of(op)
        places.setdefault(name, f"\n  {name}, at {describe(op.location)}")
    if places:
        raise UnsupportedError(f"Quantir cannot compile these ops:{''.join(places.values())}\n{advice}")


def bytecode(module: ir.Module) -> bytes:
    module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def _depth(text: bytes) -> int:
    steps = np.zeros(256, np.int8)
    steps[list(b"([{<")], steps[list(b")]}>")] = 1, -1
    brackets = _NO_BRACKETS.sub(b"", text).translate(None, bytes(np.flatnonzero(steps == 0).tolist()))
    return int(steps[np.frombuffer(brackets, np.uint8)].cumsum().max(initial=0))


def _name_lines(module: ir.Module, name: str) -> None:
    """The parser gives an op without a location its line, in a file that it calls "-"."""
    for op in walk(module):
        if isinstance(at := op.location, ir.FileLineColLoc) and at.filename == "-":
            op.operation.location = ir.Location.file(name, at.start_line, at.start_col)


def _keep_only_entry(module: ir.Module, name: str) -> None:
    functions = {
        op.sym_name.value: op
        for op in module.body.operations
        if op.operation.name == "func.func" and not op.is_external
    }
    public = [key for key, op in functions.items() if getattr(op.sym_visibility, "value", "") != "private"]
    if ENTRY not in functions and len(public) != 1:
        raise InvalidModelError(
            f"{name} has {len(public)} public functions. Name the one to compile @{ENTRY}."
        )
    entry = functions[ENTRY if ENTRY in functions else public[0]]
    outlined = {
        key
        for key, op in functions.items()
        if is_outlined(op) and op is not entry and not walk(op, "func.call")
    }
    if len(module.body.operations) > 1:
        for function in functions.values():
            function.sym_visibility = ir.StringAttr.get("public" if function is entry else "private")
        _inline(module, outlined)
    if calls := [call for call in walk(module, "func.call") if call.callee.value not in outlined]:
        raise UnsupportedError(
            f"{describe(calls[0].location)} calls {calls[0].callee}, which is recursive or has no body."
        )
    ir.SymbolTable.set_symbol_name(entry, ENTRY)


def _inline(module: ir.Module, kept: Container[str]) -> None:
    def kept_functions() -> list[ir.OpView]:
        return [op for op in walk(module, "func.func") if op.sym_name.value in kept]

    for function in kept_functions():
        function.attributes["no_inline"] = ir.UnitAttr.get()
    run_upstream(module, "inline{default-pipeline=''},symbol-dce")
    for function in kept_functions():
        del function.attributes["no_inline"]


def _check_weights(module: ir.Module) -> None:
    for op in walk(module, "arith.constant", "torch.vtensor.literal"):
        try:
            value = op.attributes["value"]
        except TypeError as error:  # The bindings cannot read inline complex numbers.
            raise UnsupportedError(f"{describe(op.location)} is complex. Use two real tensors.") from error
        if constants.lacks_data(value):
            raise InvalidModelError(
                f"The constant at {describe(op.location)} has no data, or not as much as its type needs. "
                "Print the IR without eliding large constants, or write it as bytecode."
            )
