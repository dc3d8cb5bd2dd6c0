"""The user's choices, checked, and what they mean for one layer."""

import difflib
import fnmatch
from collections.abc import Collection
from dataclasses import dataclass, replace

from quantir.errors import UsageError
from quantir.quantizer.rounding import WeightFormat

SCHEMES = ("int8", "int8-dynamic", "int4", "fp8")
METHODS = ("fitted", "minmax")
HEADS = ("float", "int8", "int4")


@dataclass(frozen=True)
class Recipe:
    scheme: str
    calibrated: bool
    exclude: tuple[str, ...] = ()
    group_size: int = 32
    symmetric: bool = True
    head: str = "float"
    method: str = "fitted"
    embeddings: str = "float"
    has_target: bool = False

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise UsageError(f"There is no scheme {self.scheme!r}. Choose from {', '.join(SCHEMES)}.")
        if self.head not in HEADS:
            raise UsageError(f"The head cannot be {self.head!r}. Choose from {', '.join(HEADS)}.")
        if self.static and not self.calibrated:
            raise UsageError(
                f"The scheme {self.scheme} takes its activation scales from calibration data. "
                "Pass some, or choose int8-dynamic or int4, which need none."
            )
        if self.embeddings not in ("float", "int8"):
            raise UsageError(f"Embeddings cannot be {self.embeddings!r}. Choose float or int8.")
        if self.method not in METHODS:
            raise UsageError(f"There is no method {self.method!r}. Choose from {', '.join(METHODS)}.")
        size = self.group_size
        if not isinstance(size, int) or size < 16 or size & (size - 1):
            raise UsageError(f"The group size is {size!r}. It must be a power of two, and at least 16.")
        if not self.symmetric and "int4" not in (self.scheme, self.head):
            raise UsageError("Only int4 weights can be asymmetric.")
        if not all(isinstance(pattern, str) for pattern in self.exclude):
            raise UsageError("Layers are excluded by their names, which are strings.")

    @property
    def static(self) -> bool:
        """Whether activations get scales from calibration."""
        return self.scheme in ("int8", "fp8")

    @property
    def fitted(self) -> bool:
        return self.method == "fitted"

    @property
    def smooths(self) -> bool:
        """Whether activations' channels are evened out. A float8 code has the same precision at any size."""
        return self.fitted and self.calibrated and self.scheme.startswith("int8")

    @property
    def for_finer_inputs(self) -> "Recipe | None":
        """For layers that a target raises from static int8, whose smoothing costs their weights too much."""
        return (
            replace(self, scheme="int8-dynamic") if self.has_target and self.static and self.smooths else None
        )

    @property
    def is_sequential(self) -> bool:
        """Whether a layer is to make up for the errors of those before it, which are large at 4 bits."""
        return self.fitted and self.calibrated and self.scheme == "int4"

    @property
    def compensates(self) -> bool:
        """Whether weights make up for each other's rounding errors."""
        return self.calibrated and (self.fitted or self.scheme == "int4")

    def weight_format(self, is_head: bool = False) -> WeightFormat:
        choice = self.head if is_head else self.scheme
        if choice == "int4":
            return WeightFormat("int4", self.group_size, self.symmetric)
        return WeightFormat("fp8" if choice == "fp8" else "int8")

    def excludes(self, *names: str) -> bool:
        return any(_matches(name, pattern) for name in names for pattern in self.exclude)

    def check_exclusions(self, names: Collection[str]) -> None:
        """A pattern that matches nothing is a typing mistake, and would leave a fragile layer quantized."""
        for pattern in self.exclude:
            if not any(_matches(name, pattern) for name in names):
                close = difflib.get_close_matches(pattern, names, cutoff=0)
                hint = f" The closest names are {', '.join(f'`{name}`' for name in close)}." if close else ""
                raise UsageError(f"No layer matches the exclusion {pattern!r}.{hint}")


def _matches(name: str, pattern: str) -> bool:
    """The pattern is the name, or matches whole components of it with the shell's wildcards."""
    path, part = (f".{text.replace('/', '.').strip('.')}." for text in (name, pattern))
    return name == pattern or fnmatch.fnmatchcase(path, f"*{part}*")
