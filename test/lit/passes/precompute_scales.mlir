// RUN: quantir-opt %s --fold-constants | FileCheck %s
// RUN: quantir-opt %s --fold-constants --no-precompute-scales | FileCheck %s --check-prefix=OFF

#e4m3fn = {storage = "e4m3fn"}

// OFF-LABEL: @weight_scale(
// OFF: "quantir.reduce"
// OFF: "quantir.quantize"
// CHECK-LABEL: @weight_scale(
func.func @weight_scale(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK-DAG: %[[SCALE:.*]] = arith.constant dense<{{\[\[}}7.812500e-03], [6.250000e-02]]> : tensor<2x1xf32>
  // CHECK-DAG: %[[CODES:.*]] = arith.constant dense<{{\[\[}}112, -2], [126, 80]]> : tensor<2x2xi8>
  // CHECK-NOT: "quantir.reduce"
  // CHECK-NOT: "quantir.quantize"
  // CHECK: "quantir.dequantize"(%[[CODES]], %[[SCALE]],
  %largest = arith.constant dense<448.0> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %w = arith.constant dense<[[1.0, -3.5], [28.0, 0.5]]> : tensor<2x2xbf16>
  %wide = "quantir.cast"(%w) {unsigned = false, unsigned_result = false} : (tensor<2x2xbf16>) -> tensor<2x2xf32>
  %abs = "quantir.elementwise"(%wide) {function = "abs", unsigned = false}
      : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %amax = "quantir.reduce"(%abs) {function = "maximum", axes = array<i64: 1>, unsigned = false}
      : (tensor<2x2xf32>) -> tensor<2x1xf32>
  %s = "quantir.elementwise"(%amax, %largest) {function = "divide", unsigned = false}
      : (tensor<2x1xf32>, tensor<f32>) -> tensor<2x1xf32>
  %codes = "quantir.quantize"(%wide, %s, %z) {scheme = #e4m3fn, block = array<i64: 1, 0>}
      : (tensor<2x2xf32>, tensor<2x1xf32>, tensor<i8>) -> tensor<2x2xi8>
  %real = "quantir.dequantize"(%codes, %s, %z) {scheme = #e4m3fn, block = array<i64: 1, 0>}
      : (tensor<2x2xi8>, tensor<2x1xf32>, tensor<i8>) -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %real) {transpose_rhs = true, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// OFF-LABEL: @activation_scale(
// CHECK-LABEL: @activation_scale(
func.func @activation_scale(%x: tensor<3x2xf32>) -> tensor<3x2xi8> {
  // CHECK: "quantir.reduce"
  // CHECK: "quantir.quantize"
  %z = arith.constant dense<0> : tensor<i8>
  %abs = "quantir.elementwise"(%x) {function = "abs", unsigned = false}
      : (tensor<3x2xf32>) -> tensor<3x2xf32>
  %amax = "quantir.reduce"(%abs) {function = "maximum", axes = array<i64: 1>, unsigned = false}
      : (tensor<3x2xf32>) -> tensor<3x1xf32>
  %codes = "quantir.quantize"(%x, %amax, %z) {scheme = #e4m3fn, block = array<i64: 1, 0>}
      : (tensor<3x2xf32>, tensor<3x1xf32>, tensor<i8>) -> tensor<3x2xi8>
  return %codes : tensor<3x2xi8>
}
