// RUN: quantir-opt %s --lower-quantir --canonicalize --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: @int_matmul(
// CHECK: cf.assert {{.*}} "the operands of a matmul differ in depth"
// CHECK: %[[ZERO:.+]] = linalg.fill
// CHECK: linalg.generic {{.*}} ins({{.*}}, %arg1, %arg2 : {{.*}}) outs(%[[ZERO]] {{.*}} {quantir.contraction = {op = "matmul", why = ""
// CHECK: arith.extui
// CHECK-NEXT: arith.extui
// CHECK-NEXT: arith.subi
// CHECK-NEXT: arith.extsi
// CHECK-NEXT: arith.muli
// CHECK-NEXT: arith.addi
func.func @int_matmul(%a: tensor<2x?x?xi8>, %b: tensor<8x16xi8>, %za: tensor<i8>) -> tensor<2x?x8xi32> {
  %zb = arith.constant dense<0> : tensor<8x1xi8>
  %y = "quantir.int_matmul"(%a, %b, %za, %zb) {lhs_signed = false, rhs_signed = true, transpose_rhs = true}
      : (tensor<2x?x?xi8>, tensor<8x16xi8>, tensor<i8>, tensor<8x1xi8>) -> tensor<2x?x8xi32>
  return %y : tensor<2x?x8xi32>
}

// CHECK-LABEL: @padding_is_the_zero_point(
// CHECK: %[[ZERO_POINT:.+]] = tensor.extract %arg2[]
// CHECK: tensor.pad %arg0 low[0, 1, 0] high[0, 0, 0]
// CHECK: tensor.yield %[[ZERO_POINT]]
// CHECK: affine_map<(d0, d1, d2, d3, d4) -> (d0, d1 * 2 + d3, d4)>
func.func @padding_is_the_zero_point(%x: tensor<1x8x4xi8>, %w: tensor<6x3x4xi8>, %z: tensor<i8>) -> tensor<1x4x6xi32> {
  %y = "quantir.int_conv"(%x, %w, %z, %z)
      {input_signed = false, weight_signed = true, window = {pad_low = array<i64: 1>, strides = array<i64: 2>}}
      : (tensor<1x8x4xi8>, tensor<6x3x4xi8>, tensor<i8>, tensor<i8>) -> tensor<1x4x6xi32>
  return %y : tensor<1x4x6xi32>
}

// CHECK-LABEL: @depthwise_half(
// CHECK-NOT: tensor.expand_shape
// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<1x6x4xf32>) {{.*}} why = "no scales"
// CHECK: arith.truncf
func.func @depthwise_half(%x: tensor<1x8x4xf16>, %w: tensor<4x3x1xf16>) -> tensor<1x6x4xf16> {
  %y = "quantir.conv"(%x, %w) {window = {groups = 4}, why = "no scales"}
      : (tensor<1x8x4xf16>, tensor<4x3x1xf16>) -> tensor<1x6x4xf16>
  return %y : tensor<1x6x4xf16>
}
