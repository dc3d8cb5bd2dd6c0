"""Random operators. No oracle draws the same numbers, so the tests check their distributions and seeds.

The seeds are fixed, and each bound is at least five standard errors wide.
"""

import math
import pickle

import numpy as np
import onnx
import pytest

import quantir
from quantir.graph.random import Threefry

COUNT = 200_000


def parse(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)


def assert_distributed(numbers, cdf, resolution=0.0):
    """The Kolmogorov-Smirnov test. `resolution` is the most probability that rounding moves."""
    ordered = np.sort(numbers.ravel().astype(np.float64))
    distance = np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max()
    assert distance < 2.8 / math.sqrt(ordered.size) + resolution


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


def assert_independent(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 5 / math.sqrt(a.size)


@pytest.fixture(scope="module")
def noise():
    return quantir.compile(
        parse("""
        g (float[n, 100] x) => (float[n, 100] a, float[n, 100] b, float[n, 100] own) {
            a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
            b = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
            own = RandomUniformLike <seed = 7.0> (x)
        }""")
    )


X = np.zeros((COUNT // 100, 100), np.float32)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_the_generator_gives_the_known_answers_of_threefry(key, counter, expected):
    arrays = [np.array(word, np.uint64).view(np.int64) for word in (key, counter)]
    with np.errstate(over="ignore"):
        assert Threefry().evaluate(*arrays).view(np.uint64) == expected


def test_the_compiled_generator_equals_its_definition(noise):
    noise.seed(None)
    key = np.float64(7).view(np.int64)
    with np.errstate(over="ignore"):
        for counter in (0, -1, 1):  # The call, the op and the draw.
            key = Threefry().evaluate(np.array(key), np.array(counter))
        bits = Threefry().evaluate(np.array(key), np.arange(300)).view(np.uint64)
    np.testing.assert_array_equal(noise(X[:3])[2].ravel(), (bits >> 40) / 2**24)


def test_normal_numbers_are_independent_between_elements_ops_and_calls(noise):
    noise.seed(0)
    (a, b, own), (again, _, own_again) = noise(X), noise(X)
    assert (a.dtype, a.shape) == (X.dtype, X.shape)
    assert_distributed((a - 3) / 2, normal_cdf)
    for pair in ((a, b), (a, again), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (own, own_again)):
        assert_independent(*pair)
    assert noise(X[:0])[0].shape == (0, 100)


def test_a_seed_repeats_the_calls_for_any_number_of_threads(noise, tmp_path):
    noise.save(tmp_path / "noise.quantir")
    noise.seed(2**64 - 1)
    first = noise(X)
    unpickled, second = pickle.loads(pickle.dumps(noise)), noise(X)
    np.testing.assert_array_equal(unpickled(X), second)
    for threads in (1, 3):
        loaded = quantir.load(tmp_path / "noise.quantir", threads=threads, seed=-1)
        np.testing.assert_array_equal([loaded(X), loaded(X)], [first, second])


def test_without_a_seed_only_a_node_that_has_its_own_repeats(noise):
    runs = []
    for seed in (None, None, 5):
        noise.seed(seed)
        runs.append(noise(X[:1]))
    assert len({a.tobytes() for a, _, _ in runs}) == 3
    assert len({own.tobytes() for _, _, own in runs}) == 1


@pytest.mark.parametrize("seed", [1.5, "1", True, 2**64])
def test_a_seed_must_be_an_integer(noise, seed):
    with pytest.raises(quantir.UsageError, match="`seed` is"):
        noise.seed(seed)


def test_each_distribution_in_each_dtype():
    model = parse(f"""
    g (float[4] p, float[2, 4] logits) => (float[?] a, double[?] b, float16[?] c, double[?] d, float16[?] e,
            bool[?, 4] coins, int64[2, ?] classes, float single) <int64[2] rows = {{{COUNT}, 4}}> {{
        a = RandomUniform <shape = [{COUNT}], low = -1.0, high = 3.0> ()
        b = RandomUniform <shape = [{COUNT}], low = -1.0, high = 3.0, dtype = 11> ()
        c = RandomUniform <shape = [{COUNT}], low = 2.0, high = 3.0, dtype = 10> ()
        d = RandomNormal <shape = [{COUNT}], dtype = 11> ()
        e = RandomNormalLike <dtype = 10> (a)
        chances = Expand(p, rows)
        coins = Bernoulli <dtype = 9> (chances)
        classes = Multinomial <sample_size = {COUNT}, dtype = 7> (logits)
        first = ReduceMax <keepdims = 0> (p)
        single = RandomUniformLike(first)
    }}""")
    p, logits = np.float32([0, 0.2, 0.7, 1]), np.float32([[-np.inf, 500, 501, -np.inf], [0, -1, 2, 0]])
    *floats, coins, classes, single = quantir.compile(model, seed=0)(p, logits)
    assert [x.dtype.itemsize for x in floats] == [4, 8, 2, 8, 2]
    for x, low, high in zip(floats, (-1, -1, 2), (3, 3, 3), strict=False):
        assert low <= x.min() and x.max() < high
        assert_distributed(
            (x.astype(np.float64) - low) / (high - low), lambda u: u, 2 * np.finfo(x.dtype).eps
        )
    for x in floats[3:]:
        assert_distributed(x, normal_cdf, np.finfo(x.dtype).eps)
    assert coins.dtype == bool and not coins[:, 0].any() and coins[:, 3].all()
    np.testing.assert_allclose(coins.mean(0), p, atol=2.5 / math.sqrt(COUNT))
    shares = np.array([np.bincount(row, minlength=4) for row in classes]) / COUNT
    weights = np.exp(logits.astype(np.float64))
    np.testing.assert_allclose(shares, weights / weights.sum(1, keepdims=True), atol=2.5 / math.sqrt(COUNT))
    assert shares[0, 0] == shares[0, 3] == 0 and single.shape == () and 0 <= single < 1


def test_dropout_takes_its_mode_and_ratio_at_run_time():
    model = parse("""
    g (float[n] x, float ratio, bool training) => (float[n] y, bool[n] mask) {
        y, mask = Dropout(x, ratio, training)
    }""")
    compiled, x = quantir.compile(model, seed=0), np.arange(1, COUNT, dtype=np.float32)
    y, mask = compiled(x, 0.75, True)
    np.testing.assert_array_equal(y, 4 * x * mask)
    assert mask.mean() == pytest.approx(0.25, abs=2.5 / math.sqrt(COUNT))
    y, mask = compiled(x, 0.75, False)
    assert mask.all() and (y == x).all()


def test_the_seed_survives_lowering_to_text(tmp_path):
    model = parse("g () => (float[5] y) { y = RandomNormal <shape = [5]> () }")
    (tmp_path / "noise.mlir").write_text(str(quantir.lower(model, to="imported")))
    np.testing.assert_array_equal(*(quantir.compile(m, seed=3)() for m in (model, tmp_path / "noise.mlir")))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormalLike(x)", "must be a float type"),
        ("RandomUniform <shape = [-2]> ()", "impossible size"),
        ("Multinomial(f)", "must be a matrix"),
    ],
)
def test_a_bad_node_is_refused(node, message):
    with pytest.raises(quantir.InvalidModelError, match=message):
        quantir.compile(parse(f"g (int64[2] x, float[2] f) => (float[2] y) {{ y = {node} }}"))
