"""Prints how many of OpInfo's ops compile: `python -m e2e_tests.outside.opinfo.coverage`.

It counts the cases and the expected failures. A run of the `opinfo` configuration shows that those are true.
"""

from __future__ import annotations

import contextlib
import io
import logging
import re
import warnings
from collections import Counter

import torch

from ...framework import Case
from .cases import CASES
from .samples import Samples
from .xfails import XFAILS

_LEFT_OUT = re.compile(r"^linalg\.|^special\.|sparse")


def _exports(case: Case) -> bool:
    """Whether `torch.export` takes any of the case's samples."""
    model = case.example().model
    for sample in model.samples:
        alone = Samples([sample], model.allowance).example()
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            torch.export.export(alone.model, alone.args, strict=False)
            return True
    return False


def _names(cases: list[Case]) -> str:
    return " ".join(case.name.removesuffix("-float32") for case in cases)


def main() -> None:
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    print(f"{len(CASES) - len(XFAILS):,} of {len(CASES):,} cases pass. The others are refused:")
    for why, count in Counter(xfail.why for xfail in XFAILS.values()).most_common():
        print(f"{count:5}  {why}")

    counted = [case for case in CASES if case.name.endswith("-float32") and not _LEFT_OUT.search(case.name)]
    failing = [case for case in counted if case.name in XFAILS]
    refused = list(filter(_exports, failing))
    passing = len(counted) - len(failing)
    exporting = passing + len(refused)
    print(f"\nIn float32, without linalg, special and sparse, {passing} of the {exporting} ops", end=" ")
    print(f"that export pass: {passing / exporting:.1%}.")
    print(f"Refused: {_names(refused)}")
    print(f"Do not export: {_names([case for case in failing if case not in refused])}")


if __name__ == "__main__":
    main()
