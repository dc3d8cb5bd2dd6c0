"""Choosing among a detector's boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.movement import stack, take
from quantir.graph.op import Op, Type, Value
from quantir.graph.ordering import check_count
from quantir.graph.selection import flat_nonzero
from quantir.shape_library import compatible, show
from quantir.shape_library.symbolic import Extent, maximum, minimum


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """For each image and class, the int32 numbers of at most `count` boxes, best first, and then -1.

    `boxes` is [images, n, 4], with the low corner before the high one, and `scores` is [images, classes, n].
    Boxes are visited in the order of a descending `argsort` of their scores. One is chosen unless its
    intersection over union with one chosen earlier is above `overlap`, or its score is not above `floor`.
    """

    shape: tuple[Any, ...]

    name = "non_max_suppression"
    outlined = True

    def infer(
        self, boxes: Value, scores: Value, count: Value, overlap: Value, floor: Value | None = None
    ) -> Type:
        check_count(count)
        if scores.rank != 3 or not compatible(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
            raise ShapeError(f"the boxes {show(boxes.shape)} do not go with the scores {show(scores.shape)}")
        for data, threshold in ((boxes, overlap), (scores, floor)):
            if not data.is_float or (threshold and (threshold.rank, threshold.dtype) != (0, data.dtype)):
                raise ShapeError("its boxes and scores must be floats, and each threshold one of their type")
        return (*scores.shape[:2], self.shape[2]), np.dtype(np.int32)


def non_max_suppression(
    g: Builder, boxes: Value, scores: Value, most: Extent, overlap: Value, floor: Value | None = None
) -> Value:
    """A row of int64 for each chosen box: its image, its class and its number."""
    if boxes.rank != 3 or scores.rank != 3:
        raise ShapeError(
            f"the boxes {show(boxes.shape)} and the scores {show(scores.shape)} must have rank 3"
        )
    images, classes, size = scores.shape
    g.same(boxes.shape[0], images, "the boxes and the scores differ in their number of images")
    g.same(boxes.shape[1], size, "the boxes and the scores differ in their number of boxes")
    g.require_at_most(size, np.iinfo(np.int32).max, "there are too many boxes")
    count = g.abbreviated(maximum(minimum(most, size), 0))
    operands = boxes, scores, g.holding(count), overlap, *([] if floor is None else [floor])
    chosen = g.apply(NonMaxSuppression((images, classes, count)), *operands)
    chosen = g.reshape(chosen, [chosen.count])
    slots = flat_nonzero(g, chosen >= 0)
    row, per_image = slots / maximum(count, 1), maximum(classes, 1)
    return stack(g, [row / per_image, row % per_image, cast(g, take(g, chosen, slots, 0), np.int64)], 1)
