"""Values at which a plausible formula is wrong: tails, huge quotients, sign bits and mixed dtypes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import special

from e2e_tests.builders import INF, NAN, aten, ints, randn
from test.frontend.torch.eager import assert_like_eager

FLOATS = [torch.float32, torch.float64]
slow = pytest.mark.slow


def magnitudes(dtype):
    """Both signs of the whole range of normal numbers, more densely near 1."""
    limit = torch.tensor(torch.finfo(dtype).max).log10().item() if dtype == torch.float32 else 308
    powers = torch.cat([torch.linspace(2 - limit, limit - 2, 39), torch.linspace(-3, 3, 91)])
    x = torch.cat([10 ** powers.double(), torch.tensor([0, 88.9, 89.3, 709.9, INF, NAN])]).to(dtype)
    return torch.cat([x, -x])


TAILS = {
    **{name: getattr(torch, name) for name in ["erf", "erfc", "exp", "exp2", "expm1", "log1p", "sigmoid"]},
    **{name: getattr(torch, name) for name in ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]},
    **{name: getattr(torch, name) for name in ["sin", "cos", "tan", "asin", "acos", "atan"]},
    **{name: getattr(torch, name) for name in ["log", "log2", "log10", "rsqrt", "frac"]},
    **{name: getattr(F, name) for name in ["softplus", "logsigmoid", "silu", "mish", "elu", "celu", "selu"]},
    "softsign": F.softsign,
    **{name: getattr(special, name) for name in ["entr", "erfinv", "ndtri", "log_ndtr"]},
    "erfcx": lambda x: special.erfcx(x.clamp(min=-8)),  # Below that, eager mode's own error grows as x * x.
    "xlog1py": lambda x: special.xlog1py(2.0, x),
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "logaddexp2": lambda x: torch.logaddexp2(x, torch.zeros_like(x)),
    "hypot": lambda x: torch.hypot(x, x),
    "cube_root": lambda x: x ** (1 / 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)])
def test_functions_keep_their_relative_accuracy_in_the_tails(dtype):
    """Eager mode is given a number at a time, since its vector kernels overflow sooner than C's functions."""
    x, limits = magnitudes(dtype), torch.finfo(dtype)

    def function(x):
        if torch.compiler.is_exporting():
            return {name: each(x) for name, each in TAILS.items()}
        return {name: torch.stack([each(number) for number in x]) for name, each in TAILS.items()}

    assert_like_eager(function, x, rtol=100 * limits.eps, atol=100 * limits.tiny)


@pytest.mark.parametrize("dtype", [*FLOATS, pytest.param(torch.bfloat16, marks=slow)])
def test_remainders_are_exact(dtype):
    x = torch.tensor([1e18, -1e17, 3e9, 16777215, 1, 5.5, -6, 0.3, 1e-12, 0, INF, NAN], dtype=dtype)
    y = torch.tensor([3.7, 0.1, -0.3, 2, 1e-9, -1e15, 0, INF, -INF], dtype=dtype)[:, None]
    assert_like_eager(lambda x, y: {"fmod": x.fmod(y), "remainder": x % y, "by_number": x % 0.7}, x, y)


@slow
def test_ldexp_takes_exponents_beyond_the_range_of_its_dtype():
    x, exponents = torch.tensor([1e-40, 1.5, 3e38, 0]), torch.tensor([[0], [130], [260], [-260], [-999]])
    assert_like_eager(torch.ldexp, x, exponents)


@slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16])
def test_frexp_and_nextafter_cover_subnormals_and_infinities(dtype):
    x = torch.cat(
        [
            magnitudes(torch.float32).to(dtype),
            torch.tensor([0.25, -0.75], dtype=dtype) * torch.finfo(dtype).tiny,
        ]
    )
    assert_like_eager(
        lambda x, y: (tuple(x.frexp()), x.nextafter(y)), x, x.new_tensor([[0], [INF], [-1], [NAN]])
    )


@slow
def test_nans_go_where_eager_mode_sends_them():
    def function(x):
        ones, rows = torch.ones_like(x), x.new_zeros(x.shape, dtype=torch.int64)
        return {
            "unread_bias": (torch.addmm(x, ones, ones, beta=0), torch.addmv(x[0], ones, ones[0], beta=0)),
            "unread_batch_bias": [
                op(x, ones[None], ones[None], beta=0) for op in (torch.baddbmm, torch.addbmm)
            ],
            "running": (*x.cummax(1), *x.cummin(0), x.logcumsumexp(1)),
            "medians": (x.median(1).values, x.nanmedian(1).values),
            "scattered": [x.scatter_reduce(0, rows, x.t(), kind) for kind in ("amax", "amin")],
            "margins": [
                F.multi_margin_loss(x, rows[0] + 2, reduction="none"),
                F.multilabel_margin_loss(x, rows + torch.tensor([2, 3, -1, 0]), reduction="none"),
            ],
            "pool": F.max_pool2d(x[None], 2, 1, return_indices=True),
            "adaptive_pool": F.adaptive_max_pool2d(x[None], 3, return_indices=True),
        }

    x = torch.tensor([[NAN, NAN, 1, 2], [3, NAN, 2, 2], [1, 0, -INF, -INF], [5, 5, -INF, -INF]])
    assert_like_eager(function, x, rtol=1e-6)


