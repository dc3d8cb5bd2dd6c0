"""Mixtures of experts compile as one expert in a loop, and give what transformers gives."""

import copy
import pickle

import pytest
import torch
from torch.export import Dim

import quantir
from quantir.frontend.huggingface.experts import ExpertLayers
from quantir.frontend.huggingface.mixtures import StackedExperts, stack_float_experts
from test.checkpoint_writers import gptq, write_model
from test.llm.helpers import tiny_model
from test.quantizer.models import token_ids

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": EXPERTS,
    "gpt_oss": EXPERTS,
}
TEXT = token_ids(2, 9)


def mixture(name, **options):
    model = tiny_model(name, **{"num_hidden_layers": 1, "use_cache": False} | MIXTURES[name] | options)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_()
    return model


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(rows, count=4):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 32, generator=generator)
    weights, numbers = torch.rand(rows, count, generator=generator).topk(2)
    return x, numbers, weights


def compile_for_rows(experts):
    rows = {0: Dim("rows", min=1, max=16)}
    return quantir.compile(experts, routed(3), dynamic_shapes=(rows, rows, rows), cache=False)


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


@pytest.mark.parametrize("name", MIXTURES)
def test_stacked_experts_compute_what_transformers_does(name):
    stacked = copy.deepcopy(model := mixture(name))
    stack_float_experts(stacked)
    assert isinstance(experts_of(stacked), StackedExperts)
    assert_close(pickle.loads(pickle.dumps(stacked))(TEXT).logits, model(TEXT).logits)


@pytest.mark.parametrize("kind", ["gpt_oss", "gptq"])
def test_a_row_has_the_same_bits_whatever_the_other_rows_are(kind, tmp_path):
    if kind == "gptq":
        reference = write_model(tmp_path, mixture("mixtral"), gptq(group_size=16))
        model = quantir.load_checkpoint(tmp_path)
    else:
        stack_float_experts(model := copy.deepcopy(reference := mixture(kind)))
    compiled, inputs = compile_for_rows(experts_of(model)), routed(16)
    assert len(compiled.report()) == len(experts_of(model).expert.layers)
    together = compiled(*inputs)
    assert_close(together, experts_of(reference)(*inputs))
    for rows in (slice(0, 1), slice(9, 10), slice(3, 6), slice(7, 16)):
        assert torch.equal(compiled(*(each[rows] for each in inputs)), together[rows])


def test_only_chosen_experts_are_read_and_one_may_be_chosen_twice():
    reference = experts_of(model := mixture("mixtral"))
    reference.down_proj[2] = torch.nan
    x, _, weights = routed(3)
    numbers = torch.tensor([[3, 3], [1, 0], [3, 1]])
    wanted = reference(x, numbers, weights)
    stack_float_experts(model)
    assert_close(compile_for_rows(experts_of(model))(x, numbers, weights), wanted)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_keep_their_16_bits(name, tmp_path):
    (model := mixture(name)).bfloat16().save_pretrained(tmp_path)
    loaded = quantir.load_checkpoint(tmp_path)
    assert experts_of(loaded).expert.layers.down_proj.narrow_weight.codes.dtype == torch.bfloat16
    assert_close(experts_of(loaded)(*routed(5)), experts_of(model.float())(*routed(5)))


def test_experts_that_differ_stay_a_layer_each(tmp_path):
    reference = write_model(tmp_path, mixture("mixtral"), gptq(group_size=16), ("w1", "w3", "0.w2", "2.w2"))
    experts = experts_of(quantir.load_checkpoint(tmp_path))
    assert isinstance(experts, ExpertLayers)
    assert_close(compile_for_rows(experts)(*routed(5)), experts_of(reference)(*routed(5)))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in MIXTURES])
@pytest.mark.parametrize("stacks", [False, True])
def test_a_whole_model_compiles(name, stacks):
    compiled = copy.deepcopy(model := mixture(name))
    if stacks:
        stack_float_experts(compiled)
    tokens = {"input_ids": {1: Dim.AUTO}}
    compiled = quantir.compile(compiled, (), {"input_ids": TEXT}, dynamic_shapes=tokens, cache=False)
    assert_close(compiled(input_ids=TEXT[:, :7])["logits"], model(TEXT[:, :7]).logits)
