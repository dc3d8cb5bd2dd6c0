// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=plan-contractions | FileCheck %s

// Bytes are widened for vpmaddwd, which takes two elements of K in a step. Both sides are arranged for it.
// CHECK-LABEL: input x0 = i8[12, 64]
// CHECK:       stored stage [[LHS:t[0-9]+]] = i16[12, 64]:
// CHECK:       stored stage [[RHS:t[0-9]+]] = i16[1, 2, 32, 32]:
// CHECK:       tiled stage
// CHECK-NEXT:    contract s0 = i32[1, 12, 32] by avx2-vpmaddwd 6x16
// CHECK-NEXT:      lhs for i0 < 1, i1 < 12, i2 < 32:
// CHECK-NEXT:        [[LHS]][i1, 2*i2]
// CHECK-NEXT:      rhs for
// CHECK-NEXT:        [[RHS]][0, i4, i5, i6]
// CHECK-NOT:   reduce
func.func @main(%a: tensor<12x64xi8>, %b: tensor<64x32xi8>) -> tensor<12x32xi32> {
  %zero = arith.constant dense<0> : tensor<12x32xi32>
  %y = linalg.matmul ins(%a, %b : tensor<12x64xi8>, tensor<64x32xi8>)
    outs(%zero : tensor<12x32xi32>) -> tensor<12x32xi32>
  return %y : tensor<12x32xi32>
}

// -----

// Near miss: one column cannot fill a vector.
// CHECK-LABEL: input x0 = i8[13, 64]
// CHECK-NOT:   contract
// CHECK:       reduce addi from 0 for {{.*}} < 64:
// CHECK-NOT:   contract
func.func @main(%a: tensor<13x64xi8>, %b: tensor<64x1xi8>) -> tensor<13x1xi32> {
  %zero = arith.constant dense<0> : tensor<13x1xi32>
  %y = linalg.matmul ins(%a, %b : tensor<13x64xi8>, tensor<64x1xi8>)
    outs(%zero : tensor<13x1xi32>) -> tensor<13x1xi32>
  return %y : tensor<13x1xi32>
}
