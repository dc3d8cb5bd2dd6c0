// RUN: quantir-opt %s --form-integer-contractions | FileCheck %s

#i8 = {storage = "i8"}
#u8 = {storage = "u8"}
#u16 = {storage = "u16"}
#e4m3fn = {storage = "e4m3fn"}

// CHECK-LABEL: @known_parameters(
func.func @known_parameters(%q: tensor<?x8xi8>, %w: tensor<2x8xi8>) -> tensor<?x2xf32> {
  // CHECK: %[[SCALE:.*]] = arith.constant dense<{{\[\[}}1.250000e-01, -1.000000e+00]]> : tensor<1x2xf32>
  // CHECK: %[[SUM:.*]] = "quantir.int_matmul"(%arg0, %arg1, {{.*}}lhs_signed = false, rhs_signed = true{{.*}}x2xi32>
  // CHECK: "quantir.rescale"(%[[SUM]], %[[SCALE]])
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<171> : tensor<i32>
  %ws = arith.constant dense<[[0.25], [-2.0]]> : tensor<2x1xf32>
  %wz = arith.constant dense<[[3], [-1]]> : tensor<2x1xi64>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<?x8xi8>, tensor<f32>, tensor<i32>) -> tensor<?x8xf32>
  %b = "quantir.dequantize"(%w, %ws, %wz) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<2x8xi8>, tensor<2x1xf32>, tensor<2x1xi64>) -> tensor<2x8xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = true, why = ""}
      : (tensor<?x8xf32>, tensor<2x8xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}

// CHECK-LABEL: @per_token(
func.func @per_token(%q: tensor<?x8xi8>, %s: tensor<?x1xf32>, %z: tensor<?x1xi8>, %w: tensor<8x2xi8>, %ws: tensor<1x2xf32>, %wz: tensor<i8>)
    -> tensor<?x2xf32> {
  // CHECK: %[[SUM:.*]] = "quantir.int_matmul"(%arg0, %arg3, %arg2, %arg5){{.*}}x2xi32>
  // CHECK: "quantir.rescale"(%[[SUM]], %arg1, %arg4)
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<?x8xi8>, tensor<?x1xf32>, tensor<?x1xi8>) -> tensor<?x8xf32>
  %b = "quantir.dequantize"(%w, %ws, %wz) {scheme = #i8, block = array<i64: 0, 1>}
      : (tensor<8x2xi8>, tensor<1x2xf32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<?x8xf32>, tensor<8x2xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}

// CHECK-LABEL: @clamped_wide_zero_point(
func.func @clamped_wide_zero_point(%q: tensor<3x8xi8>, %s: tensor<f32>, %raw: tensor<3x1xf32>, %w: tensor<8x2xi8>, %wz: tensor<i8>)
    -> tensor<3x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}(tensor<3x8xi8>, tensor<8x2xi8>, tensor<3x1xi8>, tensor<i8>) -> tensor<3x2xi32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %above = "quantir.elementwise"(%raw, %bound) {function = "maximum", unsigned = false}
      : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %top = arith.constant dense<255.0> : tensor<f32>
  %within = "quantir.elementwise"(%above, %top) {function = "minimum", unsigned = false}
      : (tensor<3x1xf32>, tensor<f32>) -> tensor<3x1xf32>
  %z = "quantir.cast"(%within) {unsigned = false, unsigned_result = false} : (tensor<3x1xf32>) -> tensor<3x1xi32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 1, 0>}
      : (tensor<3x8xi8>, tensor<f32>, tensor<3x1xi32>) -> tensor<3x8xf32>
  %b = "quantir.dequantize"(%w, %s, %wz) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<3x8xf32>, tensor<8x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @unbounded_wide_zero_point(
func.func @unbounded_wide_zero_point(%q: tensor<3x8xi8>, %s: tensor<f32>, %z: tensor<3x1xi32>, %w: tensor<8x2xi8>, %wz: tensor<i8>)
    -> tensor<3x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}tensor<3x1xi32>, tensor<i8>) -> tensor<3x2xi64>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 1, 0>}
      : (tensor<3x8xi8>, tensor<f32>, tensor<3x1xi32>) -> tensor<3x8xf32>
  %b = "quantir.dequantize"(%w, %s, %wz) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<3x8xf32>, tensor<8x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @vector_by_batch(
func.func @vector_by_batch(%q: tensor<8xi8>, %w: tensor<3x8x2xi8>, %s: tensor<f32>, %ws: tensor<3x1x2xf32>, %z: tensor<i8>)
    -> tensor<3x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}-> tensor<3x2xi32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<8xi8>, tensor<f32>, tensor<i8>) -> tensor<8xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #u8, block = array<i64: 1, 0, 1>}
      : (tensor<3x8x2xi8>, tensor<3x1x2xf32>, tensor<i8>) -> tensor<3x8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<8xf32>, tensor<3x8x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// 257 * 65535 * 128 is just over 2^31.
