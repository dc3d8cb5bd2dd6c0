// RUN: quantir-opt %s --fold-constants | FileCheck %s

#i8 = {storage = "i8"}
#i32 = {storage = "i32"}

// CHECK-LABEL: @weight_is_quantized_once(
func.func @weight_is_quantized_once(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK: %[[CODES:.*]] = arith.constant dense<{{\[\[}}2, -4], [0, 127]]> : tensor<2x2xi8>
  // CHECK-NOT: "quantir.quantize"
  // CHECK: "quantir.dequantize"(%[[CODES]],
  %w = arith.constant dense<[[1.25, -2.0], [0.25, 900.0]]> : tensor<2x2xf32>
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %codes = "quantir.quantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<2x2xf32>, tensor<f32>, tensor<i8>) -> tensor<2x2xi8>
  %real = "quantir.dequantize"(%codes, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<2x2xi8>, tensor<f32>, tensor<i8>) -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %real) {transpose_rhs = false, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @as_many_scales_as_codes(
func.func @as_many_scales_as_codes(%x: tensor<3x1xf32>) -> tensor<3x2xf32> {
  // CHECK: "quantir.dequantize"
  %codes = arith.constant dense<[[5], [-7]]> : tensor<2x1xi8>
  %s = arith.constant dense<[[0.5], [0.25]]> : tensor<2x1xf32>
  %z = arith.constant dense<0> : tensor<i8>
  %real = "quantir.dequantize"(%codes, %s, %z) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<2x1xi8>, tensor<2x1xf32>, tensor<i8>) -> tensor<2x1xf32>
  %y = "quantir.matmul"(%x, %real) {transpose_rhs = true, why = ""}
      : (tensor<3x1xf32>, tensor<2x1xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @half_weight_stays_narrow(
func.func @half_weight_stays_narrow(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK: arith.constant dense<{{\[\[}}1.000000e+00, 3.000000e+00], {{.*}} : tensor<2x2xf16>
  // CHECK: "quantir.cast"
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf16>
  %empty = tensor.empty() : tensor<2x2xf16>
  %t = linalg.transpose ins(%w : tensor<2x2xf16>) outs(%empty : tensor<2x2xf16>) permutation = [1, 0]
  %wide = "quantir.cast"(%t) {unsigned = false, unsigned_result = false} : (tensor<2x2xf16>) -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %wide) {transpose_rhs = false, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @weight_with_a_run_time_scale(
func.func @weight_with_a_run_time_scale(%x: tensor<3x2xf32>, %s: tensor<f32>) -> tensor<3x2xf32> {
  // CHECK: "quantir.cast"
  %w = arith.constant dense<[[1, 2], [3, 4]]> : tensor<2x2xi8>
  %wide = "quantir.cast"(%w) {unsigned = false, unsigned_result = false} : (tensor<2x2xi8>) -> tensor<2x2xf32>
  %scaled = "quantir.elementwise"(%wide, %s) {function = "multiply", unsigned = false}
      : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %scaled) {transpose_rhs = false, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @embedding_table_stays_narrow(
func.func @embedding_table_stays_narrow(%flags: tensor<3xi1>) -> tensor<3xf32> {
  // CHECK: "quantir.dequantize"
  %codes = arith.constant dense<[5, -7]> : tensor<2xi8>
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %table = "quantir.dequantize"(%codes, %s, %z) {scheme = #i8, block = array<i64: 0>}
      : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  %ids = "quantir.cast"(%flags) {unsigned = true, unsigned_result = false} : (tensor<3xi1>) -> tensor<3xi64>
  %y = "quantir.gather"(%table, %ids) {follows = array<i64: -1>, first = 0}
      : (tensor<2xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// CHECK-LABEL: @integer_bias(
func.func @integer_bias(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK: arith.constant dense<{{\[\[}}5.000000e-01, -1.500000e+00]]> : tensor<1x2xf32>
  // CHECK-NOT: "quantir.dequantize"
  %codes = arith.constant dense<[[1, -3]]> : tensor<1x2xi32>
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i32>
  %bias = "quantir.dequantize"(%codes, %s, %z) {scheme = #i32, block = array<i64: 0, 0>}
      : (tensor<1x2xi32>, tensor<f32>, tensor<i32>) -> tensor<1x2xf32>
  %y = "quantir.elementwise"(%x, %bias) {function = "add", unsigned = false}
      : (tensor<3x2xf32>, tensor<1x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @views(
func.func @views(%x: tensor<f32>) -> tensor<6xf32> {
  // CHECK: arith.constant dense<[0.000000e+00, 2.000000e+00, 4.000000e+00, 0.000000e+00, 2.000000e+00, 4.000000e+00]>
  // CHECK-NEXT: return
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %flat = tensor.collapse_shape %w [[0, 1]] : tensor<2x2xf32> into tensor<4xf32>
  %odd = tensor.extract_slice %flat[1] [2] [2] : tensor<4xf32> to tensor<2xf32>
  %filler = arith.constant 0.0 : f32
  %padded = tensor.pad %odd low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %filler : f32
  } : tensor<2xf32> to tensor<4xf32>
  %y = tensor.concat dim(0) %padded, %odd : (tensor<4xf32>, tensor<2xf32>) -> tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @large_broadcast(
func.func @large_broadcast() -> tensor<4096x2xf32> {
  // CHECK: linalg.broadcast
  %row = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %empty = tensor.empty() : tensor<4096x2xf32>
  %y = linalg.broadcast ins(%row : tensor<2xf32>) outs(%empty : tensor<4096x2xf32>) dimensions = [0]
  return %y : tensor<4096x2xf32>
}

// CHECK-LABEL: @check_that_holds(
func.func @check_that_holds() -> tensor<2xf32> {
  // CHECK: arith.constant dense<[2.000000e+00, 1.000000e+00]>
  // CHECK-NEXT: return
  %w = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %at = arith.constant dense<[1, 0]> : tensor<2xi64>
  %y = "quantir.gather"(%w, %at) {follows = array<i64: -1>, first = 0}
      : (tensor<2xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// The model must still fail when it runs.
// CHECK-LABEL: @check_that_fails(
func.func @check_that_fails() -> tensor<2xf32> {
  // CHECK: "quantir.gather"
  %w = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %at = arith.constant dense<[1, 2]> : tensor<2xi64>
  %y = "quantir.gather"(%w, %at) {follows = array<i64: -1>, first = 0}
      : (tensor<2xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @inside_a_branch(
func.func @inside_a_branch(%flag: tensor<i1>, %x: tensor<2xf32>) -> tensor<2xf32> {
  // CHECK: arith.constant dense<[-1.000000e+00, -2.000000e+00]>
  // CHECK-NOT: quantir
  %w = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %taken = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %taken -> tensor<2xf32> {
    %negated = "quantir.elementwise"(%w) {function = "negative", unsigned = false} : (tensor<2xf32>) -> tensor<2xf32>
    scf.yield %negated : tensor<2xf32>
  } else {
    scf.yield %x : tensor<2xf32>
  }
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @nested_scales_stay_narrow(
func.func @nested_scales_stay_narrow(%x: tensor<3x4xf32>) -> tensor<3x1xf32> {
  // CHECK: %[[SCALES:.*]] = "quantir.dequantize"({{.*}} -> tensor<1x2xf32>
  // CHECK: "quantir.dequantize"(%{{.*}}, %[[SCALES]],
  %codes = arith.constant dense<[[5, -7, 1, 2]]> : tensor<1x4xi8>
  %inner = arith.constant dense<[[3, 9]]> : tensor<1x2xi8>
  %outer = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %s = "quantir.dequantize"(%inner, %outer, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x2xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2xf32>
  %real = "quantir.dequantize"(%codes, %s, %z) {scheme = #i8, block = array<i64: 1, 2>}
      : (tensor<1x4xi8>, tensor<1x2xf32>, tensor<i8>) -> tensor<1x4xf32>
  %y = "quantir.matmul"(%x, %real) {transpose_rhs = true, why = ""}
      : (tensor<3x4xf32>, tensor<1x4xf32>) -> tensor<3x1xf32>
  return %y : tensor<3x1xf32>
}

// Code 6 is beyond the table, and its high bit is ignored.
// CHECK-LABEL: @table_and_offset(
func.func @table_and_offset() -> tensor<3xf32> {
  // CHECK: arith.constant dense<[8.000000e+00, 1.600000e+01, 1.100000e+01]>
  %codes = arith.constant dense<[0, 3, 6]> : tensor<3xi8>
  %s = arith.constant dense<2.0> : tensor<f32>
  %offset = arith.constant dense<10.0> : tensor<f32>
  %y = "quantir.dequantize"(%codes, %s, %offset)
      {scheme = {storage = "u8", table = array<f32: -1.0, 0.0, 0.5, 3.0>, offset = true}, block = array<i64: 0>}
      : (tensor<3xi8>, tensor<f32>, tensor<f32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
