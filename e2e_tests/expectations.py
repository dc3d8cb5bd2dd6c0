"""What happened to a case, what was expected to, and whether the two agree."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from e2e_tests.framework import SuiteError

Stage = Literal["build", "reference", "export", "compile", "report", "run", "compare"]
"""The steps of a case, in order. Only configurations that go through another format have "export"."""


@dataclass(frozen=True)
class Outcome:
    """How a case ended: it passed, or it failed in `stage` with `message`."""

    name: str
    stage: Stage | None = None
    message: str = ""
    details: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class XFail:
    """The claim that a case fails in `stage`, with a message in which the expression `match` occurs."""

    stage: Stage
    match: str
    why: str

    def __post_init__(self) -> None:
        if self.stage not in get_args(Stage):
            raise SuiteError(f"{self.stage!r} is not one of the stages {get_args(Stage)}")
        if re.search(self.match, ""):
            raise SuiteError(f"any failure would match {self.match!r}")
        if not self.why.strip():
            raise SuiteError("an expected failure needs its reason")


class Verdict(enum.Enum):
    PASS = "passed"
    XFAIL = "failed as expected"
    FAIL = "failed"
    XPASS = "passed unexpectedly"

    @property
    def green(self) -> bool:
        return self in (Verdict.PASS, Verdict.XFAIL)


def judge(outcome: Outcome, expected: XFail | None) -> tuple[Verdict, str]:
    """The verdict on an outcome, with a line that explains it."""
    if outcome.stage is None:
        if expected is None:
            return Verdict.PASS, ""
        return Verdict.XPASS, "remove it from xfail_sets.py"
    failure = f"[{outcome.stage}] {outcome.message}"
    if expected is None:
        return Verdict.FAIL, failure
    if outcome.stage == expected.stage and re.search(expected.match, outcome.message):
        return Verdict.XFAIL, expected.why
    return (
        Verdict.FAIL,
        f"{failure}\nxfail_sets.py expects another failure: [{expected.stage}] {expected.match}",
    )


def check_names(xfails: Mapping[str, XFail], names: Collection[str]) -> None:
    """Refuse expected failures of cases that the configuration does not have."""
    if unknown := sorted(set(xfails) - set(names)):
        raise SuiteError(f"xfail_sets.py names cases that this configuration lacks: {', '.join(unknown)}")
