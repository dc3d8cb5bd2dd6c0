"""`--verify-diagnostics`: matching errors against comments like `// expected-error @+1 {{text}}`."""

from __future__ import annotations

import re

from torch_mlir import ir

from quantir.ir.locations import source_line

_EXPECTED = re.compile(r"expected-error\s*(?:@([+-]\d+|below|above))?\s*\{\{(.*)\}\}")


def _errors(failure: Exception | None) -> list[tuple[int | None, str]]:
    """Each error's line, if it has one, and its message."""
    if not isinstance(failure, ir.MLIRError):
        return [] if failure is None else [(None, str(failure))]
    lines = [source_line(each.location).rpartition(":")[2] for each in failure.error_diagnostics]
    return [
        (int(line) if line else None, each.message)
        for line, each in zip(lines, failure.error_diagnostics, strict=True)
    ]


def _target(lines: list[str], number: int, where: str | None) -> int:
    """The line that the comment on line `number` is about."""
    if where not in ("below", "above"):
        return number + int(where or 0)
    while 0 < number <= len(lines) and lines[number - 1].lstrip().startswith("//"):
        number += 1 if where == "below" else -1
    return number


def check_diagnostics(source: str, failure: Exception | None) -> list[str]:
    """A complaint for each error that `source` expects and did not get, or got and did not expect."""
    lines, errors = source.splitlines(), _errors(failure)
    complaints, matched = [], set()
    for number, line in enumerate(lines, 1):
        if expected := _EXPECTED.search(line):
            target = _target(lines, number, expected[1])
            found = {error for error in errors if error[0] in (None, target) and expected[2] in error[1]}
            matched |= found
            if not found:
                complaints.append(f"line {number}: expected error {expected[2]!r} was not produced")
    unexpected = [error for error in errors if error not in matched]
    return complaints + [f"line {line or '?'}: unexpected error: {message}" for line, message in unexpected]
