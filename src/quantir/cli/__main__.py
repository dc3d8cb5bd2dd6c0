"""The `quantir` process."""

import atexit
import os
import sys

from quantir.cli.main import main


def run() -> int:
    """The process ends once its exit handlers have run. Freeing PyTorch's modules would take two seconds."""
    status = None

    @atexit.register  # The first to be registered runs last.
    def leave() -> None:
        if status is not None:
            sys.stderr.flush()
            os._exit(status)

    status = main()
    return status


if __name__ == "__main__":
    raise SystemExit(run())
