"""One error names every node that keeps a model from compiling, and no other."""

import re

import numpy as np
import onnx
import pytest

import quantir
from quantir.frontend.onnx import import_onnx

HEADER = '<ir_version: 10, opset_import: ["" : 21, "acme" : 1, "local" : 1, "com.microsoft" : 1]>\n'


def parse(text):
    return onnx.parser.parse_model(HEADER + text)


def refusal(text):
    with pytest.raises(quantir.UnsupportedError) as caught:
        import_onnx(parse(text))
    return str(caught.value)


def counts(text):
    return {op: int(count) for count, op in re.findall(r"^  (\d+) x (\w+) ", refusal(text), re.MULTILINE)}


def test_each_operator_has_its_count_and_a_few_names():
    assert refusal("""
    g (float[n] x) => (float[n] y) {
        a = acme.Fold(x)
        b = Relu(a)
        c = acme.Spindle(b)
        d = acme.Spindle(c)
        e = acme.Spindle(d)
        unused = acme.Mutilate(e)
        y = acme.Spindle(e, x)
    }""").splitlines() == [
        "5 of the model's nodes are not supported:",
        "  4 x Spindle (`c`, `d`, `e` and 1 more): unknown operator 'Spindle' in version 1 of 'acme'",
        "  1 x Fold (`a`): unknown operator 'Fold' in version 1 of 'acme'",
    ]


def test_attributes_are_listed_beyond_an_operator_whose_type_is_declared():
    assert counts("""
    g (float[2] x) => (float[2] y) <float[2] a, float[2] b> {
        a = acme.Fold(x)
        b = acme.Spindle(x)
        sum = Add(a, b)
        c = com.microsoft.Gelu <approximate = "tanh"> (sum)
        y = com.microsoft.Attention <do_rotary = 1, num_heads = 1> (c, x)
    }""") == {"Fold": 1, "Spindle": 1, "Gelu": 1, "Attention": 1}


@pytest.mark.parametrize("first", ["acme.Fold", "Identity"])
def test_branches_loops_and_functions_are_searched(first):
    found = counts(f"""
    g (float[n] x, bool flag, int64 trips) => (float[n] y) {{
        a = {first}(x)
        y = Loop(trips, "", a) <body = step (int64 i, bool go, float[n] h) => (bool more, float[?] next) {{
            more = Identity(go)
            unused = acme.Unused(h)
            next = If(flag) <
                then_branch = one () => (float[] p) {{ p = acme.Spindle(h) }},
                else_branch = two () => (float[] q) {{ q = local.Twice(h) }}
            >
        }}>
    }}
    <domain: "local", opset_import: ["acme" : 1]>
    Twice (v) => (w) {{
        u = acme.Mutilate(v)
        w = acme.Mutilate(u)
    }}""")
    assert found == {"Spindle": 1, "Mutilate": 2} | ({"Fold": 1} if first == "acme.Fold" else {})


def test_a_branch_that_is_never_taken_is_not_listed():
    assert refusal("""
    g (float[n] x) => (float[n] y) <bool flag = {1}> {
        y = If(flag) <
            then_branch = one () => (float[] p) { p = acme.Spindle(x) },
            else_branch = two () => (float[] q) { q = acme.Fold(x) }
        >
    }""").startswith("`p` (Spindle): unknown operator")


def test_inputs_and_outputs_are_listed_too():
    assert counts("""
    g (seq(float[n]) items, string[2] words, float[2] x) => (float[2] y, seq(float[2]) more) {
        y = acme.Fold(x)
        more = SequenceConstruct(x)
    }""").keys() == {"input", "Fold", "output"}


def test_what_no_output_needs_does_not_block():
    model = parse("""
    g (float[2] x, bool flag) => (float[2] y, int64[1] shape) <float[2] typed> {
        a = acme.Fold(x)
        b = Relu(a)
        c = If(flag) <
            then_branch = one () => (float[] p) { p = acme.Spindle(x) },
            else_branch = two () => (float[] q) { q = Neg(x) }
        >
        typed = acme.Mutilate(x)
        shape = Shape(typed)
        y = Neg(x)
    }""")
    y, shape = quantir.compile(model, cache=False)(np.float32([1, 2]), np.array(True))
    assert (y.tolist(), shape.tolist()) == ([-1, -2], [2])
