"""A graph as text, for people and for FileCheck. `docs/cpu.md` explains the notation."""

from __future__ import annotations

import itertools
import json
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from quantir.loops import expr as exprs
from quantir.loops.graph import Check, Graph, Move, SizeBinding, Stage, Statement, TiledStage, UnrolledStage
from quantir.loops.index import Index, Quotient, Var
from quantir.loops.nests import (
    Instruction,
    LoopKernel,
    Nest,
    Prefetch,
    TiledContraction,
    TiledNest,
    VectorNest,
)
from quantir.loops.node import Node, walk
from quantir.loops.regions import Branch, Continue, Loop
from quantir.loops.routines import Conditional, For, Routine, Variable
from quantir.loops.tensors import Constant, Load, Tensor

_LONGEST = 60
"""An expression of more characters than this gets a name and a line of its own."""


def print_graph(graph: Graph) -> str:
    printer = _Printer()
    for tensor in graph.inputs:
        printer.line(f"input {printer.declare(tensor, 'x')}", tensor.node)
    for statement in graph.statements:
        printer.statement(statement)
    printer.line(f"output {', '.join(map(printer.tensor, graph.outputs))}")
    return "".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = 0
        self._tensors: dict[Tensor, str] = {}
        self._names: ChainMap[Node, str] = ChainMap()
        self._counts: Counter[str] = Counter()
        self._uses: Counter[Node] = Counter()

    def line(self, text: str, comment: str = "") -> None:
        self.lines.append("  " * self._indent + text + (f"  // {comment}\n" if comment else "\n"))

    @contextmanager
    def _block(self, header: str, comment: str = "") -> Iterator[None]:
        """Indent what follows `header`, if there is one. Names that are given inside end with the block."""
        outer = self._indent, self._names
        if header:
            self.line(f"{header}:", comment)
            self._indent, self._names = self._indent + 1, self._names.new_child()
        yield
        self._indent, self._names = outer

    def _fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def tensor(self, tensor: Tensor) -> str:
        return self._tensors.get(tensor, "<undefined>")

    def declare(self, tensor: Tensor, prefix: str = "t") -> str:
        if tensor not in self._tensors:
            self._tensors[tensor] = self._fresh(prefix)
        return f"{self.tensor(tensor)} = {_type(tensor.dtype)}[{self._list(tensor.shape)}]"

    def _for(self, loops: Iterable[Var], keyword: str = "for") -> str:
        ranges = []
        for var in loops:
            self._names[var] = self._fresh("i")
            ranges.append(f"{self._names[var]} < {self._text(var.size)}")
        return f"{keyword} {', '.join(ranges)}" if ranges else ""

    def statement(self, statement: Statement) -> None:
        self._names = ChainMap()
        del self._counts["i"], self._counts["%"]
        for tensor in statement.reads:
            if isinstance(tensor, Constant) and tensor not in self._tensors:
                self.line(f"constant {self.declare(tensor, 'c')}")
        match statement:
            case Check():
                self.line(f"check {self._value(statement.expr)} else {json.dumps(statement.message)}")
            case SizeBinding():
                self.line(f"size {statement.symbol} = {self._value(statement.expr)}")
            case Move():
                self.line(f"move {self.declare(statement.result)} from {self.tensor(statement.source)}")
            case Continue():
                self.line(f"continue if {self._value(statement.expr)}")
            case Branch():
                with self._open("branch", statement):
                    self._region(f"if {self._value(statement.condition)}", statement.regions[0])
                    self._region("else", statement.regions[1])
            case Loop():
                with self._open("loop", statement):
                    self._region("first", statement.regions[0])
                    self._region(f"for each {statement.counter}", statement.regions[1], statement.appends)
            case Stage():
                self._stage(statement)
            case Nest():
                with self._open("nest", statement):
                    self._nest(statement)
            case Routine():
                self._rows("routine", statement, "")
            case TiledNest():
                with self._open("tiled kernel", statement):
                    self._contractions(statement.contractions)
                    self._nest(statement.epilogue)
            case LoopKernel():
                self._rows("kernel", statement, f" by {statement.rows_per_task}")

    def _rows(self, keyword: str, rows: Routine | LoopKernel, tasks: str) -> None:
        del self._counts["v"]
        with self._open(keyword, rows):
            for tensor in rows.scratch:
                if isinstance(tensor, Variable):
                    self._tensors[tensor] = self._fresh("v")
                else:
                    self.line(f"scratch {self.declare(tensor)}")
            with self._block(self._for([rows.row], "parallel") + tasks):
                self._instructions(rows.body)

    def _instructions(self, body: Iterable[Instruction]) -> None:
        """A name that an instruction gives to an expression ends with it, since memory may then change."""
        for each in body:
            with self._own_names():
                if isinstance(each, Nest):
                    self._nest(each)
                elif isinstance(each, Prefetch):
                    self.line(f"prefetch {self._value(each.expr)}")
                elif isinstance(each, For):
                    with self._block(self._for([each.var], "serial")):
                        self._instructions(each.body)
                elif isinstance(each, Conditional):
                    with self._own_names():
                        header = f"{type(each).__name__.lower()} {self._value(each.condition)}"
                    with self._block(header):
                        self._instructions(each.body)

    @contextmanager
    def _own_names(self) -> Iterator[None]:
        outer, self._names = self._names, self._names.new_child()
        yield
        self._names = outer

    def _open(self, keyword: str, statement: Statement) -> AbstractContextManager[None]:
        written = statement.writes
        header = f"{keyword} {', '.join(map(self.declare, written))}"
        return self._block(header.strip(), written[-1].node if written else "")

    def _region(self, header: str, region: Graph, appends: Sequence[bool] = ()) -> None:
        with self._block(header):
            for statement in region.statements:
                self.statement(statement)
            marked = itertools.zip_longest(map(self.tensor, region.outputs), appends)
            self.line(
                f"yield {', '.join(f'append({name})' if is_rows else name for name, is_rows in marked)}"
            )

    def _stage(self, stage: Stage) -> None:
        kind = "tiled stage" if isinstance(stage, TiledStage) else "stage"
        with self._open(f"stored {kind}" if stage.stored else kind, stage):
            if isinstance(stage, TiledStage):
                self._contractions(stage.contractions)
            unrolled = stage.unrolled if isinstance(stage, UnrolledStage) else ()
            loops = tuple(var for var in stage.vars if var not in unrolled)
            self._nest(Nest(loops, stage[stage.vars], stage.expr, unrolled))

    def _nest(self, nest: Nest) -> None:
        loops = [self._for(nest.loops)]
        if isinstance(nest, VectorNest):
            self._names[nest.axis] = self._fresh("i")
            loops.append(
                f"{'streaming ' * nest.streams}vector {self._names[nest.axis]} < {self._value(nest.count)}"
            )
        with self._block(", ".join(filter(None, [*loops, self._for(nest.unrolled, "unrolled")]))):
            self.line(f"{self._spell(nest.place)} = {self._value(nest.expr)}")

    def _contractions(self, contractions: Sequence[TiledContraction]) -> None:
        for each in contractions:
            with self._block(f"contract {self.declare(each.sums, 's')} by {each.explain()}"):
                loops, rhs = each.right_side()
                with self._block(self._for([each.batch], "lhs for") + self._for([each.row, *each.k], ",")):
                    self.line(self._value(each.lhs))
                with self._block(self._for([each.batch, *loops], "rhs for")):
                    self.line(self._value(rhs))

    def _list(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self._text, nodes))

    def _value(self, root: Node) -> str:
        """The text of `root`, after a line for each op in it that is long or is used twice."""
        self._uses = Counter(part for node in walk(root) for part in node.parts)
        return self._names.get(root) or self._spell(root)

    def _text(self, node: Node) -> str:
        if node in self._names:
            return self._names[node]
        text = self._spell(node)
        if isinstance(node, exprs.Op | exprs.Guard) and (len(text) > _LONGEST or self._uses[node] > 1):
            self._names[node] = self._fresh("%")
            self.line(f"{self._names[node]} = {text}")
        return self._names.get(node, text)

    def _spell(self, node: Node) -> str:
        match node:
            case Index() | Quotient():
                return node.text(self._text)
            case Load(tensor=Variable()):
                return self.tensor(node.tensor)
            case Load():
                return f"{self.tensor(node.tensor)}[{self._list(node.indices)}]"
            case exprs.Const():
                return str(node.value)
            case exprs.IndexValue() | exprs.Computed():
                return f"index({self._list(node.parts)})"
            case exprs.NonNegative():
                return f"{self._text(node.index)} >= 0"
            case exprs.Guard():
                return f"guard({self._list(node.parts)})"
            case exprs.Fault():
                return f"fault({json.dumps(node.message)})"
            case exprs.Op():
                return f"{_op_name(node)}({self._list(node.parts)})"
            case exprs.Reduce():
                return self._loop(node, f"reduce {_short(node.combiner)} from {self._text(node.initial)}")
            case exprs.Fold():
                starts = [self._text(initial) for initial in node.initial]
                self._names.update({carried: self._fresh("%") for carried in node.carried})
                pairs = (f"{self._names[x]} = {start}" for x, start in zip(node.carried, starts, strict=True))
                return self._loop(node, f"fold {', '.join(pairs)}")
        return repr(node)

    def _loop(self, node: exprs.Reduce | exprs.Fold, head: str) -> str:
        name = self._names[node] = self._fresh("%")
        with self._block(f"{name} = {head} {self._for(node.over)}".rstrip()):
            self.line(f"yield {self._list(node.updates if isinstance(node, exprs.Fold) else [node.body])}")
        return name


def _short(name: str) -> str:
    return name.removeprefix("arith.").removeprefix("math.")


def _type(dtype: exprs.DType) -> str:
    return dtype.name.replace("float", "f").replace("int", "i")


def _op_name(op: exprs.Op) -> str:
    """A comparison shows its predicate, and a cast the type of its result."""
    if op.predicate is not None:
        return f"{_short(op.name)}.{op.predicate}"
    return _short(op.name) + ("" if op.dtype == op.operands[-1].dtype else f".{_type(op.dtype)}")