// CHECK-LABEL: @sum_may_overflow(
func.func @sum_may_overflow(%q: tensor<1x257xi16>, %w: tensor<257x2xi8>, %s: tensor<f32>) -> tensor<1x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}-> tensor<1x2xi64>
  %z = arith.constant dense<0> : tensor<i32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u16, block = array<i64: 0, 0>}
      : (tensor<1x257xi16>, tensor<f32>, tensor<i32>) -> tensor<1x257xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<257x2xi8>, tensor<f32>, tensor<i32>) -> tensor<257x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x257xf32>, tensor<257x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @known_weights_bound_the_sum(
func.func @known_weights_bound_the_sum(%q: tensor<1x257xi16>, %s: tensor<f32>) -> tensor<1x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}-> tensor<1x2xi32>
  %w = arith.constant dense<127> : tensor<257x2xi8>
  %z = arith.constant dense<0> : tensor<i32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u16, block = array<i64: 0, 0>}
      : (tensor<1x257xi16>, tensor<f32>, tensor<i32>) -> tensor<1x257xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<257x2xi8>, tensor<f32>, tensor<i32>) -> tensor<257x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x257xf32>, tensor<257x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @unknown_depth(
func.func @unknown_depth(%q: tensor<?xi8>, %w: tensor<?x2xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}-> tensor<2xi64>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0>}
      : (tensor<?xi8>, tensor<f32>, tensor<i8>) -> tensor<?xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<?x2xi8>, tensor<f32>, tensor<i8>) -> tensor<?x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<?xf32>, tensor<?x2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @scales_too_small_to_combine(
func.func @scales_too_small_to_combine(%q: tensor<1x8xi8>, %w: tensor<8x2xi8>, %z: tensor<i8>) -> tensor<1x2xf32> {
  // CHECK: "quantir.rescale"(%{{.*}}, %[[SCALE:.*]], %[[SCALE]])
  %s = arith.constant dense<1.0e-21> : tensor<f32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf32>, tensor<8x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @groups(
func.func @groups(%q: tensor<?x96xi8>, %s: tensor<?x1xf32>, %w: tensor<2x96xi8>, %ws: tensor<2x3xf32>, %wz: tensor<2x3xi8>, %z: tensor<i8>)
    -> tensor<?x2xf32> {
  // CHECK: "quantir.int_matmul"{{.*}}(tensor<3x?x32xi8>, tensor<3x2x32xi8>, {{.*}} -> tensor<3x?x2xi32>
  // CHECK: "quantir.rescale"
  // CHECK: "quantir.reduce"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<?x96xi8>, tensor<?x1xf32>, tensor<i8>) -> tensor<?x96xf32>
  %b = "quantir.dequantize"(%w, %ws, %wz) {scheme = #i8, block = array<i64: 1, 32>}
      : (tensor<2x96xi8>, tensor<2x3xf32>, tensor<2x3xi8>) -> tensor<2x96xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = true, why = ""}
      : (tensor<?x96xf32>, tensor<2x96xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}

// CHECK-LABEL: @small_groups(
func.func @small_groups(%q: tensor<1x8xi8>, %s: tensor<f32>, %w: tensor<2x8xi8>, %ws: tensor<2x2xf32>, %z: tensor<i8>)
    -> tensor<1x2xf32> {
  // CHECK: why = "the weight's scale changes every 4 terms, and integer sums need 16"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #i8, block = array<i64: 1, 4>}
      : (tensor<2x8xi8>, tensor<2x2xf32>, tensor<i8>) -> tensor<2x8xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = true, why = ""}
      : (tensor<1x8xf32>, tensor<2x8xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @scales_along_the_sum(
func.func @scales_along_the_sum(%q: tensor<1x8xi8>, %s: tensor<f32>, %w: tensor<8x2xi8>, %ws: tensor<8x1xf32>, %z: tensor<i8>)
    -> tensor<1x2xf32> {
  // CHECK: why = "the weight has a scale for each index of the summed axis"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<8x2xi8>, tensor<8x1xf32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf32>, tensor<8x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @spelled_with_casts(
func.func @spelled_with_casts(%q: tensor<3x8xi8>, %w: tensor<2x8xi8>, %ws: tensor<2x1xf32>) -> tensor<3x2xf32> {
  // CHECK-NOT: quantir.cast
  // CHECK: "quantir.int_matmul"(%arg0, {{.*}}lhs_signed = false, rhs_signed = true
  %z = arith.constant dense<128.0> : tensor<f32>
  %real = "quantir.cast"(%q) {unsigned = true, unsigned_result = false} : (tensor<3x8xi8>) -> tensor<3x8xf32>
  %a = "quantir.elementwise"(%real, %z) {function = "subtract", unsigned = false}
      : (tensor<3x8xf32>, tensor<f32>) -> tensor<3x8xf32>
  %wide = "quantir.cast"(%w) {unsigned = false, unsigned_result = false} : (tensor<2x8xi8>) -> tensor<2x8xf32>
  %scaled = "quantir.elementwise"(%wide, %ws) {function = "multiply", unsigned = false}
      : (tensor<2x8xf32>, tensor<2x1xf32>) -> tensor<2x8xf32>
  %empty2 = tensor.empty() : tensor<8x2xf32>
  %b = linalg.transpose ins(%scaled : tensor<2x8xf32>) outs(%empty2 : tensor<8x2xf32>) permutation = [1, 0]
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<3x8xf32>, tensor<8x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @fractional_zero_point(
func.func @fractional_zero_point(%q: tensor<1x8xi8>, %w: tensor<8x2xi8>, %s: tensor<f32>) -> tensor<1x2xf32> {
  // CHECK: why = "the input's zero point is not a 32-bit integer"
  %z = arith.constant dense<0.5> : tensor<f32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<f32>) -> tensor<1x8xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<f32>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf32>, tensor<8x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @widened_integers(
func.func @widened_integers(%q: tensor<3x8xi8>, %w: tensor<8x2xi8>) -> tensor<3x2xi64> {
  // CHECK: "quantir.int_matmul"(%arg0, %arg1, {{.*}}lhs_signed = false, rhs_signed = true{{.*}}-> tensor<3x2xi32>
  // CHECK: "quantir.cast"{{.*}}(tensor<3x2xi32>) -> tensor<3x2xi64>
  %a = "quantir.cast"(%q) {unsigned = true, unsigned_result = false} : (tensor<3x8xi8>) -> tensor<3x8xi64>
  %b = "quantir.cast"(%w) {unsigned = false, unsigned_result = false} : (tensor<8x2xi8>) -> tensor<8x2xi64>
  %z = arith.constant dense<0> : tensor<i64>
  %y = "quantir.int_matmul"(%a, %b, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<3x8xi64>, tensor<8x2xi64>, tensor<i64>, tensor<i64>) -> tensor<3x2xi64>
  return %y : tensor<3x2xi64>
}

// CHECK-LABEL: @weight_only(
func.func @weight_only(%x: tensor<1x8xf32>, %w: tensor<8x2xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<1x2xf32> {
  // CHECK: why = "the input is not quantized"
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%x, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf32>, tensor<8x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @rounded_to_half(
func.func @rounded_to_half(%q: tensor<1x8xi8>, %w: tensor<8x2xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<1x2xf16> {
  // CHECK: why = "the input is rounded to float16 after scaling, which an integer sum would skip"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf16>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf16>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf16>, tensor<8x2xf16>) -> tensor<1x2xf16>
  return %y : tensor<1x2xf16>
}

// CHECK-LABEL: @float8(
func.func @float8(%q: tensor<1x8xi8>, %w: tensor<8x2xi8>, %s: tensor<f32>) -> tensor<1x2xf32> {
  // CHECK: why = "the input is float8_e4m3fn, which is widened to floats"
  %z = arith.constant dense<0> : tensor<i8>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #e4m3fn, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf32>
  %b = "quantir.dequantize"(%w, %s, %z) {scheme = #e4m3fn, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf32>
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf32>, tensor<8x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// The codes reach 127, one past which does not fit the zero point's own type.
// CHECK-LABEL: @known_scale_is_rounded_to_half(
func.func @known_scale_is_rounded_to_half(%q: tensor<1x8xi8>, %w: tensor<8x2xi8>) -> tensor<1x2xf16> {
  // CHECK: why = "the input is rounded to float16 after scaling, which an integer sum would skip"
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %x = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<1x8xi8>, tensor<f32>, tensor<i8>) -> tensor<1x8xf16>
  %weight = "quantir.dequantize"(%w, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<8x2xi8>, tensor<f32>, tensor<i8>) -> tensor<8x2xf16>
  %y = "quantir.matmul"(%x, %weight) {transpose_rhs = false, why = ""}
      : (tensor<1x8xf16>, tensor<8x2xf16>) -> tensor<1x2xf16>
  return %y : tensor<1x2xf16>
}
