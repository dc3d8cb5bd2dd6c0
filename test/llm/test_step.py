"""The step in eager mode: against transformers over the whole text, and with its layers rolled."""

import pytest
import torch
import transformers
from torch import nn

import quantir
from quantir.frontend.torch.liveness import live_nodes
from quantir.llm.layout import MOST_ROWS, Precision
from quantir.llm.tracing.exporting import prepare_step
from quantir.llm.tracing.repeats import find_repeats
from quantir.llm.tracing.step import Step
from test.llm.helpers import ARCHITECTURES, tiny_model


def prepared(model):
    return prepare_step(model, Precision(), lambda message: None)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_text_read_in_pieces_gives_the_logits_of_the_whole(model_type):
    model = tiny_model(model_type, **ARCHITECTURES[model_type])
    step = Step(model)
    step.find_state()
    tokens = torch.randint(0, 256, (12,))
    expected = model(tokens[None], use_cache=False).logits[0]
    state = step.empty_state(texts=2, capacity=13)
    for positions in torch.arange(12).split([5, 1, 4, 1, 1]):
        rows = torch.tensor([[1], [positions[0]], [12]])
        logits, state = step(tokens[None, positions], rows, torch.arange(positions[-1] + 1), state)
        torch.testing.assert_close(logits[0], expected[positions[-1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "rows"), [("llama", MOST_ROWS), ("mamba2", MOST_ROWS), ("llama4_text", 1)]
)
def test_texts_share_a_step_unless_the_model_asks_for_the_length_of_the_past(model_type, rows):
    options = ARCHITECTURES[model_type] | {"floor_scale": 8192}
    assert prepared(tiny_model(model_type, **options)).layout.rows == rows


def test_tokens_are_read_singly_if_a_run_of_them_would_forget_the_state():
    def forget(_, args, kwargs):
        is_later_run = (
            kwargs["cache"] is not None and kwargs["cache"].get_seq_length() and args[0].shape[1] > 1
        )
        return args, kwargs | ({"cache": None} if is_later_run else {})

    model = tiny_model("mamba", state_size=4)
    assert prepared(model).takes_runs
    model.backbone.layers[0].mixer.register_forward_pre_hook(forget, with_kwargs=True)
    assert not prepared(model).takes_runs


def test_only_the_recurrence_of_a_layer_takes_the_tokens_one_by_one():
    step = prepared(tiny_model("mamba2", num_hidden_layers=1, **ARCHITECTURES["mamba2"]))
    inputs = torch.arange(7)[None], torch.tensor([[0], [0], [7]]), torch.arange(7), step.empty_state(1, 7)
    graph = torch.export.export(step, inputs).graph
    linears = [node for node in live_nodes(graph) if node.target is torch.ops.aten.linear.default]
    assert sorted(node.meta["val"].shape[1] for node in linears) == [1, 7, 7]  # The head has one row.


def test_the_model_is_left_as_it_was():
    model = tiny_model("llama").train()
    tokens = torch.arange(5)[None]
    before = model(tokens).logits
    step = prepared(model)
    assert (model.config._attn_implementation, model.training) == ("eager", True)
    assert torch.equal(model(tokens).logits, before)
    assert step.model.lm_head.weight is model.lm_head.weight


@pytest.mark.parametrize(
    ("model_type", "options", "slots"),
    [
        ("llama", {}, [6]),
        ("mamba2", ARCHITECTURES["mamba2"], [6]),
        ("gemma2", {"sliding_window": 4}, [3, 3]),
        ("qwen2", ARCHITECTURES["qwen2"], [1, 5]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [1] * 6),
    ],
)
def test_layers_that_do_the_same_share_a_loop(model_type, options, slots):
    step = prepared(tiny_model(model_type, num_hidden_layers=6, **options))
    assert [spec.shape[0] for spec in step.layout.state[::2]] == slots


class Layer(nn.Linear):
    def __init__(self, number, body):
        super().__init__(2, 2)
        self.number, self.body = number, body

    def forward(self, x, outer):
        return self.body(self, super().forward(x), outer)


def keeps_a_tensor(layer, y, outer):
    outer.append(y * 2)
    return y


@pytest.mark.parametrize(
    ("body", "between", "loops"),
    [
        (lambda layer, y, outer: y + outer[0].float(), None, ["01234"]),
        (lambda layer, y, outer: y * (1 + (layer.number > 1)), None, ["01", "234"]),
        (lambda layer, y, outer: y * layer.number, None, []),
        (lambda layer, y, outer: y + outer[0][:1].add_(1), None, []),
        (keeps_a_tensor, None, []),
        (lambda layer, y, outer: y, lambda number, x, outer: x * 2 if number == 2 else x, ["012", "34"]),
        (lambda layer, y, outer: y, lambda n, x, outer: (n == 1 and outer.append(x)) or x, ["01", "234"]),
    ],
)
def test_layers_are_compared_by_what_they_do(body, between, loops):
    layers = nn.ModuleList(Layer(number, body) for number in range(5))

    def run():
        x, outer = torch.ones(2), [torch.ones(2)]
        for number, layer in enumerate(layers):
            x = layer(x, outer)
            x = between(number, x, outer) if between else x
        return x + sum(outer)

    with torch.no_grad():
        assert ["".join(each.layers) for each in find_repeats(layers, run)] == loops


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.AutoModel.from_config(tiny_model("llama").config), "no head"),
        (lambda: tiny_model("bert"), "attends to later tokens"),
        (lambda: tiny_model("llama", is_causal=False), "attends to later tokens"),
        (lambda: tiny_model("gemma3_text", use_bidirectional_attention=True), "attends to later tokens"),
        (lambda: tiny_model("roberta", is_decoder=True, pad_token_id=1), "more than its cache"),
        (lambda: tiny_model("rwkv", attention_hidden_size=32), "cannot generate with Rwkv"),
    ],
)
def test_other_architectures_are_refused(make, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        prepared(make())
