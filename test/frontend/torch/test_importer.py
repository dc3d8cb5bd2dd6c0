"""What the imported module and its signature hold."""

import collections
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import quantir
from e2e_tests import pytorch_page
from e2e_tests.builders import I8, Fn, dq, fq, ints, randn
from quantir.frontend.torch import importer
from quantir.frontend.torch.rules import FAMILIES, RULES
from quantir.frontend.torch.rules.table import aten_op
from quantir.ir.locations import node_name, source_line
from quantir.ir.traversal import name_of, walk
from quantir.runtime.signature import TensorSpec
from test.frontend.torch.eager import import_torch

Pair = collections.namedtuple("Pair", "first second")


def op_names(imported):
    return [name_of(op) for op in walk(imported.module)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, x):
        y = fq(x, 0.5)
        return self.project(y)


def test_locations_name_the_node_and_the_line_in_the_users_model():
    module = import_torch(nn.Sequential(Block()), (randn(2, 4),)).module
    (linear,) = walk(module, "quantir.matmul")
    assert node_name(linear.location) == "0.project/linear"
    assert source_line(linear.location) == f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 2}"


def test_quantization_is_in_our_dialect_and_contractions_stay_whole():
    model = Fn(
        lambda m, x: F.linear(F.conv1d(fq(x, 0.5), dq(m.w, 0.5, 0)), m.v), w=ints(I8, 2, 2, 1), v=randn(3, 4)
    )
    names = set(op_names(import_torch(model, (randn(1, 2, 4),))))
    expected = {f"quantir.{name}" for name in ("fake_quantize_cachemask", "dequantize", "conv", "matmul")}
    assert {name for name in names if name.startswith(("quantir", "torch"))} == expected


def test_small_constants_are_computed_but_weights_are_left_to_the_passes():
    model = Fn(lambda m, x: (x * torch.arange(4).lgamma().exp(), x @ m.w.float()), w=ints(I8, 4, 4))
    names = [name for name in op_names(import_torch(model, (randn(2, 4),))) if name.startswith("quantir")]
    assert names == ["quantir.elementwise", "quantir.cast", "quantir.matmul"]


def test_attention_skips_a_mask_that_hides_nothing():
    def attend(mask):
        model = Fn(
            lambda m, x: F.scaled_dot_product_attention(x, x, x, mask(torch.ones(3, 3, dtype=torch.bool)))
        )
        (attention,) = walk(import_torch(model, (randn(1, 2, 3, 4),)).module, "quantir.attention")
        return len(attention.operands)

    assert (attend(lambda ones: ones), attend(torch.tril)) == (3, 4)


def test_simple_writes_in_place_need_no_second_trace(monkeypatch):
    monkeypatch.setattr(importer, "functionalize", lambda _: pytest.fail("the program was traced again"))
    compiled = quantir.compile(Fn(lambda m, x: (x * 2).add_(x).relu_()), (randn(8),))
    assert torch.equal(compiled(randn(8)), (randn(8) * 3).relu())


def test_signature_has_the_users_names_for_sizes():
    class Model(nn.Module):
        def forward(self, x, y):
            return x.view(-1, 2).sum(1).to(torch.uint16), y

    half = Dim("half", min=3, max=50)
    shapes = ({0: 2 * half}, {0: Dim.DYNAMIC})
    signature = import_torch(Model(), (randn(8), randn(5)), dynamic_shapes=shapes).signature
    assert signature.inputs == (TensorSpec("x", "float32", ("2*half",)), TensorSpec("y", "float32", ("y_0",)))
    assert signature.outputs[0] == TensorSpec("output_0", "uint16", ("half",))
    assert signature.ranges == {"half": (3, 50), "y_0": (1, None)}


