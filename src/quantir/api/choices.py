"""The names that options take. The command line lists them without loading the compiler."""

from __future__ import annotations

from collections.abc import Sequence

from quantir.errors import UsageError

STAGES = ("imported", "optimized", "linalg", "named-linalg", "tosa")


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"`{option}` is {value!r}. Choose from: {', '.join(choices)}.")
