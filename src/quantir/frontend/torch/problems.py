"""Everything that keeps one model from being imported, as one error."""

from __future__ import annotations

from torch.fx import Node

from quantir.errors import UnsupportedError
from quantir.frontend.torch.locations import location_of
from quantir.ir.locations import describe
from quantir.torch_internals import OpOverload

LISTED_PLACES = 3
"""How many nodes an error names for each problem."""


def target_name(node: Node) -> str:
    target = node.target
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", node.name)


class Problems:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[Node, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def note(self, node: Node, reason: str) -> None:
        """A node counts once, however often its graph is walked."""
        self._places.setdefault((target_name(node), reason), {})[node] = describe(location_of(node))

    def report(self) -> None:
        """Raise `UnsupportedError` if there are any."""
        if not self._places:
            return
        ops = len({op for op, _ in self._places})
        lines = [f"The model uses {'an op' if ops == 1 else f'{ops} ops'} that Quantir cannot compile:"]
        for (op, reason), places in self._places.items():
            lines.append(f"  {op} ({len(places)} node{'s' * (len(places) > 1)}): {reason}")
            lines += [f"      {place}" for place in list(places.values())[:LISTED_PLACES]]
            if len(places) > LISTED_PLACES:
                lines.append(f"      and {len(places) - LISTED_PLACES} more")
        lines.append("Rewrite these with supported ops (docs/pytorch-ops.md), or move them out of the model.")
        if any(not op.startswith(("aten.", "prims.")) for op, _ in self._places):
            lines.append("A plug-in can give a custom op its rule (docs/extending.md).")
        raise UnsupportedError("\n".join(lines))
