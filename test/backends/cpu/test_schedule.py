"""What is fused, shared and reused: each model gives eager's answer with no more kernels than it needs."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import quantir
from quantir.backends.cpu import CpuOptions, emit_assembly
from quantir.backends.cpu.schedule.memory import plan_memory
from quantir.backends.cpu.schedule.steps import schedule
from quantir.ir.context import entered
from quantir.loops.reader import read_module
from test.backends.cpu.formulas import Formula, check, lowered, whole


def tiled(program):
    return [kernel for kernel in program.kernels if kernel.multiply_adds]


@pytest.mark.parametrize(
    "function", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (77,))], ids=["softmax", "layer_norm"]
)
def test_row_wise_stages_are_one_kernel(function):
    assert len(check(function, whole(3, 200, 77), exact=False).kernels) == 1


def test_a_stage_that_reads_other_rows_starts_a_new_kernel():
    def function(x):
        centred = x - x.amax(1, keepdim=True)
        return centred + centred.T

    assert len(check(function, whole(300, 300)).kernels) > 1


def test_a_branching_epilogue_fuses_through_a_transpose():
    weight = whole(40, 96, seed=1)

    def function(x):
        y = (x @ weight).view(50, 3, 32).transpose(0, 1)
        return y * y.clamp(0, 6) + 1

    assert len(check(function, whole(50, 40)).kernels) == 1


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_one_row_applies_a_groups_scale_to_sums(target):
    codes, scales = whole(384, 128, seed=1).to(torch.int8), 2 ** whole(384, 4, seed=2)

    def function(x):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel_group
        return F.linear(x, dequantize(codes, scales, None, -8, 7, torch.int8, 32, torch.float32))

    check(function, whole(1, 128))
    assembly = emit_assembly(*lowered(function, whole(1, 128)), CpuOptions(target))
    assert "vpsrad" in assembly
    assert "vmulps" not in assembly


def test_a_product_with_two_readers_is_computed_once():
    weight = whole(40, 96, seed=1)
    program = check(lambda x: (y := x @ weight) + y.flip(0), whole(50, 40))
    assert len(tiled(program)) == 1


def test_two_products_that_meet_share_a_kernel():
    gate, up = whole(40, 70, seed=1), whole(40, 70, seed=2)
    assert len(check(lambda x: (x @ gate).relu() * (x @ up), whole(50, 40)).kernels) == 1


def test_products_that_meet_at_different_sums_do_not():
    first, second = whole(48, 48, seed=1), whole(48, 48, seed=2)
    assert len(tiled(check(lambda x: (x @ first).relu().T * (x @ second), whole(48, 48)))) == 2


def test_equal_layers_share_their_code_but_not_their_weights():
    weights = [whole(32, 32, seed=seed).sign() for seed in range(6)]

    def function(x):
        for weight in weights:
            x = (x @ weight).clamp(-4, 4)
        return x

    assert len(check(function, whole(24, 32)).kernels) == 6
    assembly = emit_assembly(*lowered(function, whole(24, 32)), CpuOptions())
    assert assembly.count("\nkernel_") == 1


@pytest.mark.parametrize("target", [None, "portable"])
def test_views_and_edges_of_dynamic_sizes_stay_in_bounds(target):
    def function(x):
        joined = torch.cat([F.pad(x, (2, 1)), x[:, 1::2], x.flip(1)], 1)
        return joined - joined.amax(1, keepdim=True) + joined.sum(0)

    inputs = [whole(rows, columns) for rows, columns in [(5, 9), (2, 16), (3, 67), (70, 4)]]
    check(function, *inputs, dynamic=(0, 1), target=target, isolate_buffers=True)


def test_a_long_chain_is_cut_into_kernels():
    def function(x):
        for _ in range(80):
            x = (x * 2 - x).abs().neg()
        return x

    assert len(check(function, whole(300, 300)).kernels) < 12


def test_a_float_sum_is_the_same_whatever_thread_count_it_was_compiled_for():
    x = torch.randn(257, 1000, generator=torch.Generator().manual_seed(0))
    sums = {quantir.compile(Formula(torch.sum), (x,), threads=threads)(x).item() for threads in (1, 2, 7)}
    assert len(sums) == 1 and sums.pop() == pytest.approx(x.double().sum().item(), abs=1e-2)


@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_a_sum_over_batches_joins_the_product(dynamic):
    weight, scales = whole(5, 16, 70, seed=1), whole(5, 1, 70, seed=2)

    def function(x):
        return (x.unflatten(1, (5, 16)).transpose(0, 1) @ weight * scales).sum(0).relu()

    program = check(
        function, whole(50, 80), *[whole(3, 80)] * len(dynamic), dynamic=dynamic, isolate_buffers=True
    )
    assert not program.kernels[-1].description.startswith("loops")


SEGMENTED = {
    "concatenation": lambda x: torch.cat([x[:, :3], x.relu(), x[:, 1:2], -x], 1),
    "padding": lambda x: F.pad(x, (5, 40), value=7.0),
    "reflection": lambda x: F.pad(x, (2, 3), mode="reflect"),
    "window": lambda x: F.avg_pool1d(x, 32, 1, 16),
    "strided_window": lambda x: F.max_pool2d(x[None], (1, 5), (1, 2), (0, 2), dilation=2),
    "triangle": lambda x: x.tril(1) + F.pad(x, (2, -2)),
}


@pytest.mark.parametrize("name", SEGMENTED)
def test_a_loop_is_cut_where_its_guards_change(name):
    check(SEGMENTED[name], whole(3, 2100))
    check(SEGMENTED[name], *(whole(3, length) for length in (77, 5, 16, 4100)), dynamic=[1])


def test_a_concatenation_is_copied_without_masks():
    function = lambda x: torch.cat([x[:, :4], x, x[:, :16]], 1)  # noqa: E731
    assert "maskmov" not in emit_assembly(*lowered(function, whole(50, 64)), CpuOptions("x86-64-v3"))


def test_a_transposition_in_blocks_reaches_the_ragged_end():
    check(lambda x: x.mT + 1, whole(2, 101, 37))
    check(lambda x: x.mT + 1, whole(2, 101, 37), whole(2, 3, 37), dynamic=[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_symbolic_batch_may_be_one_row(dtype):
    weight = whole(48, 70, seed=1).to(dtype)
    check(lambda x: x @ weight.float(), *(whole(rows, 48) for rows in (50, 1, 2, 7)), dynamic=[0])


def test_a_wide_pool_takes_its_axes_in_turn():
    def function(x):
        return F.max_pool2d(x, (9, 13), (1, 2), (4, 6), ceil_mode=True)

    assert "31x31" not in str(lowered(lambda x: F.avg_pool2d(x, 31, 1, 15), whole(1, 2, 40, 40))[0])
    check(function, whole(1, 2, 20, 41) * whole(1, 2, 20, 41, seed=1) * whole(1, 2, 20, 41, seed=2) - 70)


def test_a_row_that_is_concatenated_stays_in_its_kernel():
    def function(x):
        centred = x - x.amax(1, keepdim=True)
        circle = torch.cat([centred, centred[:, :1]], 1)
        return circle * circle.flip(1) + circle.sum(1, keepdim=True)

    assert len(check(function, whole(400, 256)).kernels) == 1


def test_a_short_real_transform_is_one_kernel():
    def function(x):
        return torch.view_as_real(torch.fft.rfft(x)) / 512

    assert len(check(function, whole(100, 512), exact=False).kernels) == 1


def test_rows_that_are_shifted_by_a_concatenation_start_a_new_kernel():
    def function(x):
        centred = x - x.amax(1, keepdim=True)
        return centred * torch.cat([centred[-1:], centred[:-1]])

    assert len(check(function, whole(400, 256)).kernels) > 1


def centred_again_and_again(x):
    for _ in range(3):
        x = (x - x.amax()).abs()
    return x


@pytest.mark.parametrize(
    ("function", "overwritten"),
    [
        (centred_again_and_again, 2),
        (lambda x: (y := x - x.amax()) * y.flip(0) - y.amin(), 0),
        (lambda x: (y := x - x.amax()) * y[7] - y.amin(), 0),
    ],
    ids=["in_place", "mirrored", "one_element"],
)
def test_a_kernel_writes_over_only_what_it_reads_in_place(function, overwritten):
    x = whole(100_003)
    check(function, x)
    check(function, x, x[:77], dynamic=[0])
    module, signature = lowered(function, x)
    with entered(module):
        graph = schedule(read_module(module, signature), CpuOptions())
    assert len(plan_memory(graph, isolate=False).homes) == overwritten
