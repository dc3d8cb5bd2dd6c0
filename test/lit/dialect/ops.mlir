// RUN: quantir-opt %s | quantir-opt --emit-bytecode | quantir-opt | FileCheck %s
// RUN: quantir-opt %s --canonicalize --cse | FileCheck %s --check-prefix=PURE

#u4 = {storage = "u4", scaling = "reciprocal"}

// CHECK-LABEL: @blockwise(
// CHECK: "quantir.quantize"{{.*}} {block = array<i64: 1, 32>, scheme = {scaling = "reciprocal", storage = "u4"}}
// CHECK: "quantir.dequantize"{{.*}} -> tensor<?x70xbf16>
func.func @blockwise(%x: tensor<?x70xf32>, %s: tensor<?x3xf32>, %z: tensor<i8>) -> tensor<?x70xbf16> {
  %q = "quantir.quantize"(%x, %s, %z) {scheme = #u4, block = array<i64: 1, 32>}
      : (tensor<?x70xf32>, tensor<?x3xf32>, tensor<i8>) -> tensor<?x70xi8>
  %y = "quantir.dequantize"(%q, %s, %z) {scheme = #u4, block = array<i64: 1, 32>}
      : (tensor<?x70xi8>, tensor<?x3xf32>, tensor<i8>) -> tensor<?x70xbf16>
  return %y : tensor<?x70xbf16>
}

// CHECK-LABEL: @layer(
// CHECK: "quantir.int_conv"{{.*}} window = {groups = 2 : i64, strides = array<i64: 2>}
// CHECK: "quantir.rescale"
func.func @layer(%x: tensor<1x9x4xi8>, %w: tensor<6x3x2xi8>, %z: tensor<i8>, %s: tensor<6xf32>, %t: tensor<f32>)
    -> tensor<1x4x6xf32> {
  %sum = "quantir.int_conv"(%x, %w, %z, %z)
      {input_signed = false, weight_signed = true, window = {groups = 2, strides = array<i64: 2>}}
      : (tensor<1x9x4xi8>, tensor<6x3x2xi8>, tensor<i8>, tensor<i8>) -> tensor<1x4x6xi32>
  %y = "quantir.rescale"(%sum, %s, %t) {low = 0.0 : f32, high = 6.0 : f32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x4x6xi32>, tensor<6xf32>, tensor<f32>) -> tensor<1x4x6xf32>
  return %y : tensor<1x4x6xf32>
}

// Upstream passes know that the ops have no side effects: equal ones merge, and unused ones go.
// PURE-LABEL: @pure(
// PURE-NEXT: %[[Y:.+]] = "quantir.matmul"
// PURE-NEXT: return %[[Y]], %[[Y]]
func.func @pure(%a: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>) {
  %0 = "quantir.matmul"(%a, %a) {transpose_rhs = false, why = ""} : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %1 = "quantir.matmul"(%a, %a) {transpose_rhs = false, why = ""} : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %2 = "quantir.matmul"(%a, %a) {transpose_rhs = true, why = ""} : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %0, %1 : tensor<2x2xf32>, tensor<2x2xf32>
}
