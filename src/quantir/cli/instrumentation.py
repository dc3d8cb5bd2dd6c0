"""What `quantir-opt` prints to standard error about its passes: the IR, their statistics and their times."""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch_mlir import ir

from quantir.ir.constants import digest
from quantir.ir.rewriting import counting_patterns
from quantir.ir.traversal import name_of, walk

SWITCHES = {
    "mlir-print-ir-before-all": "print the IR to stderr before each pass",
    "mlir-print-ir-after-all": "print the IR to stderr after each pass",
    "mlir-print-ir-after-change": "print it after a pass only if that changed it",
    "mlir-print-ir-after-failure": "print it after a pass only if that failed",
    "mlir-print-ir-module-scope": "accepted for compatibility: the whole module is always printed",
    "mlir-pass-statistics": "print how often each pattern applied, and the ops that a pass added or removed",
    "mlir-timing": "print the time of each pass",
}


def _log(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr)


def _report(title: str, lines: list[str]) -> None:
    rule = f"==={'-' * 73}==="
    _log(rule, f"... {title} ...".center(len(rule)).rstrip(), rule, *lines)


class Instrumentation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._times: list[tuple[str, float]] = []
        self._statistics: list[str] = []

    def _is_named(self, when: str, step: str) -> bool:
        """Without a list of passes, a condition applies to all."""
        arguments = self._arguments
        named = getattr(arguments, f"mlir_print_ir_{when}")
        is_implied = when == "after" and arguments.mlir_print_ir_after_change and not named
        plain = step.removeprefix("func.func(").removesuffix(")").partition("{")[0]
        return is_implied or getattr(arguments, f"mlir_print_ir_{when}_all") or plain in named.split(",")

    def dump(self, when: str, step: str, text: Callable[[], str], outcome: str = "") -> None:
        if outcome or self._is_named(when, step):
            _log(f"// -----// IR Dump {when.title()} {step}{outcome} //----- //", text())

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._times.append((name, time.perf_counter() - start))

    @contextmanager
    def running(self, step: str, module: ir.Module, text: Callable[[], str]) -> Iterator[None]:
        arguments, counts = self._arguments, self._arguments.mlir_pass_statistics
        self.dump("before", step, text)
        before = digest(module) if arguments.mlir_print_ir_after_change else None
        ops = Counter(map(name_of, walk(module))) if counts else Counter()
        try:
            with self.timing(step), counting_patterns() as patterns:
                yield
        except Exception:
            if arguments.mlir_print_ir_after_failure or self._is_named("after", step):
                self.dump("after", step, text, " Failed")
            raise
        if counts:
            now = Counter(map(name_of, walk(module)))
            rows = {f"{name} - {outcome}": count for (name, outcome), count in sorted(patterns.items())}
            for change, difference in (("removed", ops - now), ("added", now - ops)):
                rows |= {f"{name} - ops {change}": count for name, count in sorted(difference.items())}
            self._statistics += [step, *(f"  (S) {count} {label}" for label, count in rows.items())]
        only_on_failure = arguments.mlir_print_ir_after_failure and before is None
        if not only_on_failure and (before is None or digest(module) != before):
            self.dump("after", step, text)

    def finish(self) -> None:
        if self._arguments.mlir_pass_statistics:
            _report("Pass statistics report", self._statistics)
        if self._arguments.mlir_timing:
            total = sum(seconds for _, seconds in self._times) or 1.0
            rows = [
                f"  {each:8.4f} ({each / total:6.1%})  {name}"
                for name, each in (*self._times, ("Total", total))
            ]
            head = [f"  Total Execution Time: {total:.4f} seconds", "", "  ----Wall Time----  ----Name----"]
            _report("Execution time report", head + rows)
