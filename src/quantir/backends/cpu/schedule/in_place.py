"""Dropping the copy that a scatter starts with, where nothing reads the original again.

    routine y:                               move y from x
      y[:] = x[:]                    ->      routine y:
      y[at[i]] = new[i]                        y[at[i]] = new[i]

Moves make a chain of tensors that share their memory. If the chain of a loop's variable ends in the next
value of that variable, the loop updates it in place, and is itself a link of a chain outside it. The same
goes for state: its memory is written only if its chain ends in the output that updates it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from quantir.loops.graph import Compound, Graph, Move, Statement
from quantir.loops.index import extent
from quantir.loops.nests import Nest
from quantir.loops.regions import Continue, Loop
from quantir.loops.routines import COPIES_PER_INSTRUCTION, Routine
from quantir.loops.tensors import Load, Tensor


def update_in_place(graph: Graph) -> Graph:
    state = {
        graph.inputs[each.input]: graph.outputs[each.output] for each in graph.updates if not each.appends
    }
    return _with_moves(graph, state)[0]


def _with_moves(graph: Graph, updated: Mapping[Tensor, Tensor]) -> tuple[Graph, set[Tensor]]:
    """`updated` maps tensors from outside to the outputs that replace them. Gives those that are in place."""
    statements = [_inside(each) if isinstance(each, Compound) else each for each in graph.statements]
    links = _links(statements, updated, graph.outputs)
    own = {
        tensor
        for each in statements
        for tensor in (
            each.in_place if isinstance(each, Loop) else () if isinstance(each, Compound) else each.writes
        )
    }
    in_place = {x for x, output in updated.items() if x.shape == output.shape and _end(links, x) is output}
    moves = {result: source for source, result in links.items() if source in own or source in in_place}
    return graph.with_statements(part for each in statements for part in _moved(each, moves)), in_place


def _inside(statement: Compound) -> Compound:
    if not isinstance(statement, Loop):
        return statement.map(lambda arm: _with_moves(arm, {})[0])
    setup, body = statement.regions
    replaced = {
        variable: output
        for variable, output, appends in zip(
            statement.variables, body.outputs, statement.appends, strict=True
        )
        if not appends and not any(size.atom in statement.symbols for size in variable.shape)
    }
    body, in_place = _with_moves(body, replaced)
    return replace(statement, regions=(_with_moves(setup, {})[0], body), in_place=frozenset(in_place))


def _links(
    statements: list[Statement], updated: Collection[Tensor], outputs: Collection[Tensor]
) -> dict[Tensor, Tensor]:
    """For each tensor whose last reader copies it, that copy. `statements` are reordered to make more."""
    links: dict[Tensor, Tensor] = {}
    chained = set(updated)
    # A loop that ends at its `Continue` must find its variables as they were.
    start = next((number for number, each in enumerate(statements) if isinstance(each, Continue)), 0)
    for each in statements[start:]:
        for result, source in _copies(each).items():
            is_wanted = source in chained or not isinstance(each, Nest)
            if (
                is_wanted
                and source not in (*outputs, *links)
                and _make_last_reader(statements, each, source, links)
            ):
                links[source] = result
                chained.add(result)
        chained.update(
            each.in_place if isinstance(each, Loop) else each.writes if isinstance(each, Routine) else ()
        )
    return links


def _copies(statement: Statement) -> dict[Tensor, Tensor]:
    """Each result of `statement` that starts as a copy, and the original, which it needs for nothing else."""
    match statement:
        case Nest(place=place, expr=Load(tensor=source, indices=indices)):
            return (
                {place.tensor: source}
                if indices == place.indices and source.size is place.tensor.size
                else {}
            )
        case Routine(body=(Nest() as first, *rest)) if first.place.tensor in statement.writes:
            others = replace(statement, body=tuple(rest)).reads
            return {result: source for result, source in _copies(first).items() if source not in others}
        case Loop(regions=(setup, body)):
            copies = {
                x: y for each in setup.statements if isinstance(each, Nest) for x, y in _copies(each).items()
            }
            inside = {tensor for each in setup.statements for tensor in each.writes}
            inside.update(tensor for each in body.statements for tensor in each.reads)
            return {
                variable: copies[first]
                for variable, first in zip(statement.variables, setup.outputs, strict=True)
                if variable in statement.in_place and first in copies and copies[first] not in inside
            }
    return {}


def _make_last_reader(
    statements: list[Statement], reader: Statement, source: Tensor, claimed: Collection[Tensor]
) -> bool:
    """Delay `reader` until nothing else will read `source`, unless one of its results is needed before.

    Nor may it be delayed if it reads a tensor that another statement has `claimed` to write over.
    """
    at = next(number for number, each in enumerate(statements) if each is reader)
    last = max(number for number, each in enumerate(statements) if source in each.reads)
    overtaking = statements[at + 1 : last + 1]
    needs = {tensor for each in overtaking for tensor in each.reads}
    is_tied = isinstance(reader, Loop) or any(tensor in claimed for tensor in reader.reads)
    if overtaking and (is_tied or not needs.isdisjoint(reader.writes)):
        return False
    statements.insert(last, statements.pop(at))
    return True


def _end(links: Mapping[Tensor, Tensor], tensor: Tensor) -> Tensor:
    while tensor in links:
        tensor = links[tensor]
    return tensor


def _moved(statement: Statement, moves: Mapping[Tensor, Tensor]) -> list[Statement]:
    match statement:
        case Nest(place=Load(tensor=result)) if result in moves:
            return [Move(moves[result], result)]
        case Routine(body=(Nest(place=Load(tensor=result)) as copy, *rest)) if result in moves:
            cost = statement.cost - extent(copy.loops) // COPIES_PER_INSTRUCTION
            return [Move(moves[result], result), replace(statement, body=tuple(rest), cost=cost)]
        case Loop(regions=(setup, body)):
            pairs = zip(statement.variables, setup.outputs, strict=True)
            firsts = {first: moves[variable] for variable, first in pairs if variable in moves}
            setup = setup.with_statements(part for each in setup.statements for part in _moved(each, firsts))
            return [replace(statement, regions=(setup, body))]
    return [statement]
