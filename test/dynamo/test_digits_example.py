import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_trained_model_keeps_its_accuracy_on_integers():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_digits.py"))["main"]
    simulated, integer, report = main(epochs=12)
    assert (
        simulated > 0.95 and abs(integer - simulated) <= 1.5 / 450
    )  # One image, from a one-step difference.
    assert [contraction.integer for contraction in report.contractions] == [True] * 3
