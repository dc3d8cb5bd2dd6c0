"""Non-maximum suppression: sort the candidates, and compare each with the boxes chosen so far."""

from __future__ import annotations

from collections.abc import Sequence

from quantir.graph.detection import NonMaxSuppression
from quantir.loops.expr import I32, Expr, apply, const, least
from quantir.loops.index import Index, delinearize, index
from quantir.loops.reader.routines.radix_sort import Entries, key_type, keys_below, sort_key
from quantir.loops.reader.routines.writer import Writer, as_index, below, check_sizes, counted, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Tensor

_GROUP = 32
"""How many chosen boxes a candidate meets before the search for an overlap can end."""

_COST = 16


def _area(box: Sequence[Expr]) -> Expr:
    return (box[2] - box[0]) * (box[3] - box[1])


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    height, width = (
        apply("arith.minimumf", a[i + 2], b[i + 2]) - apply("arith.maximumf", a[i], b[i]) for i in (0, 1)
    )
    shared = height * width
    is_above = (shared / (_area(a) + _area(b) - shared)).compare("ogt", threshold)
    return is_above & height.compare("ogt", 0) & width.compare("ogt", 0)


def _candidates(
    r: Writer, scores: Tensor, row: Sequence[Index], floor: Tensor | None
) -> tuple[Tensor, Index]:
    """The boxes whose scores are above `floor`, best first, and how many they are."""
    size = scores.shape[2]
    entries, count = Entries.of(r, size, key_type(scores.dtype), I32), r.counter(0)

    def key_at(box: Index) -> Expr:
        return sort_key(scores[[*row, box]], descending=True)

    if floor is None:
        r.fill(size, lambda box: (entries.keys[(box,)], key_at(box)))
        r.fill(size, lambda box: (entries.positions[(box,)], box))
        r.store(count, size)
    else:
        limit = r.let(sort_key(floor[()], descending=True))
        with keys_below(r, key_at, 0, size, limit) as (key, box):
            entries.put(count, key, box)
            r.store(count, count + as_index(scores[[*row, box]].compare("ogt", floor[()])))  # Not NaN.
    entries.sort(count, 0, count)
    return entries.positions, count


def non_max_suppression(
    reader: Reader,
    op: NonMaxSuppression,
    boxes: Tensor,
    scores: Tensor,
    count: Tensor,
    overlap: Tensor,
    floor: Tensor | None = None,
) -> Tensor:
    (images, classes, size), most = scores.shape, counted(reader, op.shape[2], count)
    check_sizes(reader, boxes.shape, [images, size, index(4)])
    result = Tensor((images, classes, most), I32, reader.node)
    with routine(reader, images * classes, size * _COST) as r:
        image, kind = delinearize(r.row, [images, classes])
        order, candidates = _candidates(r, scores, [image, kind], floor)
        corners = [r.array(most, boxes.dtype) for _ in range(4)]
        rank, chosen = r.counter(0), r.counter(0)
        with r.while_(below(rank, candidates) & below(chosen, most)):
            box = r.counter(as_index(order[(rank,)]))
            own = [r.let(boxes[image, box, corner]) for corner in range(4)]
            met, hits = r.counter(0), r.let(const(0, I32))

            def hit(other: Index) -> Expr:
                return _overlaps(own, [each[(met + other,)] for each in corners], overlap[()]).cast(
                    "extui", I32
                )

            with r.while_(below(met, chosen) & hits.compare("eq", 0)):
                r.store(hits, r.reduce("arith.ori", least(chosen - met, _GROUP), hit))
                r.store(met, met + _GROUP)
            with r.when(hits.compare("eq", 0)):
                for each, corner in zip(corners, own, strict=True):
                    r.store(each[(chosen,)], corner)
                r.store(result[image, kind, chosen], box)
                r.store(chosen, chosen + 1)
            r.store(rank, rank + 1)
        r.fill(most - chosen, lambda i: (result[image, kind, chosen + i], -1))
    return result
