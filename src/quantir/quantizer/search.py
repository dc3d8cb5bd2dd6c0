"""Choose each layer's precision to meet a target, and keep as much of the work as can be in the fastest.

Each feed is quantized alone at each precision, on a few calibration batches. The noises of feeds add up, near
enough, so that orders all the possible raises by the noise that they remove for the time that they add. The
shortest run of them that meets the target is found by bisection, and its dearest raises are then taken back
where the target allows. Whether a plan meets the target is never estimated: it is run on held-out samples.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantir.errors import UsageError
from quantir.quantizer.precisions import FLOAT, Plan, Precision

# The most raises that are tried to be taken back.
_RETRACTIONS = 8


@dataclass(frozen=True)
class Target:
    min_snr: float | None = None
    metric: Callable[[Any], float] | None = None
    min_metric: float | None = None
    max_bytes: float | None = None

    def __post_init__(self) -> None:
        for name in ("min_snr", "min_metric", "max_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise UsageError(f"`{name}` is {value!r}. It must be a finite number.")
        if self.metric is not None and not callable(self.metric):
            raise UsageError(
                "`metric` must be a function that takes a quantized model and returns its score."
            )
        if (self.metric is None) != (self.min_metric is None):
            raise UsageError("`metric` and `min_metric`, the least score that will do, go together.")

    def __bool__(self) -> bool:
        return self.has_floor or self.max_bytes is not None

    @property
    def has_floor(self) -> bool:
        return self.min_snr is not None or self.metric is not None


@dataclass(frozen=True)
class Option:
    """A precision for one feed: the noise that it alone puts in the output, its cost, and its bytes."""

    precision: Precision
    noise: float
    cost: float
    size: int


def raises(options: Mapping[str, Sequence[Option]], room: float) -> list[tuple[str, Option]]:
    """From each feed's first option, the raises that fit in `room` bytes, with the most rewarding first."""
    current = {name: each[0] for name, each in options.items()}

    def possible() -> Iterator[tuple[float, str, Option]]:
        for name, now in current.items():
            for option in options[name]:
                if option.noise < now.noise and option.size - now.size <= room:
                    yield (now.noise - option.noise) / max(option.cost - now.cost, 1e-9), name, option

    found = []
    while best := max(possible(), key=lambda each: each[0], default=None):
        _, name, option = best
        room -= option.size - current[name].size
        current[name] = option
        found.append((name, option))
    return found


def search(
    start: Plan, options: Mapping[str, Sequence[Option]], room: float, meets: Callable[[Plan], bool] | None
) -> tuple[Plan, bool]:
    """The cheapest plan found that `meets` the target, or else the most accurate, and which of the two it is.

    A plan with every layer in float is no answer.
    """

    def plan_of(steps: Sequence[tuple[str, Option]]) -> Plan:
        return {**start, **{name: option.precision for name, option in steps}}

    steps = raises(options, room)
    if steps and all(each is FLOAT for each in plan_of(steps).values()):
        steps.pop()
    if meets is None or not meets(plan_of(steps)):
        return plan_of(steps), meets is None
    steps = steps[
        : bisect.bisect_left(range(len(steps)), True, key=lambda count: meets(plan_of(steps[:count])))
    ]

    # The last raise may have done more than was needed, which leaves earlier ones to spare.
    chosen = dict(steps)
    for name in sorted(chosen, key=lambda name: options[name][0].cost - chosen[name].cost)[:_RETRACTIONS]:
        fewer = list(steps)
        del fewer[max(index for index, step in enumerate(steps) if step[0] == name)]
        steps = fewer if meets(plan_of(fewer)) else steps
    return plan_of(steps), True
