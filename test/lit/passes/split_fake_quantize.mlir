// RUN: quantir-opt %s --split-fake-quantize | FileCheck %s

#u8 = {storage = "u8"}

// CHECK-LABEL: @read_by_a_layer(
func.func @read_by_a_layer(%x: tensor<?x8xf32>, %w: tensor<8x4xf32>) -> tensor<?x4xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x8xf32>
  // CHECK: %[[CODES:.*]] = "quantir.quantize"(%arg0, %[[SCALE:.*]], %[[ZERO:.*]]) {
  // CHECK: %[[REAL:.*]] = "quantir.dequantize"(%[[CODES]], %[[SCALE]], %[[ZERO]])
  // CHECK: "quantir.matmul"(%[[REAL]], %arg1)
  %s = arith.constant dense<0.03> : tensor<f32>
  %z = arith.constant dense<3> : tensor<i8>
  %fake = "quantir.fake_quantize"(%x, %s, %z) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<?x8xf32>, tensor<f32>, tensor<i8>) -> tensor<?x8xf32>
  %y = "quantir.matmul"(%fake, %w) {transpose_rhs = false, why = ""}
      : (tensor<?x8xf32>, tensor<8x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @only_returned(
func.func @only_returned(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<4x8xf32> {
  // CHECK: "quantir.fake_quantize"
  %y = "quantir.fake_quantize"(%x, %s, %z) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
