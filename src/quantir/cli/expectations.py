"""`--verify-diagnostics`: matching diagnostics against comments like `// expected-error @+1 {{text}}`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from quantir.ir.locations import source_line

_COMMENT = re.compile(r"expected-(error|warning|remark|note)\b(.*)")
_FORM = re.compile(r"(-re)?\s*(?:@\s*([+-]\d+|below|above|unknown))?\s*\{\{(.*)\}\}")
# MLIR adds this note to an op's every error. mlir-opt turns it off to verify, which Python cannot.
_OP_DUMP = "see current operation: "


@dataclass(frozen=True, eq=False)
class Diagnostic:
    """One without a `line`, such as an error that Python raised, may be expected on any line."""

    severity: str
    line: int | None
    message: str


def with_notes(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Iterator[Diagnostic]:
    if not diagnostic.message.startswith(_OP_DUMP):
        line = source_line(diagnostic.location).rpartition(":")[2]
        yield Diagnostic(diagnostic.severity.name.lower(), int(line) if line else None, diagnostic.message)
    for note in diagnostic.notes:
        yield from with_notes(note)


def diagnostics_of(failure: Exception) -> list[Diagnostic]:
    found = failure.error_diagnostics if isinstance(failure, ir.MLIRError) else []
    return [each for error in found for each in with_notes(error)] or [
        Diagnostic("error", None, str(failure))
    ]


def _target(lines: Sequence[str], number: int, where: str | None) -> int:
    """The line that the comment on line `number` is about, or 0 for an unknown location."""
    if where == "unknown":
        return 0
    if where not in ("below", "above"):
        return number + int(where or 0)
    while 0 < number <= len(lines) and lines[number - 1].lstrip().startswith("//"):
        number += 1 if where == "below" else -1
    return number


def _pattern(text: str, has_regexes: bool) -> str:
    """In the text of `expected-error-re`, what stands in double braces is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regexes else [text]
    return "".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts))


def check_diagnostics(source: str, diagnostics: Iterable[Diagnostic]) -> list[str]:
    """A complaint for each diagnostic that `source` expects and did not get, or got and did not expect."""
    lines, produced = source.splitlines(), list(diagnostics)
    complaints, claimed, expected = [], set(), set()
    for number, line in enumerate(lines, 1):
        if not (comment := _COMMENT.search(line)):
            continue
        severity = comment[1]
        if not (form := _FORM.match(comment[2])):
            if "{{" in comment[2]:
                complaints.append(f"line {number}: write this as expected-{severity} @+1 {{{{text}}}}")
            continue
        target, pattern = _target(lines, number, form[2]), _pattern(form[3], bool(form[1]))
        found = [
            each
            for each in produced
            if each.severity == severity and each.line in (None, target) and re.search(pattern, each.message)
        ]
        expected.update(found)
        # Each comment needs a diagnostic of its own, but one of Python's errors may list several faults.
        if free := [each for each in found if each not in claimed or each.line is None]:
            claimed.add(free[0])
        else:
            complaints.append(f"line {number}: expected {severity} {form[3]!r} was not produced")
    return complaints + [
        f"line {each.line or '?'}: unexpected {each.severity}: {each.message}"
        for each in produced
        if each not in expected
    ]
