"""Public packages give the same answers on `quantir.InferenceSession` as on ONNX Runtime's."""

import numpy as np
import pytest

from benchmarks import session_clients as clients

pytestmark = pytest.mark.slow


def answers(client):
    """Quantir's and ONNX Runtime's."""
    ours, theirs = (clients.run_client(client, runtime) for runtime in ("quantir", "onnxruntime"))
    assert ours.calls, "the client did not use the session"
    return ours.answer, theirs.answer


def test_magika_from_the_hub():
    ours, theirs = answers(clients.magika)
    assert [label for label, _ in ours] == [label for label, _ in theirs] == ["python", "shell", "png"]
    np.testing.assert_allclose([score for _, score in ours], [score for _, score in theirs], atol=1e-5)


def test_rapidocr_from_the_hub():
    ours, theirs = answers(clients.rapidocr)
    assert (
        [texts for texts, _ in ours] == [texts for texts, _ in theirs] == [clients.LINES, clients.LINES[::-1]]
    )
    for (_, boxes), (_, expected) in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(boxes, expected)


def test_the_voice_detector_of_faster_whisper_from_the_hub():
    ours, theirs = answers(clients.faster_whisper)
    assert ours == theirs and len(ours) == 2


def test_sentence_transformers_from_the_hub():
    np.testing.assert_allclose(*answers(clients.sentence_transformers), rtol=0, atol=1e-5, strict=True)


def test_optimum_from_the_hub():
    """The model quantizes its activations, so a last bit may change a code, and with it all later layers."""
    ours, theirs = answers(clients.optimum)
    cosines = (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert ours.shape == theirs.shape and cosines.min() > 0.99


def test_optimum_with_bound_memory_from_the_hub():
    np.testing.assert_allclose(*answers(clients.optimum_with_binding), rtol=0, atol=1e-4, strict=True)


def test_generating_text_with_optimum_from_the_hub():
    for logits, expected in zip(*answers(clients.optimum_generation), strict=True):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4, strict=True)
