"""Checking that a graph is well formed. A failure is a bug in the step that made the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from quantir.loops.expr import BOOL, Expr, Guard, Op, Reduce
from quantir.loops.graph import (
    Check,
    Compound,
    Graph,
    Move,
    Scalar,
    SizeBinding,
    Stage,
    Statement,
    TiledStage,
)
from quantir.loops.index import Symbol, Var
from quantir.loops.nests import (
    Block,
    Instruction,
    LoopKernel,
    Nest,
    Prefetch,
    Rows,
    TiledContraction,
    TiledNest,
    VectorNest,
)
from quantir.loops.node import Node, find, walk
from quantir.loops.regions import Branch, Continue, Loop
from quantir.loops.routines import Conditional, For, If, Routine
from quantir.loops.tensors import Constant, Load, Tensor, tensors_read


@dataclass(frozen=True)
class Form:
    """The statements that a graph may hold. If it is `flat`, a load's one index is a position in memory."""

    name: str
    statements: tuple[type, ...]
    flat: bool


STAGES = Form("stages", (Scalar, Compound, Stage, Routine), flat=False)
NESTS = Form("nests", (Scalar, Compound, Move, Nest, TiledNest, Routine), flat=True)
KERNELS = Form("kernels", (Scalar, Compound, Move, LoopKernel, TiledNest), flat=True)

_SAME_TYPES = frozenset(f"arith.{name}{kind}" for name in ("add", "sub", "mul") for kind in "if")


class VerificationError(Exception):
    """A graph breaks the rules of its form."""


def verify(graph: Graph, form: Form, after: str) -> None:
    """`after` names the step that made `graph`."""
    verifier = _Verifier(graph, form)
    for number, statement in enumerate(graph.statements):
        try:
            verifier.statement(statement)
        except VerificationError as error:
            names = "".join(f" ({tensor.node})" for tensor in statement.writes[:1] if tensor.node)
            raise VerificationError(f"after {after}, statement {number}{names}: {error}") from None
    results = verifier.written.difference(graph.inputs)
    _require(results.issuperset(graph.outputs), f"after {after}: an output is not written")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise VerificationError(problem)


