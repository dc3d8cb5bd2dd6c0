// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=merge-contractions | FileCheck %s

// Two contractions that meet sum for sum share a stage, as in a gated MLP.
// CHECK-LABEL: input x0 = f32[6, 16]
// CHECK:       tiled stage
// CHECK-NEXT:    contract s0
// CHECK-NOT:   tiled stage
// CHECK:         contract s1
// CHECK:         = mulf(s1[0, [[AT:i[0-9]+, i[0-9]+]]], s0[0, [[AT]]])
func.func @main(%a: tensor<6x16xf32>, %b: tensor<16x32xf32>, %c: tensor<16x32xf32>) -> tensor<6x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<6x32xf32>
  %gate = linalg.matmul ins(%a, %b : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  %up = linalg.matmul ins(%a, %c : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  %y = arith.mulf %gate, %up : tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}

// -----

// Near miss: one is read transposed, so its sums lie in other tiles.
// CHECK-LABEL: input x0 = f32[32, 16]
// CHECK:       tiled stage
// CHECK:       tiled stage
func.func @main(%a: tensor<32x16xf32>, %b: tensor<16x32xf32>, %c: tensor<16x32xf32>) -> tensor<32x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x32xf32>
  %gate = linalg.matmul ins(%a, %b : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  %up = linalg.matmul ins(%a, %c : tensor<32x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<32x32xf32>) -> tensor<32x32xf32>
  %turned = linalg.transpose ins(%gate : tensor<32x32xf32>) outs(%zero : tensor<32x32xf32>) permutation = [1, 0]
  %y = arith.mulf %turned, %up : tensor<32x32xf32>
  return %y : tensor<32x32xf32>
}

// -----

// A sum over the batches joins the epilogue.
// CHECK-LABEL: input x0 = f32[3, 6, 16]
// CHECK:       contract s0 = f32[3, 6, 32] by {{.*}}, all batches:
// CHECK:         reduce addf from 0.0 for [[BATCH:i[0-9]+]] < 3:
// CHECK-NEXT:      yield s0[[[BATCH]],
func.func @main(%a: tensor<3x6x16xf32>, %b: tensor<3x16x32xf32>) -> tensor<6x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<3x6x32xf32>
  %s = linalg.batch_matmul ins(%a, %b : tensor<3x6x16xf32>, tensor<3x16x32xf32>)
    outs(%zero : tensor<3x6x32xf32>) -> tensor<3x6x32xf32>
  %start = arith.constant dense<0.0> : tensor<6x32xf32>
  %y = linalg.reduce { arith.addf } ins(%s : tensor<3x6x32xf32>) outs(%start : tensor<6x32xf32>) dimensions = [0]
  return %y : tensor<6x32xf32>
}

// -----

// Near miss: a sum over the rows does not.
// CHECK-LABEL: input x0 = f32[3, 7, 16]
// CHECK-NOT:   all batches
// CHECK:       yield t{{[0-9]+}}[
func.func @main(%a: tensor<3x7x16xf32>, %b: tensor<3x16x32xf32>) -> tensor<3x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<3x7x32xf32>
  %s = linalg.batch_matmul ins(%a, %b : tensor<3x7x16xf32>, tensor<3x16x32xf32>)
    outs(%zero : tensor<3x7x32xf32>) -> tensor<3x7x32xf32>
  %start = arith.constant dense<0.0> : tensor<3x32xf32>
  %y = linalg.reduce { arith.addf } ins(%s : tensor<3x7x32xf32>) outs(%start : tensor<3x32xf32>) dimensions = [1]
  return %y : tensor<3x32xf32>
}
