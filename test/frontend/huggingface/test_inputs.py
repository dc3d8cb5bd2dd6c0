"""A folder that is compiled without examples takes the model's inputs by name. transformers is the oracle."""

import pickle

import numpy as np
import pytest
import torch
import transformers

import quantir
from quantir.cli.main import main
from test.llm.helpers import tiny_model
from test.quantizer.models import token_ids

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0]])
IDS = torch.where(MASK == 1, token_ids(3, 6), 1)
BATCH = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": (torch.arange(6) > 2) * MASK}


def compiled_folder(folder, model_type, auto=transformers.AutoModel, **sizes):
    model = tiny_model(model_type, auto, num_hidden_layers=1, pad_token_id=1, **sizes)
    model.save_pretrained(folder)
    return model, quantir.compile(folder)


def assert_same(compiled, model, *args, **kwargs):
    torch.testing.assert_close(compiled(*args, **kwargs)[0], model(*args, **kwargs)[0], rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return compiled_folder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize("copy", ["itself", "saved", "pickled"])
def test_bert_takes_a_mask_and_token_types_or_ids_alone(bert, copy, tmp_path):
    model, compiled = bert
    if copy == "saved":
        compiled.save(tmp_path / "bert.quantir")
        compiled = quantir.load(tmp_path / "bert.quantir")
    elif copy == "pickled":
        compiled = pickle.loads(pickle.dumps(compiled))
    assert_same(compiled, model, IDS)
    assert_same(compiled, model, IDS[:1, :1])
    assert_same(compiled, model, IDS, MASK)
    assert_same(compiled, model, **BATCH)
    assert_same(compiled, model, IDS, attention_mask=None, position_ids=torch.arange(4, 22).view(3, 6))
    assert_same(compiled, model, IDS, MASK, position_ids=IDS % 7)


@pytest.mark.parametrize("names", [["input_ids"], list(BATCH)])
def test_the_command_line_takes_them_too(bert, names, tmp_path):
    model, compiled = bert
    saved, inputs, outputs = (str(tmp_path / name) for name in ("bert.quantir", "in.npz", "out.npz"))
    compiled.save(saved)
    np.savez(inputs, **{name: BATCH[name] for name in names})
    assert main(["run", saved, inputs, "-o", outputs]) == 0
    expected = model(**{name: BATCH[name] for name in names})[0]
    np.testing.assert_allclose(next(iter(np.load(outputs).values())), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": MASK}, "`input_ids` is missing"),
        ({"input_ids": IDS, "attention_mask": MASK[:, :5]}, "attention_mask"),
        ({"input_ids": IDS, "labels": IDS}, "not compiled with `labels`"),
        ({"input_ids": IDS, "position_ids": IDS % 7}, "several texts in a row"),
        ({"input_ids": IDS[0]}, "rank"),
    ],
)
def test_inputs_that_do_not_fit_are_named(bert, inputs, message):
    with pytest.raises(quantir.InputError, match=message):
        bert[1](**inputs)


def test_an_example_that_the_model_would_swallow_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(quantir.UsageError, match="takes no `token_type_ids`"):
        quantir.compile(tmp_path, kwargs=BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["roberta", "gpt2", "llama"])
def test_each_model_keeps_its_own_defaults(model_type, tmp_path):
    model, compiled = compiled_folder(tmp_path, model_type)
    assert_same(compiled, model, IDS)
    assert_same(compiled, model, IDS, attention_mask=MASK)
    mask = MASK.flip(1)
    inputs = {"input_ids": IDS.flip(1), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    actual, expected = (each(**inputs)[0][mask == 1] for each in (compiled, model))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        (
            "bart",
            {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
        ),
        ("t5", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}),
    ],
)
def test_an_encoder_and_a_decoder_take_texts_of_their_own_lengths(model_type, sizes, tmp_path):
    model, compiled = compiled_folder(tmp_path, model_type, **sizes)
    assert_same(compiled, model, IDS, MASK, decoder_input_ids=IDS[:, :3])
    if model_type == "bart":  # It makes the decoder's text from the encoder's, and T5 does not.
        assert_same(compiled, model, IDS)
