"""Running on a Vulkan device. The conformance suite's `vulkan` configuration covers far more."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_mlir import ir
from torch_mlir.dialects import arith
from torch_mlir.dialects import tensor as tensor_ops

import quantir
from e2e_tests.builders import Fn
from quantir import arithmetic, dialects
from quantir.arithmetic import Scheme
from quantir.graph.quantization import FakeQuantize
from quantir.ir import builders, scalars
from quantir.ir.constants import constant
from quantir.ir.types import tensor_type
from quantir.runtime.gpu.devices import Device, chosen_index, find_devices
from quantir.runtime.gpu.transfers import Transfers
from test.backends.gpu import layers
from test.modules import assert_same_bits, lowered

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("dynamic", [False, True])
def test_integer_contractions_are_exact(dynamic):
    body, inputs, expected = layers.together(
        layers.linear(32, 64, 32),
        layers.linear(3, 7, 5),
        layers.attention(4, 32, 64, 32),
        layers.convolution(7, 4, 6),
        layers.convolution(8, 16, 16, groups=16),
    )
    model = layers.compiled(lowered(body, *inputs, dynamic=dynamic), "vulkan")
    for actual, wanted in zip(model(*(x.view(np.int8) for x in inputs)), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert all(contraction.integer for contraction in model.report().contractions)


def test_quantization_is_exact():
    schemes = [
        Scheme("i4"),
        Scheme("e4m3fn"),
        Scheme("i16", scaling="abs_max", qmax=127, rounding="half_away"),
    ]
    schemes += [Scheme("u8", scaling="reciprocal", precision=half) for half in ("float16", "bfloat16")]
    ties = np.float32((np.arange(-300, 300) + 0.5) * 0.1)
    x = np.stack([ties, np.nextafter(ties, np.inf), np.resize(np.float32([np.nan, np.inf, -np.inf, 0]), 600)])
    scale, block = np.full((3, 19), 0.1, np.float32), (1, 32)

    def body(x, scale):
        return [dialects.build(FakeQuantize(scheme, block), x, scale, np.int32(0)) for scheme in schemes]

    for actual, scheme in zip(
        layers.compiled(lowered(body, x, scale), "vulkan")(x, scale), schemes, strict=True
    ):
        assert_same_bits(actual, arithmetic.fake_quantize(x, scale, 0, scheme, block))


def test_a_sum_that_keeps_its_axes():
    def body(x):
        n, c, h, w = builders.loops(4)
        init = builders.filled([1, 1, 1, 2048], builders.scalar(0, x.type.element_type))
        accesses = [(x, [n, h, w, c])], [(init, [n, 0, 0, c])]
        return builders.generic(*accesses, scalars.add, parallel=2, reductions=2).result

    x = np.float32(layers.codes((1, 7, 7, 2048), np.int8))
    assert_same_bits(*layers.compiled(lowered(body, x), "vulkan")(x), x.sum((1, 2), keepdims=True))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def on_vulkan(function, *inputs, dynamic=False):
    shapes = (tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs),)
    return quantir.compile(
        Function(function), inputs, backend="vulkan", dynamic_shapes=shapes if dynamic else None
    )


def assert_like_eager(function, *inputs, dynamic=False):
    actual = on_vulkan(function, *inputs, dynamic=dynamic)(*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_serial_loop_does_not_overwrite_what_it_reads(dynamic):
    def function(x, order):
        fresh = [torch.zeros_like(x).index_put((order[start::4],), x[start::4]) for start in (0, 1)]
        return *x.sort(), x.index_put((order,), x), order.scatter(0, order, order), *fresh, x

    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(50, generator=generator), torch.randperm(50, generator=generator)
    model, expected = on_vulkan(function, *inputs, dynamic=dynamic), function(*inputs)
    for _ in range(2):  # The second call sees any write to a weight.
        torch.testing.assert_close(model(*inputs), expected, rtol=0, atol=0)


def test_reductions_of_a_constant_of_dynamic_size():
    def function(x):
        state = x.new_full((x.shape[0], 8), 2.0)
        return state.amax(), state.sum(), state.sum(0), state.long().sum(0)

    model = on_vulkan(function, torch.ones(3), dynamic=True)
    torch.testing.assert_close(model(torch.ones(5)), function(torch.ones(5)), rtol=0, atol=0)


def test_a_slice_is_computed_before_it_overwrites_its_source():
    def function(x, y):
        x, y = x + 1, y + 1
        return x.slice_scatter(x.flip(0)[1:], 0, 1), y.slice_scatter(y[:, :-1], 1, 1)

    assert_like_eager(function, torch.arange(9000.0), torch.arange(90.0).view(3, 30))


@pytest.mark.parametrize("dtype", [torch.bool, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_a_single_index_is_checked(dtype):
    def function(x, row, column):
        return x.index_put((row, column), x[0, :1]), x

    x, one = torch.eye(3, dtype=dtype), torch.tensor([1])
    model = on_vulkan(function, x, one, one + 1)
    torch.testing.assert_close(model(x, one, one + 1), function(x, one, one + 1))
    with pytest.raises(quantir.InputError, match=r"index_put.*out of range"):
        model(x, one, one + 2)


def test_one_window_that_is_shorter_than_its_axis():
    pools = torch.nn.AvgPool2d(4), torch.nn.MaxPool2d((4, 2))
    assert_like_eager(lambda x: [pool(x) for pool in pools], torch.arange(72.0).view(1, 2, 6, 6))


def test_a_transposed_and_scaled_operand_of_a_matmul():
    def function(x, scale):
        return x @ (x.mT * scale[:1]), x @ (x.mT * scale.view(1, 4, 1))

    assert_like_eager(function, torch.arange(24.0).view(2, 3, 4), torch.arange(2.0, 6))


def test_erfc_keeps_its_tail():
    x = torch.cat([torch.linspace(-5, 9, 2000), torch.tensor([torch.inf, -torch.inf, torch.nan])])
    # Vulkan allows exp(y) an error of 3 + 2|y| units, and here y reaches -81.
    torch.testing.assert_close(on_vulkan(torch.erfc, x)(x), x.erfc(), rtol=2e-5, atol=0, equal_nan=True)


def test_empty_reductions():
    assert_like_eager(lambda x: (x.sum(1), x.prod(1), x @ x.T), torch.ones(2, 0))


def test_float64_functions_that_spirv_lacks_are_refused():
    x = torch.arange(4, dtype=torch.float64).square()
    assert_like_eager(lambda x: x.sqrt().round(), x)
    with pytest.raises(quantir.UnsupportedError, match=r"`exp`.*needs float64 `exp`"):
        on_vulkan(torch.exp, x)


LONG = 70_001


def test_a_scan_and_an_arg_max_longer_than_mesa_allows():
    assert_like_eager(lambda x: (x.cumsum(1), x.argmax(1)), torch.arange(2 * LONG).view(2, -1) % (LONG + 9))


@pytest.mark.slow
def test_other_loops_longer_than_mesa_allows():
    def function(x, order, image, codes):
        scattered = x[0].index_put((order,), x[1], accumulate=True), (x[0] > 9).index_put((order,), x[1] < 9)
        pooled = torch.nn.functional.max_pool2d(image, 260, 2)
        return *scattered, pooled, *image.sort(stable=True), torch._int_mm(codes, codes.T)

    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(LONG, generator=generator)
    image = torch.randn(2, 262, 262, generator=generator)
    codes = torch.randint(-128, 128, (32, 69_632), dtype=torch.int8, generator=generator)
    assert_like_eager(function, torch.stack([torch.arange(LONG), order]), order, image, codes)


@pytest.mark.parametrize(
    ("function", "longest"),
    [(lambda x: x.sum(1), 65_500), pytest.param(lambda x: x.cumsum(1), 32_700, marks=pytest.mark.slow)],
)
def test_a_dynamic_loop_is_finished_or_refused(function, longest):
    x = torch.arange(2 * LONG).view(2, -1)
    model = on_vulkan(function, x, dynamic=True)
    if "llvmpipe" in find_devices("vulkan")[chosen_index()].name:
        with pytest.raises(quantir.UnsupportedError, match=r"`(cum)?sum.*65,535 iterations"):
            model(x)
    assert torch.equal(model(x[:, :longest]), function(x[:, :longest]))


def test_other_devices_have_no_loop_limit():
    assert Device("vulkan", 0, "AMD Radeon RX 7900 XTX (RADV NAVI31)").loop_limit > 2**62


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_many_short_reductions_do_not_share_a_thread(dynamic):
    x = torch.arange(300 * 8 * 400.0).view(300, 2, 2, 2, 400) % 401
    assert_like_eager(lambda x: (x.sum(4), x.argmax(4)), x, dynamic=dynamic)


@pytest.mark.parametrize(
    ("rows", "dynamic"), [(LONG, False), pytest.param(16_000, True, marks=pytest.mark.slow)]
)
def test_long_float_sums_are_as_accurate_as_eager(rows, dynamic):
    def function(x):
        return x[:, :2].sum(), x.sum(0), x[:, :2].T @ x[:, :2]

    x = torch.full((rows, 4), 0.1)
    x[5, 2:], x[-1, 3] = torch.inf, -torch.inf
    for actual, exact in zip(on_vulkan(function, x, dynamic=dynamic)(x), function(x.double()), strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=2**-23, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "decades"), [(np.float32, 15), (np.float64, 140)])
def test_remainders_are_exact(dtype, decades):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(2, 999)) * 10.0 ** random.integers(-decades, decades, (2, 999))).astype(dtype)
    x[:5], y[:5] = [np.inf, 1, 1, np.nan, -6], [1, np.inf, 0, 1, 3]
    model = on_vulkan(lambda x, y: (x.fmod(y), x.remainder(y)), torch.from_numpy(x), torch.from_numpy(y))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(model(x, y), (np.fmod(x, y), np.remainder(x, y)))


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(800.0).view(100, 8))

    def forward(self, ids):
        return torch.nn.functional.embedding(ids, self.table).cumsum(0)


@pytest.fixture(scope="module")
def lookup():
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    return quantir.compile(Lookup(), (torch.tensor([1, 2, 3]),), backend="vulkan", dynamic_shapes=dynamic)


def test_a_bad_index_raises_and_the_model_stays_usable(lookup):
    for bad in (100, -101, 1 << 32):
        with pytest.raises(quantir.InputError, match="out of range"):
            lookup(torch.tensor([5, bad]))
    ids = torch.tensor([99, 0, 7, 7])
    assert torch.equal(lookup(ids), Lookup()(ids))


def test_calls_from_many_threads_and_pickling(lookup):
    batches, copy = (
        [torch.arange(size, 2 * size) for size in range(2, 18)],
        pickle.loads(pickle.dumps(lookup)),
    )
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(copy, batches), map(Lookup(), batches)))


def test_a_saved_model_runs_without_the_compiler(lookup, tmp_path):
    lookup.save(path := tmp_path / "lookup.quantir")
    script = (
        "import sys, numpy, quantir\n"
        "assert quantir.load(sys.argv[1])(numpy.array([1, 2]))[1, 0] == 24\n"
        "assert not {'torch', 'torch_mlir', 'iree.compiler'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


def test_dlpack_shares_memory_both_ways():
    """IREE's CPU driver stands in for CUDA and ROCm, whose tensors take the same path."""
    import iree.runtime

    transfers = Transfers(iree.runtime.get_device("local-sync"))
    tensor = torch.arange(64.0).view(4, 16).bfloat16()
    back = torch.from_dlpack(transfers.lend(transfers.borrow(tensor), tensor.__dlpack_device__()))
    assert back.data_ptr() == tensor.data_ptr()
    assert torch.equal(back.view(torch.bfloat16), tensor)


