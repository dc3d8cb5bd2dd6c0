"""`python -m e2e_tests` is `quantir conformance`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from quantir.cli import main as command


def main(arguments: Sequence[str] | None = None) -> int:
    return command.main(["conformance", *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__":
    sys.exit(main())
