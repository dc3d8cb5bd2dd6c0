// RUN: quantir-opt %s --fuse-epilogues | FileCheck %s

#u8 = {storage = "u8"}
#i = affine_map<(i) -> (i)>
#ij_none = affine_map<(i, j) -> ()>
#ij_j = affine_map<(i, j) -> (j)>
#ij = affine_map<(i, j) -> (i, j)>

// CHECK-LABEL: @bias_residual_and_relu(
func.func @bias_residual_and_relu(%a: tensor<?x8xi8>, %b: tensor<8x4xi8>, %z: tensor<i8>, %s: tensor<f32>, %bias: tensor<4xf32>, %skip: tensor<?x4xf32>)
    -> tensor<?x4xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %a, %c0 : tensor<?x8xi8>
  // CHECK: "quantir.rescale"(%{{.*}}, %arg3, %{{.*}}, %arg5) {high = 0x7F800000 : f32, low = 0.0
  // CHECK-NEXT: return
  %sum = "quantir.int_matmul"(%a, %b, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<?x8xi8>, tensor<8x4xi8>, tensor<i8>, tensor<i8>) -> tensor<?x4xi32>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<?x4xi32>, tensor<f32>) -> tensor<?x4xf32>
  %empty = tensor.empty(%n) : tensor<?x4xf32>
  %biased = linalg.generic {indexing_maps = [#ij, #ij_j, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%real, %bias : tensor<?x4xf32>, tensor<4xf32>) outs(%empty : tensor<?x4xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.addf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<?x4xf32>
  %joined = linalg.generic {indexing_maps = [#ij, #ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%skip, %biased : tensor<?x4xf32>, tensor<?x4xf32>) outs(%empty : tensor<?x4xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.addf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<?x4xf32>
  %y = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%joined : tensor<?x4xf32>) outs(%empty : tensor<?x4xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 0.0 : f32
    %keep = arith.cmpf ugt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @cast_and_multiply(
func.func @cast_and_multiply(%a: tensor<3x8xi8>, %b: tensor<8x4xi8>, %z: tensor<i8>, %s: tensor<f32>)
    -> tensor<3x4xf32> {
  // CHECK: "quantir.rescale"(%{{.*}}, %arg3)
  // CHECK-NEXT: return
  %sum = "quantir.int_matmul"(%a, %b, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<3x8xi8>, tensor<8x4xi8>, tensor<i8>, tensor<i8>) -> tensor<3x4xi32>
  %empty = tensor.empty() : tensor<3x4xf32>
  %real = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%sum : tensor<3x4xi32>) outs(%empty : tensor<3x4xf32>) {
  ^bb0(%u0: i32, %out: f32):
    %r = arith.sitofp %u0 : i32 to f32
    linalg.yield %r : f32
  } -> tensor<3x4xf32>
  %y = linalg.generic {indexing_maps = [#ij, #ij_none, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%real, %s : tensor<3x4xf32>, tensor<f32>) outs(%empty : tensor<3x4xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.mulf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: @multiply_after_bias(
func.func @multiply_after_bias(%sum: tensor<3x4xi32>, %s: tensor<f32>, %bias: tensor<4xf32>) -> tensor<3x4xf32> {
  // CHECK: "quantir.rescale"
  // CHECK: arith.mulf
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<3x4xi32>, tensor<f32>) -> tensor<3x4xf32>
  %empty = tensor.empty() : tensor<3x4xf32>
  %biased = linalg.generic {indexing_maps = [#ij, #ij_j, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%real, %bias : tensor<3x4xf32>, tensor<4xf32>) outs(%empty : tensor<3x4xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.addf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<3x4xf32>
  %y = linalg.generic {indexing_maps = [#ij, #ij_none, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%biased, %s : tensor<3x4xf32>, tensor<f32>) outs(%empty : tensor<3x4xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.mulf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: @second_reader(
func.func @second_reader(%sum: tensor<64xi32>, %s: tensor<f32>) -> (tensor<64xf32>, tensor<64xf32>) {
  // CHECK: arith.select
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %empty = tensor.empty() : tensor<64xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%real : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 0.0 : f32
    %keep = arith.cmpf ugt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  return %y, %real : tensor<64xf32>, tensor<64xf32>
}

// CHECK-LABEL: @relu_repeated_by_quantize(
func.func @relu_repeated_by_quantize(%sum: tensor<64xi32>, %s: tensor<f32>) -> tensor<64xi8> {
  // CHECK: "quantir.rescale"(%arg0, %arg1) {high = 0x7F800000 : f32, low = 0xFF800000
  %t = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %empty = tensor.empty() : tensor<64xf32>
  %positive = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%real : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 0.0 : f32
    %keep = arith.cmpf ugt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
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
  %empty = tensor.empty() : tensor<64xf32>
  %positive = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%real : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 0.0 : f32
    %keep = arith.cmpf ugt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  %y = "quantir.quantize"(%positive, %t, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xf32>, tensor<f32>, tensor<i8>) -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK-LABEL: @clamp_that_hides_nan(
func.func @clamp_that_hides_nan(%sum: tensor<64xi32>, %s: tensor<f32>) -> tensor<64xf32> {
  // CHECK: arith.select
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %empty = tensor.empty() : tensor<64xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%real : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 6.0 : f32
    %keep = arith.cmpf olt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// CHECK-LABEL: @clamp_of_a_finite_sum(
func.func @clamp_of_a_finite_sum(%sum: tensor<64xi32>) -> tensor<64xf32> {
  // CHECK: "quantir.rescale"({{.*}}) {high = 6.0
  // CHECK-NEXT: return
  %s = arith.constant dense<0.1> : tensor<f32>
  %real = "quantir.rescale"(%sum, %s) {low = 0xFF800000 : f32, high = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
      : (tensor<64xi32>, tensor<f32>) -> tensor<64xf32>
  %empty = tensor.empty() : tensor<64xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%real : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %bound = arith.constant 6.0 : f32
    %keep = arith.cmpf olt, %u0, %bound : f32
    %r = arith.select %keep, %u0, %bound : f32
    linalg.yield %r : f32
  } -> tensor<64xf32>
  return %y : tensor<64xf32>
}
