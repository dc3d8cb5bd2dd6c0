// RUN: quantir-opt %s --rescale-in-fixed-point | FileCheck %s --check-prefix=FIXED
// RUN: quantir-opt %s --to=tosa | FileCheck %s --check-prefix=TOSA
// RUN: quantir-opt %s --to=named-linalg | FileCheck %s --check-prefix=NAMED

// The bias is 250 units of the sum, and the clamp from 0 to 6 becomes one of codes.
// FIXED-DAG: arith.constant dense<250>
// FIXED-NOT: f32
// FIXED: "quantir.requantize"
// FIXED-SAME: high = 130 : i64, low = 10 : i64, rounding = "single", zero_point = 10

// TOSA: tosa.bitwise_xor
// TOSA: tosa.matmul
// TOSA: tosa.rescale
// TOSA-SAME: SINGLE_ROUND
// TOSA: tosa.clamp
// TOSA-SAME: max_val = 2 : i8, min_val = -118 : i8
// TOSA: tosa.bitwise_xor

// NAMED: linalg.quantized_matmul
// NAMED: arith.mulf
func.func @main(%x: tensor<2x8xi8>, %w: tensor<8x4xi8>) -> tensor<2x4xi8> {
  %zero = arith.constant dense<0> : tensor<i8>
  %ten = arith.constant dense<10> : tensor<i8>
  %scale = arith.constant dense<0.001> : tensor<f32>
  %bias = arith.constant dense<0.25> : tensor<f32>
  %step = arith.constant dense<0.05> : tensor<f32>
  %sum = "quantir.int_matmul"(%x, %w, %ten, %zero) {lhs_signed = false, rhs_signed = true, transpose_rhs = false}
      : (tensor<2x8xi8>, tensor<8x4xi8>, tensor<i8>, tensor<i8>) -> tensor<2x4xi32>
  %real = "quantir.rescale"(%sum, %scale, %bias) {low = 0.0 : f32, high = 6.0 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 1, 0>}
      : (tensor<2x4xi32>, tensor<f32>, tensor<f32>) -> tensor<2x4xf32>
  %codes = "quantir.quantize"(%real, %step, %ten) {scheme = {storage = "u8"}, block = array<i64: 0, 0>}
      : (tensor<2x4xf32>, tensor<f32>, tensor<i8>) -> tensor<2x4xi8>
  return %codes : tensor<2x4xi8>
}
