// RUN: quantir-opt %s --fold-constants | FileCheck %s
// RUN: quantir-opt %s --fold-constants --no-precompute-scales | FileCheck %s --check-prefix=OFF

#e4m3fn = {storage = "e4m3fn"}
#ij = affine_map<(i, j) -> (i, j)>
#ij_i0 = affine_map<(i, j) -> (i, 0)>

// OFF-LABEL: @weight_scale(
// OFF: "reduction"
// OFF: "quantir.quantize"
// CHECK-LABEL: @weight_scale(
func.func @weight_scale(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  // CHECK-DAG: %[[SCALE:.*]] = arith.constant dense<{{\[\[}}7.812500e-03], [6.250000e-02]]> : tensor<2x1xf32>
  // CHECK-DAG: %[[CODES:.*]] = arith.constant dense<{{\[\[}}112, -2], [126, 80]]> : tensor<2x2xi8>
  // CHECK-NOT: linalg.generic
  // CHECK-NOT: "quantir.quantize"
  // CHECK: "quantir.dequantize"(%[[CODES]], %[[SCALE]],
  %zero = arith.constant 0.0 : f32
  %largest = arith.constant 448.0 : f32
  %z = arith.constant dense<0> : tensor<i8>
  %w = arith.constant dense<[[1.0, -3.5], [28.0, 0.5]]> : tensor<2x2xbf16>
  %empty = tensor.empty() : tensor<2x2xf32>
  %wide = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%w : tensor<2x2xbf16>) outs(%empty : tensor<2x2xf32>) {
  ^bb0(%u0: bf16, %out: f32):
    %r = arith.extf %u0 : bf16 to f32
    linalg.yield %r : f32
  } -> tensor<2x2xf32>
  %empty1 = tensor.empty() : tensor<2x1xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty1 : tensor<2x1xf32>) -> tensor<2x1xf32>
  %amax = linalg.generic {indexing_maps = [#ij, #ij_i0], iterator_types = ["parallel", "reduction"]}
      ins(%wide : tensor<2x2xf32>) outs(%init : tensor<2x1xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %abs = math.absf %u0 : f32
    %r = arith.maximumf %abs, %out : f32
    linalg.yield %r : f32
  } -> tensor<2x1xf32>
  %s = linalg.generic {indexing_maps = [#ij, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%amax : tensor<2x1xf32>) outs(%empty1 : tensor<2x1xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %r = arith.divf %u0, %largest : f32
    linalg.yield %r : f32
  } -> tensor<2x1xf32>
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
  // CHECK: "reduction"
  // CHECK: "quantir.quantize"
  %zero = arith.constant 0.0 : f32
  %z = arith.constant dense<0> : tensor<i8>
  %empty = tensor.empty() : tensor<3x1xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x1xf32>) -> tensor<3x1xf32>
  %amax = linalg.generic {indexing_maps = [#ij, #ij_i0], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x2xf32>) outs(%init : tensor<3x1xf32>) {
  ^bb0(%u0: f32, %out: f32):
    %abs = math.absf %u0 : f32
    %r = arith.maximumf %abs, %out : f32
    linalg.yield %r : f32
  } -> tensor<3x1xf32>
  %codes = "quantir.quantize"(%x, %amax, %z) {scheme = #e4m3fn, block = array<i64: 1, 0>}
      : (tensor<3x2xf32>, tensor<3x1xf32>, tensor<i8>) -> tensor<3x2xi8>
  return %codes : tensor<3x2xi8>
}
