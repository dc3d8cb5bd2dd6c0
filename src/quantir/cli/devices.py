"""List the CPU and the GPUs that models can run on here, and what is missing for each back end that has none.

The environment variable QUANTIR_DEVICE picks a GPU by its index.
"""

from __future__ import annotations

import argparse
from typing import Any

from quantir.cli.output import add_json_option, print_json
from quantir.errors import UnavailableError
from quantir.runtime.backends import BACKENDS, Backend
from quantir.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def _survey(backend: Backend) -> dict[str, Any]:
    try:
        return {"devices": backend.devices(), "missing": None}
    except UnavailableError as error:
        return {"devices": [], "missing": str(error)}


def run(arguments: argparse.Namespace) -> None:
    report = {name: _survey(backend) for name, backend in BACKENDS.items()}
    if arguments.json:
        print_json(report)
        return
    rows: list[tuple[str, object, object]] = []
    for backend, found in report.items():
        rows += [(backend, *device) for device in enumerate(found["devices"])]
        if found["missing"]:
            rows.append((backend, "-", found["missing"]))
    print(format_table(("back end", "index", "device"), rows))