def test_arguments_and_results_nest_as_in_eager_mode():
    class Model(nn.Module):
        def forward(self, batch, factor, *, extra):
            return {
                "pair": Pair(batch["x"] * factor, [extra[0], None]),
                "best": batch["x"].max(0),
                "tag": "a",
            }

    args, kwargs = ({"x": randn(3)}, 2), {"extra": [randn(2)]}
    result, expected = quantir.compile(Model(), args, kwargs)(*args, **kwargs), Model()(*args, **kwargs)
    assert result.pop("tag") == expected.pop("tag")
    assert (type(result["pair"]), type(result["best"])) == (Pair, torch.return_types.max)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_one_example_given_twice_is_two_inputs():
    x = randn(3)
    assert torch.equal(quantir.compile(Fn(lambda m, a, b: a - b), (x, x))(x, torch.zeros(3)), x)


def test_a_dynamic_axis_takes_an_example_of_one_and_an_empty_batch():
    compiled = quantir.compile(
        Fn(lambda m, x: fq(x, 0.5)), (randn(1, 4),), dynamic_shapes=(({0: Dim("n")},),)
    )
    for rows in (0, 1, 5):
        assert torch.equal(compiled(randn(rows, 4)), fq(randn(rows, 4), 0.5))


def test_an_integer_argument_can_be_dynamic():
    model = Fn(lambda m, x, n: x[:n] * n)
    compiled = quantir.compile(model, (randn(8), 3), dynamic_shapes=((None, Dim.DYNAMIC),))
    assert torch.equal(compiled(randn(8), 5), randn(8)[:5] * 5)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.view(-1, 2), 5),
        (lambda x: x + 1 if x.shape[0] % 3 == 0 else x, 4),
        (lambda x: x[1], 1),
        (lambda x: x[:, None].squeeze(0), 1),
    ],
    ids=["reshape", "python-branch", "select", "squeeze"],
)
def test_a_size_that_breaks_the_models_assumptions_is_refused(function, size):
    compiled = quantir.compile(Fn(lambda m, x: function(x)), (randn(6),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert torch.equal(compiled(randn(12)), function(randn(12)))
    with pytest.raises(quantir.InputError):
        compiled(randn(size))


@pytest.mark.parametrize("position", [(0, 3), (3, 0), (0, -4), (-4, 0)])
def test_an_index_out_of_bounds_on_any_axis_is_refused(position):
    inside = torch.tensor([0]), torch.tensor([1])
    compiled = quantir.compile(Fn(lambda m, i, j: m.w[i, j], w=randn(3, 3)), inside)
    with pytest.raises(quantir.InputError):
        compiled(*(torch.tensor([n]) for n in position))


def test_a_saved_program_keeps_its_shapes_unless_examples_fix_them(tmp_path):
    model, path = nn.Linear(4, 2), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (randn(3, 4),), dynamic_shapes=({0: Dim("n")},)), path)
    assert import_torch(path, (randn(5, 4),)).signature.inputs[0].shape == (5, 4)
    torch.testing.assert_close(quantir.compile(path)(randn(7, 4)), model(randn(7, 4)))


def test_a_saved_program_still_checks_the_branch_that_it_took(tmp_path):
    model, path = Fn(lambda m, x: x + 1 if x.shape[0] % 3 == 0 else x), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (randn(6),), dynamic_shapes=(({0: Dim.AUTO},),)), path)
    compiled = quantir.compile(path)
    assert torch.equal(compiled(randn(9)), randn(9) + 1)
    with pytest.raises(quantir.InputError, match="must satisfy"):
        compiled(randn(4))


def test_a_program_that_was_decomposed_already_compiles():
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), randn(2, 3, 8)
    program = torch.export.export(model, (x,)).run_decompositions()
    torch.testing.assert_close(quantir.compile(program)(x), model(x))


def test_every_rule_names_a_real_op_once():
    import torchao.quantization  # noqa: F401  (registers its ops)
    import transformers.integrations.moe  # noqa: F401

    assert sum(len(family.by_name) for family in FAMILIES) == len(RULES)
    assert [str(aten_op(name)).removesuffix(".default") for name in RULES] == list(RULES)


def test_the_page_of_supported_ops_is_current():
    assert pytorch_page.PAGE.read_text() == pytorch_page.render(), "run python -m e2e_tests.pytorch_page"
