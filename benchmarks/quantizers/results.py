"""Keeps each quantizer's output and its figures in a folder of their own."""

from __future__ import annotations

import json
import shutil
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

Figures = dict[str, float]


def is_ours(tool: str) -> bool:
    return tool.startswith("quantir")


def megabytes(files: Iterable[Path]) -> float:
    return sum(file.stat().st_size for file in files) / 1e6


def collect(
    root: Path, tools: Iterable[str], measure: Callable[[str, Path], Figures], reuse: bool
) -> dict[str, Figures]:
    """The figures of each tool that works. `measure` gets the tool and an empty folder.

    A peer is measured once. Quantir is measured every time, unless `reuse` is set.
    """
    results = {}
    for tool in tools:
        record = root / tool / "figures.json"
        if not record.exists() or (is_ours(tool) and not reuse):
            print(f"Quantizing with {tool}", file=sys.stderr, flush=True)
            shutil.rmtree(record.parent, ignore_errors=True)
            record.parent.mkdir(parents=True)
            try:
                with redirect_stdout(sys.stderr):
                    record.write_text(json.dumps(measure(tool, record.parent)))
            except Exception:
                traceback.print_exc()
                continue
        results[tool] = json.loads(record.read_text())
    return results


def cells(figures: Figures, formats: dict[str, str]) -> list[str]:
    return [format(figures[name], spec) if name in figures else "" for name, spec in formats.items()]
