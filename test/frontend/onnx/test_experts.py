"""MoE and QMoE, against ONNX Runtime, and against NumPy where its CPU kernels lack a feature."""

import functools

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, ints, randn, runtime, side_by_side, u8, use
from test.frontend.onnx.oracles import assert_gives, assert_like, assert_refused, saved_bytes

contrib = functools.partial(use, domain="com.microsoft")
EXPERTS, WIDTH = 3, 32
X, LOGITS = randn(5, WIDTH), randn(5, EXPERTS, seed=1)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
SWIGLU |= {"activation_alpha": 1.702, "activation_beta": 1.0}


def quantized(bits=4, blocks=(), zero_points=False, more=(), x=X, logits=LOGITS, width=WIDTH, **attributes):
    inputs, zeros = [], []
    for seed, rows in enumerate((width * (1 + ("swiglu_fusion" in attributes)), width)):
        scales = (1 + abs(randn(EXPERTS, rows, *blocks, seed=seed))) / 2 ** (bits + 2)
        inputs += [ints(u8, EXPERTS, rows, width * bits // 8, seed=seed), scales, randn(EXPERTS, rows)]
        zeros.append(Fixed(ints(u8, *scales.shape[:-1], -(-scales.shape[-1] * bits // 8), seed=2)))
    attributes |= {"block_size": width // blocks[0]} if blocks else {}
    attributes = {"k": 2, "normalize_routing_weights": 1, "expert_weight_bits": bits} | attributes
    optional = [None] * 3 + (zeros if zero_points else [None] * 2) + [None, *more]
    return contrib("QMoE", x, logits, *map(Fixed, inputs), *optional, **attributes)


def plain(*rows):
    return [randn(EXPERTS, count, WIDTH, seed=seed) / 6 for seed, count in enumerate(rows)]


def test_quantized_experts_take_any_number_of_tokens():
    model, _ = side_by_side([quantized(x=Dynamic(X[None], (0, 1)), logits=Dynamic(LOGITS, (0,)), **SWIGLU)])
    compiled = quantir.compile(model)
    for batch, length in ((1, 1), (2, 9)):
        args = randn(batch, length, WIDTH), randn(batch * length, EXPERTS, seed=1)
        np.testing.assert_allclose(compiled(*args)[0], runtime(model)(*args)[0], 1e-4, 1e-5, strict=True)
    with pytest.raises(quantir.InputError):
        compiled(X[None], LOGITS[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "one",
    [
        quantized(8, activation_type="gelu", k=1),
        quantized(4, (2,), activation_type="silu", k=3),
        quantized(4, (2,), zero_points=True, **SWIGLU),
        quantized(4, zero_points=True, activation_type="identity"),
        quantized(logits=np.rint(LOGITS / 2), k=1),
        quantized(2, (2,), zero_points=True),
        quantized(more=[abs(LOGITS[::-1])]),
        quantized(more=[abs(LOGITS[::-1])], normalize_routing_weights=0),
        contrib("MoE", X, LOGITS, *(each for weight in plain(WIDTH, WIDTH) for each in (weight, None)), k=2),
        contrib("MoE", X, LOGITS, Fixed(plain(2 * WIDTH)[0]), None, Fixed(plain(WIDTH)[0]), k=2, **SWIGLU),
    ],
)
def test_experts_match_onnx_runtime(one):
    assert_like(runtime, one)


def mixed(first, second, activate, shares=None):
    """Each token's two best experts, by default with their shares of a softmax over all."""
    if shares is None:
        shares = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True) * (np.argsort(np.argsort(-LOGITS)) < 2)
    return f32(np.einsum("te,eth->th", shares, activate(X @ f32(first).mT) @ f32(second).mT))


def gated(hidden):
    gate, linear = np.split(hidden, 2, -1)
    return gate / (1 + np.exp(-gate)) * linear


def test_a_gate_may_be_a_third_layer_or_half_of_the_first():
    first, second, third = plain(WIDTH, WIDTH, WIDTH)
    both = np.concatenate([first, third], 1)
    apart = contrib("MoE", X, LOGITS, first, None, second, None, third, k=2, activation_type="silu")
    joined = contrib("MoE", X, LOGITS, both, None, second, k=2, activation_type="swiglu", swiglu_fusion=2)
    assert_gives([(one, mixed(both, second, gated)) for one in (apart, joined)], atol=1e-5)


@pytest.mark.slow
def test_the_sparse_mixer_shares_only_among_near_ties():
    (first, second), logits = plain(WIDTH, WIDTH), np.tile(f32([1, 3.95, 4]), (5, 1))
    one = contrib("MoE", X, logits, first, None, second, k=2, use_sparse_mixer=1, activation_type="identity")
    shares = np.tile([0, 1, 1 / (1 + np.exp(-0.05))], (5, 1))
    assert_gives([(one, mixed(first, second, lambda x: x, shares))], atol=1e-5)


@pytest.mark.slow
def test_three_bit_codes_run_across_bytes():
    codes, scales = ints(u8, EXPERTS, WIDTH, WIDTH, hi=7), abs(randn(EXPERTS, WIDTH, 1)) / 8
    bits = np.unpackbits(codes[..., None], -1, count=3, bitorder="little").reshape(EXPERTS, WIDTH, -1)
    layer, weight = [Fixed(np.packbits(bits, -1, "little")), Fixed(scales), None], (f32(codes) - 4) * scales
    one = contrib("QMoE", X, LOGITS, *layer, *layer, k=2, expert_weight_bits=3, block_size=32)
    assert_gives([(one, mixed(weight, weight, lambda x: x.clip(0)))], atol=1e-5)


@pytest.mark.slow
def test_experts_of_small_floats():
    overall, fp8 = f32([0.1, 0.2, 0.05]), randn(EXPERTS, WIDTH, WIDTH).astype(float8_e4m3fn)
    packed, powers = (
        ints(u8, EXPERTS, WIDTH, WIDTH // 2),
        2.0 ** ints(np.int8, EXPERTS, WIDTH, 2, lo=-3, hi=0),
    )
    fp4 = f32(np.stack([packed & 15, packed >> 4], -1).reshape(fp8.shape).view(float4_e2m1fn))
    squares, each = f32(powers[:, :2]) / 4, overall[:, None, None]

    def case(weight, codes, scales, overall=None, **attributes):
        layer = [given if given is None else Fixed(given) for given in (codes, scales, None)]
        more = [] if overall is None else [*[None] * 7, Fixed(overall), Fixed(overall)]
        one = contrib("QMoE", X, LOGITS, *layer, *layer, *more, k=2, **attributes)
        return one, mixed(weight, weight, lambda x: x.clip(0))

    nested = packed, powers.astype(float8_e4m3fn), overall
    assert_gives(
        [
            case(f32(fp8) * each, fp8, None, overall, quant_type="fp8"),
            case(
                f32(fp8) * squares.repeat(16, 1).repeat(16, 2), fp8, squares, quant_type="fp8", block_size=16
            ),
            case(
                fp4.mT * powers[..., :1] * each,
                packed,
                powers[..., :1].astype(float8_e8m0fnu),
                overall,
                quant_type="fp4",
            ),
            case(fp4.mT * powers.repeat(16, 2) * each, *nested, quant_type="nvfp4"),
            case(fp4 * powers.repeat(16, 2) * each, *nested, quant_type="nvfp4", weights_prepacked=1),
        ],
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.slow
def test_the_weights_of_experts_stay_narrow(tmp_path):
    compiled = quantir.compile(side_by_side([quantized(4, (8,), x=randn(5, 512), width=512)])[0])
    assert saved_bytes(compiled, tmp_path) < 0.75 * EXPERTS * 2 * 512**2


@pytest.mark.parametrize(
    ("one", "error", "cause"),
    [
        (quantized(k=4), quantir.InvalidModelError, "its k is 4"),
        (quantized(expert_weight_bits=8), quantir.ShapeError, "do not hold 32 codes"),
        (quantized(weights_prepacked=1), quantir.UnsupportedError, "weights_prepacked"),
        (quantized(quant_type="wfp4afp8"), quantir.UnsupportedError, "wfp4afp8"),
    ],
)
def test_bad_experts_are_refused(one, error, cause):
    assert_refused(one, error, cause)
