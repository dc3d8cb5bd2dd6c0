"""Random chains of views, reductions and contractions. All values are whole numbers, so results are exact."""

import random

import pytest
import torch
import torch.nn.functional as F

from quantir.runtime.targets import TARGETS, runs_here
from test.backends.cpu.formulas import check, whole

SIZES = (1, 2, 3, 4, 6, 16, 17, 24, 48, 70)


def random_step(rng, shape):
    """An op on a tensor of `shape`. It leaves axis 0, which may be dynamic, in place."""
    rank, axis = len(shape), rng.randrange(1, len(shape))
    size, seed = shape[axis], rng.randrange(100)
    order = [0, *rng.sample(range(1, rank), rank - 1)]
    factor = rng.choice([f for f in range(1, size + 1) if size % f == 0])
    start, stride = rng.randrange(size), rng.choice((1, 1, 2, 3))
    widths = (rng.randrange(3), rng.randrange(3), rng.randrange(2), 0)[: 2 * min(rank - 1, 2)]
    weight, rows = whole(shape[-1], rng.choice(SIZES), seed=seed), whole(5, seed=seed).long() % size
    steps = [
        lambda x: x.permute(order),
        lambda x: x.unflatten(axis, (factor, -1)) if rank < 5 else x.flatten(1),
        lambda x: x.flatten(axis - 1, axis) if axis > 1 else x.flatten(1),
        lambda x: x[(*[slice(None)] * axis, slice(start, None, stride))],
        lambda x: x.flip(axis),
        lambda x: x.index_select(axis, rows),
        lambda x: F.pad(x, widths, value=2),
        lambda x: torch.cat([x, x.neg().narrow(axis, 0, factor)], axis),
        lambda x: x - x.amax(axis, keepdim=True),
        lambda x: x.sum(axis, keepdim=True) + x.sum(0, keepdim=True).amin(),
        lambda x: x + x.argmax(axis, keepdim=True),
        lambda x: torch.where(x > 0, x.to(torch.int8) * 2, x.roll(1, axis)),
        lambda x: x @ weight,
        lambda x: x @ x.transpose(-1, -2) if rank > 2 and shape[-2] < 100 else x * x,
    ]
    if rank == 4:
        groups = rng.choice([g for g in (1, 2, shape[1]) if shape[1] % g == 0])
        kernel = whole(groups * rng.choice((1, 5)), shape[1] // groups, 3, rng.choice((1, 3)), seed=seed)
        steps += [
            lambda x: F.conv2d(x, kernel, None, stride, 1, 1, groups),
            lambda x: F.max_pool2d(x, 3, stride, 1),
        ] * 2
    step = rng.choice(steps)
    return (lambda x: step(x).clamp(-9, 9)) if steps.index(step) >= 8 else step


def random_program(rng, seed):
    """A function, inputs for it, and which of their axes are dynamic."""
    shape = [rng.choice(SIZES[: 10 - 2 * axis]) for axis in range(rng.randint(1, 3))]
    rng.shuffle(shape)
    dynamic = (0,) if seed % 2 else ()
    inputs = [
        whole(batch, *shape, seed=seed) for batch in ((3, 2, 19) if dynamic else (rng.choice(SIZES[:7]),))
    ]
    steps, x = [], inputs[0]
    while len(steps) < 8 and x.numel() < 200_000:
        steps.append(random_step(rng, x.shape))
        x = steps[-1](x)

    def function(x):
        for step in steps:
            x = step(x)
        return x

    return function, inputs, dynamic


@pytest.mark.parametrize("seed", range(10))
def test_random_program(seed):
    function, inputs, dynamic = random_program(rng := random.Random(seed), seed)
    target = rng.choice([name for name, each in TARGETS.items() if runs_here(each)])
    check(function, *inputs, dynamic=dynamic, target=target, isolate_buffers=seed % 3 > 0)
