// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=fuse-epilogues | FileCheck %s

// An epilogue may branch, and join again.
// CHECK-LABEL: input x0 = f32[6, 16]
// CHECK:       stored tiled stage [[Y:t[0-9]+]] = f32[6, 32]:
// CHECK:         [[Y]][i7, i8] = mulf(s0[0, i7, i8], tanh(s0[0, i7, i8]))
// CHECK-NEXT:  output [[Y]]
func.func @main(%a: tensor<6x16xf32>, %b: tensor<16x32xf32>) -> tensor<6x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<6x32xf32>
  %s = linalg.matmul ins(%a, %b : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  %t = math.tanh %s : tensor<6x32xf32>
  %y = arith.mulf %s, %t : tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}

// -----

// Near miss: a reduction needs many sums for one element, so the epilogue ends before it.
// CHECK-LABEL: input x0 = f32[7, 16]
// CHECK:       tiled stage [[T:t[0-9]+]] = f32[7, 32]:
// CHECK:         [[T]][i7, i8] = tanh(s0[0, i7, i8])
// CHECK:       reduce addf
// CHECK-NEXT:    yield [[T]][i0, i1]
func.func @main(%a: tensor<7x16xf32>, %b: tensor<16x32xf32>) -> tensor<7xf32> {
  %zero = arith.constant dense<0.0> : tensor<7x32xf32>
  %start = arith.constant dense<0.0> : tensor<7xf32>
  %s = linalg.matmul ins(%a, %b : tensor<7x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<7x32xf32>) -> tensor<7x32xf32>
  %t = math.tanh %s : tensor<7x32xf32>
  %y = linalg.reduce { arith.addf } ins(%t : tensor<7x32xf32>) outs(%start : tensor<7xf32>) dimensions = [1]
  return %y : tensor<7xf32>
}

// -----

// Near miss: the branches never join, so the sums are stored.
// CHECK-LABEL: input x0 = f32[8, 16]
// CHECK:       tiled stage [[S:t[0-9]+]] = f32[1, 8, 32]:
// CHECK:         [[S]][0, i8, i9] = s0[0, i8, i9]
// CHECK-NOT:   s0[
func.func @main(%a: tensor<8x16xf32>, %b: tensor<16x32xf32>) -> (tensor<8x32xf32>, tensor<8x32xf32>) {
  %zero = arith.constant dense<0.0> : tensor<8x32xf32>
  %s = linalg.matmul ins(%a, %b : tensor<8x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<8x32xf32>) -> tensor<8x32xf32>
  %y = math.tanh %s : tensor<8x32xf32>
  %z = math.exp %s : tensor<8x32xf32>
  return %y, %z : tensor<8x32xf32>, tensor<8x32xf32>
}
