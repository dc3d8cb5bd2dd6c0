import numpy as np
import pytest
import torch
import transformers

import quantir
from quantir.llm.request import Request
from quantir.llm.sampling import Sampling

LOGITS = (3 * np.random.default_rng(0).standard_normal(500)).astype(np.float32)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
@pytest.mark.parametrize("top_k", [None, 1, 20, 1000])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.01])
def test_probabilities_are_those_of_transformers(temperature, top_k, top_p):
    history = [int(LOGITS.argmax()), int(LOGITS.argmin()), 7, 7]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or len(LOGITS)),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = processors(torch.tensor([history]), torch.tensor(LOGITS[None])).softmax(-1)[0].numpy()

    before = LOGITS.copy()
    tokens, probabilities = Sampling(temperature, top_k, top_p, 1.3).candidates(LOGITS, history)
    actual = np.zeros(len(LOGITS))
    actual[tokens] = probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(LOGITS, before)


@pytest.mark.parametrize("temperature", [0.0, 1e-320])
def test_a_temperature_near_zero_takes_the_likeliest_token(temperature):
    assert Sampling(temperature).choose(LOGITS, [], np.random.default_rng(0)) == LOGITS.argmax()


def test_draws_follow_the_probabilities():
    random, logits = np.random.default_rng(0), np.log(np.float32([0.7, 0.2, 0.1]))
    draws = [Sampling(temperature=1.0).choose(logits, [], random) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws) / 2000, [0.7, 0.2, 0.1], atol=0.03)


def test_broken_logits_are_reported():
    with pytest.raises(quantir.InvalidModelError, match="nan"):
        Sampling().candidates(np.float32([0, np.nan]), [])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"temperature": -1}, "temperature"),
        ("", {"temperature": float("nan")}, "temperature"),
        ("", {"temperature": 1, "top_k": 0}, "top_k"),
        ("", {"temperature": 1, "top_p": 1.5}, "top_p"),
        ("", {"top_p": 0.9}, "set a `temperature`"),
        ("", {"repetition_penalty": 0}, "repetition_penalty"),
        ("", {"seed": -1}, "seed"),
        ("", {"max_new_tokens": -1}, "max_new_tokens"),
        ("", {"stop": ["a", ""]}, "stop"),
        ("", {"system": "Be brief.", "chat": False}, "chat template"),
        ("", {"do_sample": True}, "no option `do_sample`"),
        (["a", "b"], {}, "list of messages"),
        ("\udcff", {}, "UTF-8"),
    ],
)
def test_senseless_requests_are_refused(prompt, options, message):
    with pytest.raises(quantir.UsageError, match=message):
        Request.from_options(prompt, options)
