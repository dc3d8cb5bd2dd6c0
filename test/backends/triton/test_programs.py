"""Kernels without matrix instructions, and the host code, in Triton's interpreter."""

import random

import pytest
import torch
import torch.nn.functional as F

import quantir
from e2e_tests.builders import U8, fq, near_halves, pow2, q, randn
from test.backends.cpu.formulas import whole
from test.backends.cpu.test_random_programs import random_program
from test.backends.triton.programs import build, check, code_of, launches


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))])
def test_random_program(seed):
    function, (first, *others), dynamic = random_program(random.Random(seed), seed)
    check(function, first, others=[(x,) for x in others], dynamic=[dynamic])


def test_a_norm_with_its_residual_and_its_quantize_reads_its_input_once():
    def layer(x, y):
        normed = F.layer_norm(x + y, [100])
        return normed, q(normed, 1.0, 9, U8), normed.softmax(-1)

    compiled = check(layer, randn(7, 100), randn(7, 100, seed=2), tolerance=1e-6)
    (kernel,) = code_of(compiled).kernels
    assert (kernel.source.count("tl.store"), "for " in kernel.source) == (3, False)


def test_no_reduction_runs_inside_another():
    compiled = check(lambda x: x.logsumexp(1), randn(3, 50), dynamic=[[1]], tolerance=1e-6)
    assert [kernel.source.count("for ") for kernel in code_of(compiled).kernels] == [1, 1]


@pytest.mark.slow
def test_a_long_sum_loses_no_digits():
    x = torch.full((1 << 20,), 0.1)
    assert abs(build(torch.sum, x, dynamic=[[0]])(x).item() / x.double().sum().item() - 1) < 2e-7


def test_an_index_out_of_range_is_an_error_and_the_model_can_be_called_again():
    compiled = build(lambda table, at: table[at].cumsum(0), whole(5, 3), torch.tensor([4, 0]))
    with pytest.raises(quantir.InputError, match="an index is out of range"):
        compiled(whole(5, 3), torch.tensor([4, 1 << 40]))
    assert torch.equal(compiled(whole(5, 3), torch.tensor([1, -1])), whole(5, 3)[[1, -1]].cumsum(0))


def test_a_name_stays_text_in_the_host_code(tmp_path):
    name = r"a'\"\0Aimport os # \\"
    (source := tmp_path / "named.mlir").write_text(f"""
    func.func @main(%x: tensor<?xf32>) -> tensor<2xf32> {{
      %y = tensor.extract_slice %x[1] [2] [1] : tensor<?xf32> to tensor<2xf32> loc("{name}")
      return %y : tensor<2xf32>
    }}""")
    compiled = quantir.compile(source, backend="triton", cache=False)
    assert compiled(torch.arange(3.0))[0].tolist() == [1, 2]
    with pytest.raises(quantir.InputError, match=r"(?s)a'\".*import os # \\.*does not fit"):
        compiled(torch.arange(2.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fq(x, 0.037, 3, -100, 100),
        pytest.param(
            lambda x: torch.fake_quantize_per_channel_affine(x, pow2(3, -5), torch.ones(3).int(), 1, -8, 7),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda x: torch._fake_quantize_learnable_per_tensor_affine(x, pow2(1, -5), torch.ones(1), -8, 7),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_fake_quantize_under_torch_compile_is_one_kernel_each_way(function):
    torch.compiler.reset()
    builds, outcomes = [], []
    options = {"backend": "triton", "cache": False, "on_compile": builds.append}
    for each in (function, torch.compile(function, backend="quantir", options=options)):
        y = each(x := near_halves(0.037).reshape(4, 3, 6, 10).requires_grad_())
        outcomes.append((y, *torch.autograd.grad(y, x, randn(*x.shape))))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert [(each.program.backend, launches(each)) for each in builds] == [("triton", 1)] * 2