@pytest.mark.parametrize(("view", "shared"), [(np.s_[16:], True), (np.s_[1:], False), (np.s_[::2], False)])
def test_a_misaligned_or_strided_device_tensor_is_copied(view, shared):
    import iree.runtime

    transfers, tensor = Transfers(iree.runtime.get_device("local-sync")), torch.arange(64).int()[view]
    back = torch.from_dlpack(transfers.lend(transfers.borrow(tensor), tensor.__dlpack_device__()))
    assert back.data_ptr() % 64 == 0 and (back.data_ptr() == tensor.data_ptr()) == shared
    assert torch.equal(back, tensor)


def test_a_condition_on_a_dynamic_size_reaches_a_kernel():
    def fn(m, x):
        return torch.where(torch.scalar_tensor(x.shape[0] == 3, dtype=torch.bool), x, -x)

    sizes = (({0: torch.export.Dim.DYNAMIC},),)
    compiled = quantir.compile(Fn(fn), (torch.ones(5),), dynamic_shapes=sizes, backend="vulkan")
    for x in (torch.arange(3.0), torch.arange(4.0)):
        assert torch.equal(compiled(x), fn(None, x))


@pytest.mark.parametrize("count", [2, 19])
def test_a_tensor_of_run_time_sizes(count):
    def body(x):
        i64 = ir.IntegerType.get_signless(64)
        sizes = [builders.affine_size(builders.size(x, i % 2), offset=i) for i in range(count)]
        return tensor_ops.from_elements(
            tensor_type([1, count], i64), [scalars.convert(size, i64) for size in sizes]
        )

    x = np.zeros((3, 50), np.float32)
    (sizes,) = layers.compiled(lowered(body, x, dynamic=True), "vulkan")(x)
    assert sizes.tolist() == [[x.shape[i % 2] + i for i in range(count)]]


