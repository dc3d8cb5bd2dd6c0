"""Where in the user's model a node comes from."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterable

import torch
from torch_mlir import ir

from quantir.ir.locations import node_location

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_PACKAGES = os.path.dirname(os.path.dirname(torch.__file__))
_LIBRARIES = (
    os.path.join(_PACKAGES, "torch", ""),
    os.path.join(_PACKAGES, "torchao", ""),
    *(os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in ("torch", "mlir")),
    "<",  # Generated code.
)


def _innermost(frames: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The last frame that is the model's own, since `linear.py:134` would say nothing."""
    return next((frame for frame in reversed(list(frames)) if not frame[0].startswith(_LIBRARIES)), None)


def location_of(node: torch.fx.Node) -> ir.Location:
    """The node's name after that of its module, as in "encoder.fc1/linear_3", and its source line."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    name = f"{paths[-1]}/{node.name}" if paths and paths[-1] else node.name
    return node_location(name, *(_innermost(frames) or (frames[-1] if frames else ())))


def raised_at(error: BaseException) -> str:
    """The "file:line" of the model's code that an error came through, or "" if it came through none."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    frame = _innermost(frames)
    return f"{frame[0]}:{frame[1]}" if frame else ""
