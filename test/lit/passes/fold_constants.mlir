// RUN: quantir-opt %s --fold-constants | FileCheck %s

#i8 = {storage = "i8"}
#i32 = {storage = "i32"}
#i = affine_map<(i) -> (i)>
#ij_none = affine_map<(i, j) -> ()>
#ij_j = affine_map<(i, j) -> (j)>
#ij = affine_map<(i, j) -> (i, j)>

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
  // CHECK: arith.extf
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf16>
  %empty = tensor.empty() : tensor<2x2xf16>
  %t = linalg.transpose ins(%w : tensor<2x2xf16>) outs(%empty : tensor<2x2xf16>) permutation = [1, 0]
  %empty1 = tensor.empty() : tensor<2x2xf32>
  %wide = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%t : tensor<2x2xf16>) outs(%empty1 : tensor<2x2xf32>) {
  ^bb0(%u0: f16, %out: f32):
    %r = arith.extf %u0 : f16 to f32
    linalg.yield %r : f32
  } -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %wide) {transpose_rhs = false, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @weight_with_a_run_time_scale(
func.func @weight_with_a_run_time_scale(%x: tensor<3x2xf32>, %s: tensor<f32>) -> tensor<3x2xf32> {
  // CHECK: arith.sitofp
  %w = arith.constant dense<[[1, 2], [3, 4]]> : tensor<2x2xi8>
  %empty = tensor.empty() : tensor<2x2xf32>
  %wide = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%w : tensor<2x2xi8>) outs(%empty : tensor<2x2xf32>) {
  ^bb0(%u0: i8, %out: f32):
    %r = arith.sitofp %u0 : i8 to f32
    linalg.yield %r : f32
  } -> tensor<2x2xf32>
  %scaled = linalg.generic {indexing_maps = [#ij, #ij_none, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%wide, %s : tensor<2x2xf32>, tensor<f32>) outs(%empty : tensor<2x2xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.mulf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<2x2xf32>
  %y = "quantir.matmul"(%x, %scaled) {transpose_rhs = false, why = ""}
      : (tensor<3x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @embedding_table_stays_narrow(
func.func @embedding_table_stays_narrow(%ids: tensor<3xi1>) -> tensor<3xf32> {
  // CHECK: "quantir.dequantize"
  %codes = arith.constant dense<[5, -7]> : tensor<2xi8>
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %table = "quantir.dequantize"(%codes, %s, %z) {scheme = #i8, block = array<i64: 0>}
      : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  %empty = tensor.empty() : tensor<3xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%ids : tensor<3xi1>) outs(%empty : tensor<3xf32>) {
  ^bb0(%u0: i1, %out: f32):
    %row = arith.index_castui %u0 : i1 to index
    %r = tensor.extract %table[%row] : tensor<2xf32>
    linalg.yield %r : f32
  } -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// CHECK-LABEL: @integer_bias(
func.func @integer_bias(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK: arith.constant dense<[5.000000e-01, -1.500000e+00]> : tensor<2xf32>
  // CHECK-NOT: "quantir.dequantize"
  %codes = arith.constant dense<[1, -3]> : tensor<2xi32>
  %s = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i32>
  %bias = "quantir.dequantize"(%codes, %s, %z) {scheme = #i32, block = array<i64: 0>}
      : (tensor<2xi32>, tensor<f32>, tensor<i32>) -> tensor<2xf32>
  %empty = tensor.empty() : tensor<3x2xf32>
  %y = linalg.generic {indexing_maps = [#ij, #ij_j, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%x, %bias : tensor<3x2xf32>, tensor<2xf32>) outs(%empty : tensor<3x2xf32>) {
  ^bb0(%u0: f32, %v0: f32, %out: f32):
    %r = arith.addf %u0, %v0 : f32
    linalg.yield %r : f32
  } -> tensor<3x2xf32>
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
func.func @large_broadcast(%x: tensor<f32>) -> tensor<4096x2xf32> {
  // CHECK: linalg.generic
  %row = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %empty = tensor.empty() : tensor<4096x2xf32>
  %y = linalg.generic {indexing_maps = [#ij_j, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%row : tensor<2xf32>) outs(%empty : tensor<4096x2xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %r = arith.negf %u0 : f32
    linalg.yield %r : f32
  } -> tensor<4096x2xf32>
  return %y : tensor<4096x2xf32>
}

// CHECK-LABEL: @check_that_holds(
func.func @check_that_holds(%x: tensor<f32>) -> tensor<2xf32> {
  // CHECK: arith.constant dense<[-1.000000e+00, -2.000000e+00]>
  // CHECK-NEXT: return
  %w = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%w : tensor<2xf32>) outs(%empty : tensor<2xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %ok = arith.cmpf ord, %u0, %u0 : f32
    cf.assert %ok, "NaN"
    %r = arith.negf %u0 : f32
    linalg.yield %r : f32
  } -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// The model must still fail when it runs.
// CHECK-LABEL: @check_that_fails(
func.func @check_that_fails(%x: tensor<f32>) -> tensor<2xf32> {
  // CHECK: cf.assert
  %w = arith.constant dense<[1.0, 0x7FC00000]> : tensor<2xf32>
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%w : tensor<2xf32>) outs(%empty : tensor<2xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %ok = arith.cmpf ord, %u0, %u0 : f32
    cf.assert %ok, "NaN"
    %r = arith.negf %u0 : f32
    linalg.yield %r : f32
  } -> tensor<2xf32>
  return %y : tensor<2xf32>
}
