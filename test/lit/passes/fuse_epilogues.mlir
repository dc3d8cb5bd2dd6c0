// RUN: quantir-opt %s --fuse-epilogues | FileCheck %s

#u8 = {storage = "u8"}

// CHECK-LABEL: @bias_residual_and_relu(
func.func @bias_residual_and_relu(%a: tensor<?x8xi8>, %b: tensor<8x4xi8>, %z: tensor<i8>, %s: tensor<f32>, %bias: tensor<1x4xf32>, %skip: tensor<?x4xf32>)
    -> tensor<?x4xf32> {
  // CHECK: "quantir.rescale"(%{{.*}}, %arg3, %{{.*}}, %arg5) {high = 0x7F800000 : f32, low = 0.0
  // CHECK-NEXT: return
  %sum = "quantir.int_matmul"(%a, %b, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<?x8xi8>, tensor<8x4xi8>, tensor<i8>, tensor<i8>) -> tensor<?x4xi32>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<?x4xi32>, tensor<f32>) -> tensor<?x4xf32>
  %biased = "quantir.elementwise"(%real, %bias) {function = "add", unsigned = false}
      : (tensor<?x4xf32>, tensor<1x4xf32>) -> tensor<?x4xf32>
  %joined = "quantir.elementwise"(%skip, %biased) {function = "add", unsigned = false}
      : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %y = "quantir.elementwise"(%joined, %bound) {function = "maximum", unsigned = false}
      : (tensor<?x4xf32>, tensor<f32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @cast_and_multiply(
func.func @cast_and_multiply(%a: tensor<3x8xi8>, %b: tensor<8x4xi8>, %z: tensor<i8>, %s: tensor<f32>)
    -> tensor<3x4xf32> {
  // CHECK: "quantir.rescale"(%{{.*}}, %arg3)
  // CHECK-NEXT: return
  %sum = "quantir.int_matmul"(%a, %b, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<3x8xi8>, tensor<8x4xi8>, tensor<i8>, tensor<i8>) -> tensor<3x4xi32>
  %real = "quantir.cast"(%sum) {unsigned = false, unsigned_result = false} : (tensor<3x4xi32>) -> tensor<3x4xf32>
  %y = "quantir.elementwise"(%real, %s) {function = "multiply", unsigned = false}
      : (tensor<3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: @multiply_after_bias(
func.func @multiply_after_bias(%sum: tensor<3x4xi32>, %s: tensor<f32>, %bias: tensor<1x4xf32>) -> tensor<3x4xf32> {
  // CHECK: "quantir.rescale"
  // CHECK: function = "multiply"
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<3x4xi32>, tensor<f32>) -> tensor<3x4xf32>
  %biased = "quantir.elementwise"(%real, %bias) {function = "add", unsigned = false}
      : (tensor<3x4xf32>, tensor<1x4xf32>) -> tensor<3x4xf32>
  %y = "quantir.elementwise"(%biased, %s) {function = "multiply", unsigned = false}
      : (tensor<3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: @second_reader(
func.func @second_reader(%sum: tensor<64xi32>, %s: tensor<f32>) -> (tensor<64xf32>, tensor<64xf32>) {
  // CHECK: function = "maximum"
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %y = "quantir.elementwise"(%real, %bound) {function = "maximum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  return %y, %real : tensor<64xf32>, tensor<64xf32>
}

// CHECK-LABEL: @relu_repeated_by_quantize(
func.func @relu_repeated_by_quantize(%sum: tensor<64xi32>, %s: tensor<f32>) -> tensor<64xi8> {
  // CHECK: "quantir.rescale"(%arg0, %arg1) {high = 0x7F800000 : f32, low = 0xFF800000
  %t = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %positive = "quantir.elementwise"(%real, %bound) {function = "maximum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  %y = "quantir.quantize"(%positive, %t, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xf32>, tensor<f32>, tensor<i8>) -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK-LABEL: @relu_above_the_least_code(
func.func @relu_above_the_least_code(%sum: tensor<64xi32>, %s: tensor<f32>) -> tensor<64xi8> {
  // CHECK: "quantir.rescale"(%arg0, %arg1) {high = 0x7F800000 : f32, low = 0.0
  %t = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<1> : tensor<i8>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %positive = "quantir.elementwise"(%real, %bound) {function = "maximum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  %y = "quantir.quantize"(%positive, %t, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xf32>, tensor<f32>, tensor<i8>) -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK-LABEL: @bound_that_is_nan(
func.func @bound_that_is_nan(%sum: tensor<64xi32>, %s: tensor<f32>) -> tensor<64xf32> {
  // CHECK: function = "minimum"
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %bound = arith.constant dense<0x7FC00000> : tensor<f32>
  %y = "quantir.elementwise"(%real, %bound) {function = "minimum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// CHECK-LABEL: @upper_bound(
func.func @upper_bound(%sum: tensor<64xi32>) -> tensor<64xf32> {
  // CHECK: "quantir.rescale"({{.*}}) {high = 6.0
  // CHECK-NEXT: return
  %s = arith.constant dense<0.1> : tensor<f32>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %bound = arith.constant dense<6.0> : tensor<f32>
  %y = "quantir.elementwise"(%real, %bound) {function = "minimum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  return %y : tensor<64xf32>
}
