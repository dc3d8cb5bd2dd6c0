"""What happened to a case, what was expected to, and whether the two agree."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from .framework import SuiteError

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
    missing: str = ""
    """The package that the case needs for its model or its reference, if that is not installed."""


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
    SKIP = "skipped"

    @property
    def green(self) -> bool:
        return self in (Verdict.PASS, Verdict.XFAIL, Verdict.SKIP)


def judge(outcome: Outcome, expected: XFail | None) -> tuple[Verdict, str]:
    """The verdict on an outcome, with a line that explains it."""
    if outcome.missing:
        return Verdict.SKIP, f"it needs {outcome.missing}, which the extra `conformance` installs"
    if outcome.stage is None:
        if expected is None:
            return Verdict.PASS, ""
        return Verdict.XPASS, "remove it from the expected failures"
    failure = f"[{outcome.stage}] {outcome.message}"
    if expected is None:
        return Verdict.FAIL, failure
    if outcome.stage == expected.stage and re.search(expected.match, outcome.message):
        return Verdict.XFAIL, expected.why
    return (
        Verdict.FAIL,
        f"{failure}\nanother failure was expected: [{expected.stage}] {expected.match}",
    )


def check_names(xfails: Mapping[str, XFail], names: Collection[str]) -> None:
    """Refuse expected failures of cases that the configuration does not have."""
    if unknown := sorted(set(xfails) - set(names)):
        raise SuiteError(
            f"the expected failures name cases that this configuration lacks: {', '.join(unknown)}"
        )
