"""Locations tie each op to a node of the user's model, so that errors and reports can name it."""

from __future__ import annotations

from collections.abc import Iterator

from torch_mlir import ir


def node_location(name: str, file: str | None = None, line: int = 0) -> ir.Location:
    """The location of the node `name`, with the source line that made it if that is known."""
    return ir.Location.name(name, ir.Location.file(file, line, 0) if file else None)


def _parts(location: ir.Location) -> Iterator[ir.Location]:
    yield location
    if isinstance(location, ir.NameLoc):
        yield from _parts(location.child_loc)
    elif isinstance(location, ir.CallSiteLoc):
        yield from _parts(location.callee)
    elif isinstance(location, ir.FusedLoc):
        for part in location.locations:
            yield from _parts(part)


def node_name(location: ir.Location) -> str:
    """The name of the first node in a location, or "" if it has none."""
    return next((str(part.name_str) for part in _parts(location) if isinstance(part, ir.NameLoc)), "")


def source_line(location: ir.Location) -> str:
    """The first "file:line" in a location, or "" if it has none."""
    lines = (f"{p.filename}:{p.start_line}" for p in _parts(location) if isinstance(p, ir.FileLineColLoc))
    return next(lines, "")


def describe(location: ir.Location) -> str:
    """A location as error messages give it: "`conv1` at model.py:12"."""
    name, line = node_name(location), source_line(location)
    if name and line:
        return f"`{name}` at {line}"
    return f"`{name}`" if name else line or "an unnamed node"