def _ordering(x):
    return {
        "sort": tuple(x.sort(stable=True)),
        "descending": tuple(x.sort(descending=True, stable=True)),
        "extremes": (x.amax(1), x.amin(1), *x.max(0), *x.min(0), *x.aminmax()),
        "pairs": (torch.maximum(x, x.flip(1)), torch.minimum(x, x.flip(1)), x < x.flip(1), x >= x.flip(1)),
        "running": (*x.cummax(1), *x.cummin(1), x.mode(1).values),
        "scattered": [
            x.scatter_reduce(1, x.long() % 2, x.flip(0), kind) for kind in ("amax", "amin", "prod")
        ],
        "totals": (x.sum(1), x.prod(1), x.cumsum(1), x.cumprod(1), x.any(1), x.all(1), x.count_nonzero(1)),
    }


@pytest.mark.parametrize("dtype", [torch.bool, pytest.param(torch.uint8, marks=slow)])
def test_the_top_bit_of_an_unsigned_type_is_no_sign(dtype):
    x = ints(torch.uint8, 3, 7)
    assert_like_eager(_ordering, x > 127 if dtype == torch.bool else x)


@slow
def test_unsigned_bytes_are_selected_and_divided_as_unsigned():
    def function(x):
        y = x.flip(1) | 1
        return {
            "selected": (x.topk(2).values, x.median(1).values, x.kthvalue(2).values, x.argmax(1)),
            "divided": (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y),
            "unary": (x.abs(), -x, x.relu(), x.sign(), x.clamp(100, 200), x >> 3, x**2, x.float()),
            "pooled": F.max_pool2d(x[None], 2, padding=1),
            "products": (x @ x.t(), x.sum(dtype=torch.uint8), x.cumsum(1, dtype=torch.int16)),
            "searched": (torch.searchsorted(x.sort().values, y), torch.isin(x, y)),
        }

    assert_like_eager(function, ints(torch.uint8, 4, 7))


def test_int64_never_passes_through_a_float():
    def function(x):
        pooled = F.avg_pool2d(x[None], 2, 1, 1, count_include_pad=False)
        return {"neg": -x, "abs": x.abs(), "scaled": 1 - x * 3, "pooled": pooled, "floor": x // 7}

    assert_like_eager(function, ints(torch.int64, 3, 3, lo=-(2**60), hi=2**60))


def test_accumulating_into_bool_is_an_or():
    def function(x, i, values):
        return {
            "index_put": x.index_put((i,), values, accumulate=True),
            "masked": x.index_put((x,), values[0], accumulate=True),
            "index_add": x.index_add(0, i, values),
            "scatter_add": x.scatter_add(0, i, values),
            "scatter_reduce": x.scatter_reduce(0, i, values, "sum"),
            "sum": values[:2].sum(dtype=torch.bool),
            "add": values + values,
        }

    assert_like_eager(
        function, torch.tensor([True, False, False]), torch.tensor([0, 1, 1]), torch.ones(3) > 0
    )


PROMOTING = {
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0),
    "where": lambda x, y: torch.where(x > y, x, y),
    "clamp": lambda x, y: x.clamp(min=y),
    "cat": lambda x, y: torch.cat([x.flatten(), y.flatten()]),
    "addcmul": lambda x, y: torch.addcmul(x, y, y),
    **{name: getattr(torch, name) for name in ["add", "mul", "div", "maximum", "fmin", "copysign", "eq"]},
    **{name: getattr(torch, name) for name in ["remainder", "floor_divide", "xlogy", "atan2", "ldexp"]},
}
MIXED = [torch.float16, torch.float32, torch.uint8, torch.int8, torch.bfloat16, torch.int64, torch.float64]


@pytest.mark.parametrize(
    "dtypes",
    [
        pytest.param(pair, marks=[slow] * bool(index), id=f"{pair[0]}-{pair[1]}")
        for index, pair in enumerate(itertools.pairwise(MIXED))
    ],
)
def test_operands_of_two_dtypes_promote_as_in_eager_mode(dtypes):
    """A tensor without axes promotes less than one with them."""
    x, y = ((randn(8, seed=seed).abs() * 3 + 1).to(dtype) for seed, dtype in enumerate(dtypes))
    eps = max(torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps for dtype in dtypes)

    def function(x, y):
        return {name: (op(x, y), op(y, x[0])) for name, op in PROMOTING.items()}

    assert_like_eager(function, x, y, rtol=2 * eps)
