"""What `torch.compile(..., options={...})` can say."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from quantir.api import compiler
from quantir.api.choices import check_choice
from quantir.api.compiled import Compiled
from quantir.errors import UsageError
from quantir.runtime.backends import find_backend


@dataclass(frozen=True)
class Options:
    """`watch` is how a change to a weight is noticed (see `weights`), and `on_compile` gets each `Compiled`.

    The other fields are those of `quantir.compile`.
    """

    backend: str = "cpu"
    threads: int | None = None
    target: str | None = None
    precompute_scales: bool = True
    cache: bool | str | os.PathLike[str] = True
    watch: str = "values"
    on_compile: Callable[[Compiled], object] | None = None

    @staticmethod
    def read(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        options = Options(**given)
        check_choice("watch", options.watch, ("values", "versions"))
        find_backend(options.backend)
        return options

    def compile(self, model: nn.Module, args: Sequence[Any], dynamic_shapes: Any) -> Compiled:
        compiled = compiler.compile(
            model,
            args,
            backend=self.backend,
            dynamic_shapes=dynamic_shapes,
            threads=self.threads,
            target=self.target,
            precompute_scales=self.precompute_scales,
            cache=self.cache,
        )
        if self.on_compile is not None:
            self.on_compile(compiled)
        return compiled