def test_a_running_sum_keeps_an_infinity():
    x = torch.tensor([1, 1e9, torch.inf, 2])
    compiled = quantir.compile(Fn(lambda m, x: x.cumsum(0)), (x,), backend="vulkan")
    assert torch.equal(compiled(x), x.cumsum(0))


def test_a_reduction_of_a_choice_that_a_constant_settles():
    def body(x, y):
        always = constant(np.broadcast_to(True, (2, 3)))
        chosen = builders.elementwise([always, x, y], x.type.element_type, scalars.select)
        zero = builders.scalar(0, x.type.element_type)
        return builders.reduced([(chosen, builders.loops(2))], [2], zero, scalars.add, 1)

    x = np.arange(6).reshape(2, 3)
    assert list(*layers.compiled(lowered(body, x, x), "vulkan")(x, -x)) == [3, 12]


@pytest.mark.parametrize(
    ("op", "neutral"),
    [
        (arith.maxui, np.int8(0)),
        (arith.minui, np.int8(-1)),
        (arith.addi, np.int32(0)),
        (arith.mulf, np.float32(1)),
        (arith.maximumf, np.float32(-np.inf)),
    ],
)
def test_a_reduction_of_an_op_that_a_constant_makes_a_copy(op, neutral):
    def body(x):
        same = builders.elementwise([x, constant(np.asarray(neutral))], x.type.element_type, op)
        zero = builders.scalar(0, x.type.element_type)
        return builders.reduced([(same, builders.loops(2))], [2], zero, scalars.add, 1)

    x = np.arange(6, dtype=neutral.dtype).reshape(2, 3)
    assert list(*layers.compiled(lowered(body, x), "vulkan")(x)) == [3, 12]


JOIN = """
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %twice = arith.addf %a, %a : tensor<?xf32>
  %joined = tensor.concat dim(0) %twice, %b : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %joined : tensor<?xf32>
}
"""


def test_iree_cannot_bind_a_tensor_that_is_empty_at_run_time():
    """The fault that `empty_bindings` works around, with IREE alone."""
    import iree.compiler
    import iree.runtime

    code = iree.compiler.compile_str(JOIN, extra_args=["--iree-hal-target-device=vulkan"])
    join = iree.runtime.load_vm_flatbuffer(code, driver="vulkan").main
    ones = np.ones(2, np.float32)
    assert list(join(ones, ones).shape) == [4]
    with pytest.raises(ValueError, match="empty buffer range"):
        join(ones[:0], ones)
