"""The step, run eagerly, against transformers' own attention over the whole text."""

import pytest
import torch
import transformers

import quantir
from quantir.llm.step import Step
from quantir.llm.trial import check_step
from test.llm.helpers import ARCHITECTURES, tiny_model


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_text_read_in_pieces_gives_the_logits_of_the_whole(model_type):
    model = tiny_model(model_type, **ARCHITECTURES[model_type])
    check_step(model)
    step = Step(model)
    tokens = torch.randint(0, 256, (12,))
    expected = model(tokens[None]).logits[0]

    # The blank row is masked, so nothing that it holds may show.
    cache = [torch.full_like(entry, 1e3) for entry in step(tokens[:1], torch.arange(1), None)[1]]
    for positions in torch.arange(12).split([5, 1, 4, 1, 1]):
        logits, entries = step(tokens[positions], positions, cache)
        cache = [torch.cat(pair) for pair in zip(cache, entries, strict=True)]
        torch.testing.assert_close(logits, expected[positions[-1]], atol=1e-4, rtol=0)


def test_the_model_is_left_as_it_was_and_its_weights_are_shared():
    model = tiny_model("llama").train()
    step = Step(model)
    assert model.config._attn_implementation == "eager"
    assert model.training
    assert step.model.lm_head.weight is model.lm_head.weight


def test_decoding_returns_only_the_new_entries():
    *_, output = Step(tiny_model("llama")).export_decode().graph.nodes
    assert [tuple(node.meta["val"].shape) for node in output.args[0]] == [(257,), *[(1, 2, 8)] * 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.AutoModel.from_config(tiny_model("llama").config), "not a decoder-only"),
        (lambda: tiny_model("bloom"), "attention interface"),
        (lambda: tiny_model("bert"), "attends to later tokens"),
        (lambda: tiny_model("mamba"), "cannot generate with Mamba"),
        (lambda: tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rotary"),
        (lambda: tiny_model("llama", is_causal=False), "attends to later tokens"),
        (lambda: tiny_model("gemma3_text", use_bidirectional_attention=True), "attends to later tokens"),
        (lambda: tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1), "adds `s_aux`"),
        (lambda: tiny_model("lfm2", layer_types=["conv", "full_attention"]), "recurrent state"),
        (lambda: tiny_model("roberta", is_decoder=True, pad_token_id=1), "more than its attention"),
    ],
)
def test_other_architectures_are_refused(make, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        check_step(make())
