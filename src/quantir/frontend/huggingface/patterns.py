"""The patterns by which a checkpoint's config picks layers.

A regular expression can take exponential time, so these run on the `regex` package, which has a time limit.
"""

import functools
import math
from collections.abc import Callable, Iterable

from torch import nn

from quantir.errors import InvalidModelError
from quantir.extras import require

MOST_SECONDS = 1.0
MOST_REPEATS = 2**20
"""The product of the counts in braces, which `regex` unrolls."""


@functools.lru_cache(2**12)
def expression(pattern: str, whole: bool = False) -> Callable[[str], bool]:
    """Whether a name begins with a match, or with `whole` is one."""
    regex = require("regex")

    def invalid(fault: object) -> InvalidModelError:
        return InvalidModelError(
            f"The checkpoint's config has the regular expression {pattern!r:.80}: {fault}. "
            "Correct it, or list the layers by name."
        )

    if math.prod(map(int, regex.findall(r"\{0*([1-9]\d{0,8})", pattern))) > MOST_REPEATS:
        raise invalid(f"it repeats more than {MOST_REPEATS} times")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, ValueError) as error:
        raise invalid(error) from error

    def matches(name: str) -> bool:
        try:
            return (compiled.fullmatch if whole else compiled.match)(name, timeout=MOST_SECONDS) is not None
        except TimeoutError as error:
            raise invalid(f"matching `{name}` takes over {MOST_SECONDS:g} s") from error

    return matches


def matching_targets(targets: Iterable[str], name: str, module: nn.Module | None = None) -> list[str]:
    """Those of compressed-tensors' targets that pick a module, with the one that prevails first.

    That is its name, then a regular expression behind "re:", then one of its classes.
    """
    classes = {cls.__name__ for cls in type(module).__mro__ if issubclass(cls, nn.Module)}
    found = [
        target
        for target in targets
        if target == name or target in classes or (target.startswith("re:") and expression(target[3:])(name))
    ]
    return sorted(found, key=lambda target: (target != name, target in classes, target))
