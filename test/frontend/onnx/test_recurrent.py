"""RNN, GRU and LSTM, with each attribute and input."""

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, i32, randn, reference, runtime, side_by_side, use
from test.frontend.onnx.oracles import assert_like, assert_rejected

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
OWN = {"RNN": {}, "GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}


def recurrent(op, lengths=None, initial=False, x=None, **attributes):
    """Two steps of a batch of three, with 4 hidden units."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), 4 * GATES[op]
    shapes = [(count, rows, 5), (count, rows, 4), (count, 2 * rows)]
    weights = [Fixed(randn(*shape, seed=i) / 2) for i, shape in enumerate(shapes)]
    states = [randn(count, 3, 4, seed=i) for i in range(1 + (op == "LSTM"))]
    x = 2 * randn(2, 3, 5) if x is None else x
    if attributes.get("layout"):
        x, *states = (np.moveaxis(each, 1, 0).copy() for each in (x, *states))
    peepholes = [randn(count, 12)] if op == "LSTM" else []
    more = [lengths, *states, *peepholes] if initial else [lengths]
    return use(op, x, *weights, *more, outputs=1 + len(states), hidden_size=4, **attributes)


@pytest.mark.parametrize("op", GATES)
def test_clip_lengths_states_and_directions(op):
    assert_like(
        runtime,
        recurrent(op, clip=0.5, x=Dynamic(randn(2, 3, 5), (1,))),
        recurrent(op, i32([2, 0, 1]), initial=True, direction="bidirectional", **OWN[op]),
    )


@pytest.mark.parametrize("op", GATES)
def test_the_batch_can_come_first(op):
    assert_like(reference, recurrent(op, initial=True, layout=1))


def test_activations_take_their_parameters_in_order():
    both = {"direction": "bidirectional"}
    every = ["HardSigmoid", "ScaledTanh", "Softsign", "Affine", "ThresholdedRelu", "Elu"]
    parameters = {"activation_alpha": [0.3, 0.9, 0.1, 0.2, 0.7], "activation_beta": [0.4, 1.5, 0.6]}
    assert_like(
        runtime,
        recurrent("LSTM", activations=every, **parameters, **both),
        recurrent("GRU", activations=["HardSigmoid", "Softplus"], direction="reverse"),
        recurrent("RNN", activations=["Relu", "LeakyRelu"], activation_alpha=[0.3], **both),
    )


def test_a_sequence_cannot_be_longer_than_the_input():
    assert_rejected(recurrent("GRU", i32([1, 3, 1])), "sequence_lens must be from 0 to 2")


@pytest.mark.parametrize("op", GATES)
def test_the_length_may_be_symbolic(op):
    x = Dynamic(randn(9, 3, 5), (0, 1))
    assert_like(runtime, recurrent(op, i32([9, 0, 4]), initial=True, x=x, direction="bidirectional"))


def test_the_ir_does_not_grow_with_the_length():
    models = [side_by_side([recurrent("LSTM", x=randn(steps, 3, 5))], 21)[0] for steps in (2, 5000)]
    short, long = (str(quantir.lower(model, to="linalg")).count("\n") for model in models)
    assert short == long
