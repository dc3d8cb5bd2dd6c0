"""A pass written outside Quantir, with the names that the manual has documented, keeps working."""

from quantir import dialects
from quantir.ir.context import entered
from quantir.ir.rewriting import Declined, apply_patterns, pattern
from quantir.ir.traversal import has_uses

SOURCE = """
func.func @main(%x: tensor<8xf32>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<8xf32> {
  %y, %mask = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0>}
      : (tensor<8xf32>, tensor<f32>, tensor<i8>) -> (tensor<8xf32>, tensor<8xi1>)
  return %y : tensor<8xf32>
}"""


@pattern(dialects.FakeQuantizeCachemaskOp)
def drop_mask(op, rewriter):
    if has_uses(op.mask):
        return Declined("the mask is used")
    value = dialects.fake_quantize(op.input, op.scale, op.zero_point, op.scheme, block=op.block)
    rewriter.replace_op(op, [value, value])
    return None


def test_a_pattern_on_an_op_class_builds_its_replacement():
    module = dialects.parse(SOURCE)
    with entered(module):
        apply_patterns(module, [drop_mask])
    assert module.operation.verify()
    assert '"quantir.fake_quantize"' in str(module)
    assert "cachemask" not in str(module)
