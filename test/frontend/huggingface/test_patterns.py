"""The patterns of a config pick what compressed-tensors picks, and cannot hang."""

import random

import pytest
from compressed_tensors.utils import match_targets
from torch import nn

from quantir.errors import InvalidModelError
from quantir.frontend.huggingface import patterns

NAME = "model.layers.0.self_attn.q_proj"


def test_targets_prevail_as_in_compressed_tensors():
    targets = [
        NAME,
        "q_proj",
        "lm_head",
        "Linear",
        "Module",
        "Embedding",
        "object",
        "re:.*_proj$",
        "re:model",
    ]
    targets += ["re:layers", r"re:(?!.*mlp).*\.\d{1,2}\.", "re:Linear"]
    rng = random.Random(0)
    for _ in range(200):
        chosen, name = rng.sample(targets, 5), rng.choice([NAME, "lm_head", "model.layers.11.mlp"])
        module = rng.choice([nn.Linear(1, 1), nn.Embedding(1, 1), nn.ReLU()])
        assert patterns.matching_targets(chosen, name, module) == match_targets(name, module, chosen)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(q_proj", "missing [)]"),
        ("(" * 5000, "recursion"),
        ("((a{999}){999}){999}", "repeats more than"),
        (r"(?:.|\w|\w)+\d{9}", f"matching `{NAME}` takes over"),
    ],
    ids=["unclosed", "nested", "unrolled", "exponential"],
)
def test_a_faulty_expression_is_named(monkeypatch, pattern, message):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.05)
    with pytest.raises(InvalidModelError, match=f"has the regular expression .*{message}"):
        patterns.matching_targets([f"re:{pattern}"], NAME)
