"""A transformer's attention and norms reach the `optimized` stage as one op each, however spelled."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import transformers

import quantir
from e2e_tests.builders import Fn
from quantir.ir.traversal import name_of, walk

LAYERS = 2
SIZES = {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}


def encoder(attention):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, num_hidden_layers=LAYERS, attn_implementation=attention)
    model = Fn(lambda m, ids, mask: m.bert(ids, mask).last_hidden_state)
    model.bert = transformers.BertModel(config, add_pooling_layer=False)
    return model.eval()


def as_onnx(model, example, opset):
    file, axes = io.BytesIO(), {"ids": {0: "batch", 1: "tokens"}, "mask": {0: "batch", 1: "tokens"}}
    with warnings.catch_warnings(action="ignore"):
        options = {"opset_version": opset, "input_names": list(axes), "dynamic_axes": axes}
        torch.onnx.export(model, example, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "opset"), [("sdpa", None), ("eager", None), ("sdpa", 17), ("eager", 14)]
)
def test_a_bert_keeps_its_attention_and_its_norms(attention, opset):
    model = encoder(attention)
    example = torch.arange(14).view(2, 7), (torch.arange(7) < torch.tensor([[7], [4]])).long()
    source = (model, example) if opset is None else (as_onnx(model, example, opset),)

    module = quantir.lower(*source, to="optimized")

    counts = Counter(name_of(op) for op in walk(module))
    assert (counts["quantir.attention"], counts["quantir.layer_norm"]) == (LAYERS, 2 * LAYERS + 1)
    assert not counts.keys() & {"linalg.generic", "quantir.softmax", "quantir.mean"}
    (result,) = quantir.compile(module)(*(x.numpy() for x in example))
    np.testing.assert_allclose(result, model(*example).detach(), atol=1e-5)