class _Verifier:
    def __init__(self, graph: Graph, form: Form) -> None:
        self.written = set(graph.inputs)
        self._symbols = set(find(Symbol, *(size for tensor in graph.inputs for size in tensor.shape)))
        self._form = form
        self._just_moved: set[Tensor] = set()

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, self._form.statements):
            raise VerificationError(f"a graph of {self._form.name} holds no {type(statement).__name__}")
        fresh = set(statement.writes) - self._just_moved
        _require(self.written.isdisjoint(fresh), "it writes a tensor that is already written")
        self._just_moved = {statement.result} if isinstance(statement, Move) else set()
        match statement:
            case Move(source=source, result=result):
                _require(source in self.written, "it moves a tensor that no earlier statement writes")
                _require(source.bytes is result.bytes, "it moves a tensor into one of another size")
                self.written.add(result)
            case Scalar():
                self._expression([statement.expr], ())
                tests = isinstance(statement, Check | Continue)
                _require(not tests or statement.expr.dtype == BOOL, "it tests no bool")
                if isinstance(statement, SizeBinding):
                    self._symbols.add(statement.symbol)
            case Branch():
                self._expression([statement.condition], ())
                for arm in statement.regions:
                    self._region(arm, statement)
                self._define(statement)
            case Loop():
                self._region(statement.regions[0], statement)
                self._define(statement)
                self._symbols.add(statement.counter)
                self._region(statement.regions[1], statement, exits=1)
            case Stage():
                self._stage(statement)
            case Nest():
                self._nest(statement)
            case TiledNest():
                self._nest(statement.epilogue, sums=self._contractions(statement.contractions))
            case Rows():
                for tensor in statement.scratch:
                    self._expression(tensor.shape, ())
                self._instructions(statement.body, [statement.row])
                self.written -= set(statement.scratch)

    def _instructions(self, body: Iterable[Instruction], loops: list[Var]) -> None:
        for each in body:
            if isinstance(each, Nest):
                self._nest(each, loops)
            elif isinstance(each, Prefetch):
                self._expression([each.expr], loops)
            else:
                self._block(each, loops)

    def _block(self, block: Block, loops: list[Var]) -> None:
        if isinstance(block, Conditional):
            self._expression([block.condition], loops)
            _require(block.condition.dtype == BOOL, "it tests no bool")
        if isinstance(block, For):
            self._expression([block.var.size], ())
            _require(
                set(tensors_read(block.var.size)).isdisjoint(block.writes), "a loop changes its own size"
            )
            loops = [*loops, block.var]
        if not isinstance(block, If):  # An iteration may read what an earlier one wrote.
            self.written.update(block.writes)
        self._instructions(block.body, loops)

    def _region(self, region: Graph, owner: Compound, exits: int = 0) -> None:
        outer = set(self.written), set(self._symbols)
        for statement in region.statements:
            self.statement(statement)
        _require(
            sum(isinstance(each, Continue) for each in region.statements) == exits, "a loop needs one exit"
        )
        _require((self.written - outer[0]).issuperset(region.outputs), "a region's output is not written")
        for output, variable in zip(region.outputs, owner.variables, strict=True):
            sizes = zip(output.shape, variable.shape, strict=True)
            fits = all(size is wanted or wanted.atom in owner.symbols for size, wanted in sizes)
            _require(fits and output.dtype == variable.dtype, "a region's output does not fit its variable")
        self.written, self._symbols = outer

    def _define(self, statement: Compound) -> None:
        self.written.update(statement.variables)
        self._symbols.update(statement.symbols)

    def _stage(self, stage: Stage) -> None:
        _require(stage.tensor.shape == tuple(var.size for var in stage.vars), "its loops are not its shape")
        sums = []
        if isinstance(stage, TiledStage):
            sums = self._contractions(stage.contractions)
            _require(stage.expr.vars <= set(stage.placement), "its placement leaves out a loop")
            self._expression(stage.placement.values(), stage.contractions[0].loops)
        self._expression([stage.expr], stage.vars, sums)
        self._store(stage.tensor, stage.expr)

    def _nest(self, nest: Nest, outer: Iterable[Var] = (), sums: Collection[Tensor] = ()) -> None:
        loops = [*outer, *nest.loops, *nest.unrolled, *([nest.axis] if isinstance(nest, VectorNest) else [])]
        self._expression([nest.expr, *nest.place.indices], loops, sums)
        self._store(nest.place.tensor, nest.expr)
        self._load(nest.place, ())

    def _store(self, tensor: Tensor, value: Expr) -> None:
        _require(not isinstance(tensor, Constant), "it writes a constant")
        _require(value.dtype == tensor.dtype, "it stores a value of another type than the tensor's")
        self.written.add(tensor)

    def _contractions(self, contractions: Collection[TiledContraction]) -> list[Tensor]:
        for each in contractions:
            loops, rhs = each.right_side()
            self._expression([each.lhs], [each.batch, each.row, *each.k])
            self._expression([rhs], [each.batch, *loops])
        return [each.sums for each in contractions]

    def _expression(
        self, roots: Collection[Node], loops: Collection[Var], sums: Collection[Tensor] = ()
    ) -> None:
        _require(all(root.vars.issubset(loops) for root in roots), "it uses a variable outside its loop")
        for node in walk(*roots):
            if type(node) is Load:
                self._load(node, sums)
            elif type(node) is Symbol:
                _require(node in self._symbols, "it uses a size before that is known")
            elif type(node) is Guard:
                _require(node.condition.dtype == BOOL, "a guard tests no bool")
                _require(node.then.dtype == node.otherwise.dtype, "the sides of a guard differ in type")
            elif type(node) is Reduce:
                _require(node.body.dtype == node.initial.dtype, "a reduction starts from another type")
            elif type(node) is Op and node.name in _SAME_TYPES:
                _require(node.dtype == node.operands[1].dtype, "the operands of an op differ in type")

    def _load(self, load: Load, sums: Collection[Tensor]) -> None:
        tensor = load.tensor
        known = tensor in self.written or tensor in sums or isinstance(tensor, Constant)
        _require(known, "it reads a tensor that no earlier statement writes")
        rank = 1 if self._form.flat and tensor not in sums else len(tensor.shape)
        _require(len(load.indices) == rank, "an access has the wrong number of indices")
