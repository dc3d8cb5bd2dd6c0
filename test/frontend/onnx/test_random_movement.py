"""Random chains of data movement on symbolic sizes, compiled once and compared with onnx.reference."""

import random

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import i64, make_model, node, randn, reference


class Chain:
    """Each method applies one operator to the newest value, in a way that is valid for any sizes."""

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = random.Random(seed), [], {}
        self.value, self.rank = "x", 3

    def op(self, kind, *inputs, **attributes):
        names = [
            item if isinstance(item, str) else f"c{len(self.nodes)}_{i}" for i, item in enumerate(inputs)
        ]
        self.constants |= {
            name: i64(item) for name, item in zip(names, inputs, strict=True) if name is not item
        }
        self.nodes.append(node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def axis(self):
        return self.rng.randrange(self.rank)

    def transpose(self):
        return self.op("Transpose", self.value, perm=self.rng.sample(range(self.rank), self.rank))

    def regroup(self):
        """Keep some of the sizes, in any order, and leave the rest to -1."""
        kept = self.rng.sample(range(self.rank), self.rng.randrange(min(self.rank, 4)))
        sizes = [self.op("Shape", self.value, start=axis, end=axis + 1) for axis in kept]
        sizes.insert(self.rng.randint(0, len(sizes)), [-1])
        self.rank = len(sizes)
        return self.op("Reshape", self.value, self.op("Concat", *sizes, axis=0))

    def repeat_on_a_new_axis(self):
        size = self.op("Shape", self.value, start=-1)
        target = self.op("Concat", size, [1] * self.rank, axis=0)
        self.rank += 1
        return self.op("Expand", self.value, target)

    def slice(self):
        start, end, step = self.rng.choice(
            [(0, 2, 1), (-2, 2**62, 1), (0, 2**62, 2), (-1, -(2**62), -1), (0, 1, 1)]
        )
        return self.op("Slice", self.value, [start], [end], [self.axis()], [step])

    def join(self):
        return self.op("Concat", self.value, self.op("Neg", self.value), axis=self.axis())

    def pad(self):
        mode = self.rng.choice(["constant", "edge", "wrap"])
        return self.op("Pad", self.value, [self.rng.randint(0, 1) for _ in range(2 * self.rank)], mode=mode)

    def tile(self):
        axis = self.axis()
        return self.op("Tile", self.value, [1 + (i == axis) for i in range(self.rank)])

    def gather(self):
        return self.op("Gather", self.value, [-1, 0], axis=self.axis())

    def subtract_the_largest(self):
        return self.op("Sub", self.value, self.op("ReduceMax", self.value, [self.axis()]))


STEPS = [Chain.transpose, Chain.regroup, Chain.regroup, Chain.repeat_on_a_new_axis, Chain.slice, Chain.join]
STEPS += [Chain.pad, Chain.tile, Chain.gather, Chain.subtract_the_largest]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 80))]
)
def test_one_compilation_is_right_at_every_size(seed):
    chain = Chain(seed)
    for step in chain.rng.sample(STEPS, 6):
        chain.value = step(chain)
    model = make_model(
        chain.nodes, {"x": randn(2, 3, 4)}, (chain.value,), {"x": ["a", "b", 4]}, **chain.constants
    )
    compiled, oracle = quantir.compile(model), reference(model)
    for sizes in ((2, 3), (1, 1), (3, 1), (1, 5)):
        x = randn(*sizes, 4)
        np.testing.assert_array_equal(compiled(x)[0], oracle(x)[0], strict=True)
