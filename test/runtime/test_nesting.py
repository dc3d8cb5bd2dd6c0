import collections
import dataclasses
import sys

import numpy as np
import pytest

import quantir
from quantir.runtime.nesting import Parameters, Record, class_name, unflatten
from quantir.runtime.signature import Signature, Tree

TENSOR = Tree("tensor")
PARAMETERS = Tree(
    "dict",
    (TENSOR, Tree("dict", (TENSOR, Tree("list", (TENSOR, TENSOR))), ("a", "b")), Tree("constant", value=2)),
    ("x", "state", "power"),
)
STATE = {"b": (3, 4), "a": 2}


def flatten_arguments(tree, args, kwargs, positional=None):
    return Parameters(Signature((), (), arguments=tree, positional=positional)).flatten(args, kwargs)


def test_positions_follow_the_models_own_order():
    tree = Tree("dict", (TENSOR, TENSOR), ("mask", "ids"))
    assert flatten_arguments(tree, (1, 2), {}, ("ids", "mask")) == [2, 1]
    for positional, message in [
        (("ids", "types", "mask"), "not compiled with `types`"),
        ((), "takes 0 that way"),
    ]:
        with pytest.raises(quantir.InputError, match=message):
            flatten_arguments(tree, (1, 2), {}, positional)


def test_arguments_go_by_position_or_name_in_any_order():
    assert flatten_arguments(PARAMETERS, (1, STATE, 2), {}) == [1, 2, 3, 4]
    assert flatten_arguments(PARAMETERS, (1,), {"power": 2, "state": STATE}) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1, STATE), {}, r"takes 3 inputs \(x, state, power\). `power` is missing"),
        ((1, STATE, 2, 0), {}, "given 4 by position"),
        ((1, STATE, 2), {"x": 1}, "`x` was given twice"),
        ((1, STATE, 2), {"y": 1}, "not compiled with `y`"),
        ((1, STATE, 3), {}, "`power` is 3, but it was fixed at 2"),
        ((1, STATE, 2.0), {}, "`power` is 2.0"),
        ((1, STATE, np.zeros(3)), {}, "`power` is ndarray"),
        ((1, {"a": 2}, 2), {}, r"`state` is a dict with \['a'\]"),
        ((1, {"a": 2, "b": [3]}, 2), {}, r"`state\['b'\]` is a list of 1, but the model takes a list of 2"),
    ],
)
def test_other_calls_are_refused(args, kwargs, message):
    with pytest.raises(quantir.InputError, match=message):
        flatten_arguments(PARAMETERS, args, kwargs)


@pytest.mark.parametrize(
    "cls",
    [
        collections.namedtuple("Pair", "a b"),
        dataclasses.make_dataclass("Pair", "ab"),
        collections.OrderedDict,
    ],
)
def test_objects_come_back_as_their_class(cls):
    tree = Tree("object", (TENSOR, TENSOR), ("a", "b"), class_name(cls))
    result = unflatten(tree, iter([1, 2]))
    assert (type(result), result) == (cls, cls(a=1, b=2))
    assert flatten_arguments(Tree("dict", (tree,), ("pair",)), (result,), {}) == [1, 2]


def test_a_class_that_is_not_loaded_is_imported_only_with_permission(tmp_path, monkeypatch):
    (tmp_path / "outputs_of_a_model.py").write_text("class Output(dict): pass")
    monkeypatch.syspath_prepend(tmp_path)
    tree = Tree("object", (TENSOR, TENSOR), ("logits", "state"), "outputs_of_a_model:Output")
    result = unflatten(tree, iter([1, 2]))
    assert type(result) is Record
    assert (result.logits, result["state"], result[-1], result[:1]) == (1, 2, 2, (1,))
    assert (
        type(unflatten(tree, iter([1, 2]), may_import=True)) is sys.modules.pop("outputs_of_a_model").Output
    )
