"""What generation needs of a model's configuration, as plain data that survives a trip through JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Settings:
    """The fields after `end_tokens` are for a model with an encoder, whose answer is wrong without them.

    Its text begins with `start_token`, never holds a `suppressed` one, and has none of `suppressed_first` as
    the first that is written. `forced_first` and `forced_last` are written whatever the logits. The rest
    are for speech, in which the tokens after `no_timestamps` are timestamps.
    """

    vocabulary_size: int = 0
    context_length: int | None = None
    end_tokens: list[int] = field(default_factory=list)
    start_token: int | None = None
    suppressed: list[int] = field(default_factory=list)
    suppressed_first: list[int] = field(default_factory=list)
    forced_first: int | None = None
    forced_last: int | None = None
    languages: dict[str, int] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    no_timestamps: int | None = None
    latest_first_timestamp: int | None = None

    def suppress(self, logits: NDArray[np.float32], *, is_first: bool) -> None:
        logits[self.suppressed + self.suppressed_first * is_first] = -np.inf
