import pytest

import quantir
from quantir.runtime.examples import example_inputs
from quantir.runtime.interface import Interface
from quantir.runtime.signature import Signature, TensorSpec


def signature(*shapes, **ranges):
    return Signature(
        tuple(TensorSpec(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)), (), ranges
    )


@pytest.mark.parametrize(
    ("compiled_for", "good", "bad", "message"),
    [
        (signature((2, 3)), [(2, 3)], [(3, 2)], r"`x0` has shape \[3, 2\].*float32\[2, 3\]"),
        (signature((None, 3)), [(0, 3)], [(3,)], r"has shape \[3\]"),
        (
            signature(("n",), ("n",)),
            [(5,), (5,)],
            [(5,), (4,)],
            r"axis 0 of `x1` is 4.*n is 5 \(from axis 0 of `x0`",
        ),
        (signature(("n",), n=(2, 8)), [(8,)], [(9,)], "from 2 to 8"),
        (signature(("n",), n=(2, None)), [(2,)], [(1,)], "at least 2"),
        (signature(("2*n + 1",), ("n",)), [(7,), (3,)], [(6,), (3,)], r"must be 2\*n \+ 1"),
        (signature(("4*n",)), [(12,)], [(13,)], "n is a whole number"),
        (signature(("4*n",), n=(1, 3)), [(12,)], [(16,)], "makes n 4"),
        (signature(("n + 2",)), [(2,)], [(1,)], r"must be n \+ 2"),
        (signature(("10 - n",)), [(3,)], [(11,)], "must be 10 - n"),
        (signature(("n//2", "n")), [(3, 7)], [(4, 7)], "must be n//2"),
        (signature(("Min(n, 4)", "n")), [(4, 9)], [(5, 9)], "must be Min"),
        (signature(("a + b", "a", "b")), [(5, 2, 3)], [(6, 2, 3)], "a is 2.*b is 3"),
        (signature(("a + b", "n", "2*n")), [(9, 2, 4)], [(9, 2, 5)], r"must be 2\*n"),
        (signature(("a + b",), ("a + b",)), [(9,), (9,)], [(9,), (8,)], r"a \+ b is 9"),
        (signature(("n*n*n",)), [(27,)], [(28,)], "n is a whole number"),
        (signature(("n", "-n % 3")), [(4, 2)], [(4, 1)], "must be -n % 3"),
        (signature(("n", "(1 - n)//2 + 9")), [(4, 7)], [(4, 8)], "n is 4"),
        (signature(("n", "6//n")), [(2, 3)], [(0, 3)], "n is 0"),
        (signature(("n", "Max(2, n, 3)")), [(1, 3)], [(1, 2)], "must be Max"),
        (signature(("batch size", "batch size")), [(2, 2)], [(2, 3)], "batch size is 2"),
        (signature(("exit()", "exit()")), [(2, 2)], [(2, 3)], r"exit\(\) is 2"),
        (signature(("a-b",), **{"a-b": (1, 4)}), [(4,)], [(5,)], "from 1 to 4"),
    ],
)
def test_shapes_are_checked(compiled_for, good, bad, message):
    Interface(compiled_for).check(good)
    Interface(compiled_for).check([array.shape for array in example_inputs(compiled_for)])
    with pytest.raises(quantir.InputError, match=message):
        Interface(compiled_for).check(bad)


def test_made_up_inputs_take_the_sizes_asked_for():
    compiled_for = signature(("batch", "2*length"), length=(3, 9))
    assert example_inputs(compiled_for)[0].shape == (1, 6)
    assert example_inputs(compiled_for, {"batch": 4, "length": 5})[0].shape == (4, 10)
    with pytest.raises(quantir.UsageError, match="It has: batch, length"):
        example_inputs(compiled_for, {"width": 4})
