"""The outcomes of a run: printed, as a JUnit file, and as a first set of expected failures."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from xml.etree import ElementTree

from quantir.tables import printable

from .expectations import Outcome, Verdict, XFail, judge

_ELEMENTS = {
    Verdict.FAIL: "failure",
    Verdict.XPASS: "failure",
    Verdict.XFAIL: "skipped",
    Verdict.SKIP: "skipped",
}
_LONGEST_MATCH = 100
_VARIES = re.compile(r"((?<!\w)/[^\s`]+|(?<![\w.])-?\d[\d.e+-]*)")
"""Paths and numbers in a message, which may differ from one machine to the next."""


def report(outcomes: Iterable[Outcome], xfails: Mapping[str, XFail], verbose: bool = False) -> bool:
    """Print the verdicts as they come, then their totals. True if the run is green and tried something."""
    totals: Counter[Verdict] = Counter()
    for outcome in outcomes:
        verdict, explanation = judge(outcome, xfails.get(outcome.name))
        totals[verdict] += 1
        if verbose or not verdict.green or verdict is Verdict.SKIP:
            details = outcome.details if verbose and not verdict.green else ""
            text = textwrap.indent(f"\n{explanation}\n{details}".rstrip(), " " * 6)
            print(f"{verdict.name:5} {outcome.name} ({outcome.seconds:.1f} s){text}", flush=True)
    print(", ".join(f"{totals[verdict]} {verdict.value}" for verdict in Verdict if totals[verdict]))
    return all(verdict.green for verdict in totals) and set(totals) != {Verdict.SKIP}


def _xml_text(text: str) -> str:
    """XML cannot hold most control characters."""
    return "\n".join(map(printable, text.splitlines()))


def junit(
    config: str, outcomes: Sequence[Outcome], xfails: Mapping[str, XFail], families: Mapping[str, str]
) -> bytes:
    """An expected failure counts as skipped, as in pytest's files."""
    root, counts = ElementTree.Element("testsuites"), Counter[str]()
    suite = ElementTree.SubElement(root, "testsuite", name=config, tests=str(len(outcomes)), errors="0")
    for outcome in sorted(outcomes, key=lambda each: (families[each.name], each.name)):
        verdict, explanation = judge(outcome, xfails.get(outcome.name))
        group, seconds = f"{config}.{families[outcome.name]}", f"{outcome.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=outcome.name, time=seconds)
        if kind := _ELEMENTS.get(verdict):
            counts[kind] += 1
            element = ElementTree.SubElement(case, kind, type=verdict.name, message=_xml_text(explanation))
            element.text = None if verdict.green else _xml_text(outcome.details)
    seconds = f"{sum(outcome.seconds for outcome in outcomes):.3f}"
    suite.attrib.update(failures=str(counts["failure"]), skipped=str(counts["skipped"]), time=seconds)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _expecting(outcome: Outcome) -> XFail:
    assert outcome.stage is not None
    start = outcome.message.partition("\n")[0][:_LONGEST_MATCH]
    parts = _VARIES.split(start)
    match = "".join(
        r"\S+" if at % 2 else re.escape(part).replace("\\ ", " ") for at, part in enumerate(parts)
    )
    return XFail(outcome.stage, match, "not yet explained")


def updated_xfails(outcomes: Iterable[Outcome], xfails: Mapping[str, XFail]) -> dict[str, XFail]:
    """The set with which this run would be green. Entries that still hold, or that did not run, stay."""
    updated = dict(xfails)
    for outcome in outcomes:
        verdict, _ = judge(outcome, xfails.get(outcome.name))
        if verdict is Verdict.FAIL:
            updated[outcome.name] = _expecting(outcome)
        elif verdict is Verdict.XPASS:
            del updated[outcome.name]
    return updated


def xfails_module(xfails: Mapping[str, XFail]) -> str:
    rows = [
        f"    {name!r}: XFail({x.stage!r}, {x.match!r}, {x.why!r}),\n" for name, x in sorted(xfails.items())
    ]
    return (
        '"""The cases that are known to fail: the stage, an expression in the message, and the reason."""\n\n'
        f"from quantir.conformance.expectations import XFail\n\nXFAILS = {{\n{''.join(rows)}}}\n"
    )
