// RUN: quantir-opt %s --target=x86-64-v3 --lower-quantir --to-loops=fuse-epilogues | FileCheck %s

// The bias and the requantization are the contraction's epilogue, so only codes are stored.
// CHECK-NOT: tiled stage {{.*}} = i32
// CHECK:     stored tiled stage [[Y:t[0-9]+]] = i8[6, 32]:
// CHECK-NOT: stage
// CHECK:     output [[Y]]
func.func @main(%x: tensor<6x16xi8>, %w: tensor<32x16xi8>, %b: tensor<1x32xi32>, %m: tensor<1x32xi32>) -> tensor<6x32xi8> {
  %z = arith.constant dense<0> : tensor<i8>
  %s = arith.constant dense<-7> : tensor<i32>
  %sum = "quantir.int_matmul"(%x, %w, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = true}
      : (tensor<6x16xi8>, tensor<32x16xi8>, tensor<i8>, tensor<i8>) -> tensor<6x32xi32>
  %biased = "quantir.elementwise"(%sum, %b) {function = "add", unsigned = false}
      : (tensor<6x32xi32>, tensor<1x32xi32>) -> tensor<6x32xi32>
  %q = "quantir.requantize"(%biased, %m, %s) {rounding = "twice", zero_point = 5, low = -128, high = 127}
      : (tensor<6x32xi32>, tensor<1x32xi32>, tensor<i32>) -> tensor<6x32xi8>
  return %q : tensor<6x32xi8>
}
