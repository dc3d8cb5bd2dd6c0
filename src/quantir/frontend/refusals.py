"""Why a value cannot be compiled. Refusals follow the data, so that one error can list all that is needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantir.errors import UnsupportedError
from quantir.graph import Value
from quantir.graph.sequences import Packed

_MOST_NAMED = 3


class LimitError(UnsupportedError):
    """The model is too large to walk on."""


class Blocker(NamedTuple):
    """A node that is not supported."""

    op: str
    node: str
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Refusal:
    """A node's own `blocker`, and the refusals of the values that the node needs.

    It is the `refusal` of a value whose type is known, and takes the place of a value whose type is not. An
    `UnsupportedError` that passes it on has it as its argument.
    """

    blocker: Blocker | None = None
    causes: tuple[Refusal, ...] = ()

    def blockers(self) -> list[Blocker]:
        """Each once, and after those that it depends on."""
        found, seen, pending = [], {self}, [(self, iter(self.causes))]
        while pending:
            causes = pending[-1][1]
            if (cause := next((each for each in causes if each not in seen), None)) is None:
                found.append(pending.pop()[0].blocker)
            else:
                seen.add(cause)
                pending.append((cause, iter(cause.causes)))
        return [blocker for blocker in dict.fromkeys(found) if blocker is not None]

    def __str__(self) -> str:
        if len(blockers := self.blockers()) == 1:
            return "`{0.node}` ({0.op}): {0.reason}".format(blockers[0])
        nodes = defaultdict(list)
        for op, node, reason in blockers:
            nodes[op, reason].append(f"`{node}`")
        lines = [f"{len({blocker[:2] for blocker in blockers})} of the model's nodes are not supported:"]
        for (op, reason), names in sorted(nodes.items(), key=lambda group: -len(group[1])):
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            lines.append(f"  {len(names)} x {op} ({', '.join(names[:_MOST_NAMED])}{more}): {reason}")
        return "\n".join(lines)


def typed(value: Any) -> Any:
    """`value`, unless a refusal has taken its place."""
    if isinstance(value, Refusal):
        raise UnsupportedError(value)
    return value


def refusals_in(values: Iterable[Any]) -> Iterator[Refusal]:
    """Those of tensors, of sequences of them, and of values without a type."""
    for value in values:
        if isinstance(value, list | Packed):
            yield from refusals_in(value.vectors if isinstance(value, Packed) else value)
        elif isinstance(refusal := value.refusal if isinstance(value, Value) else value, Refusal):
            yield refusal


def require_supported(values: Iterable[Any]) -> None:
    """Raise the one error that names everything that blocks `values`."""
    if causes := tuple(refusals_in(values)):
        raise UnsupportedError(str(Refusal(causes=causes)))
