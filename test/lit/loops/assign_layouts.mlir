// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=assign-layouts | FileCheck %s

// A temporary takes the order of what it reads, so both accesses are contiguous. A result is row-major.
// CHECK-LABEL: input x0 = f32[4, 6]
// CHECK-NEXT:  nest t0 = f32[6, 4]:
// CHECK-NEXT:    for i0 < 4, i1 < 6:
// CHECK-NEXT:      t0[6*i0 + i1] = exp(x0[6*i0 + i1])
// CHECK-NEXT:  nest t1 = f32[6, 4]:
// CHECK-NEXT:    for i0 < 6, i1 < 4:
// CHECK-NEXT:      t1[4*i0 + i1] = sin(t0[6*i1 + i0])
func.func @main(%x: tensor<4x6xf32>) -> (tensor<6x4xf32>, tensor<6x4xf32>) {
  %zero = arith.constant dense<0.0> : tensor<6x4xf32>
  %turned = linalg.transpose ins(%x : tensor<4x6xf32>) outs(%zero : tensor<6x4xf32>) permutation = [1, 0]
  %e = math.exp %turned : tensor<6x4xf32>
  %y = math.sin %e : tensor<6x4xf32>
  %z = math.cos %e : tensor<6x4xf32>
  return %y, %z : tensor<6x4xf32>, tensor<6x4xf32>
}

// -----

// A left side that is already arranged is read where it lies.
// CHECK-LABEL: input x0 = f32[6, 16]
// CHECK:       lhs for i0 < 1, i1 < 6, i2 < 16:
// CHECK-NEXT:    x0[16*i1 + i2]
func.func @main(%a: tensor<6x16xf32>, %b: tensor<16x32xf32>) -> tensor<6x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<6x32xf32>
  %y = linalg.matmul ins(%a, %b : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}

// -----

// Near miss: a result needs memory of its own, though it only copies.
// CHECK-LABEL: input x0 = f32[5]
// CHECK:       t0[i0] = x0[i0]
func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
  return %x : tensor<5xf32>
}
