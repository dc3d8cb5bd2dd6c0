// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=split-reductions | FileCheck %s

// The rows are summed first, and then their sums.
// CHECK-LABEL: input x0 = f32[10, 64]
// CHECK:       stored stage [[ROWS:t[0-9]+]] = f32[10]:
// CHECK:         reduce addf from 0.0 for i1 < 64:
// CHECK:       reduce addf from 0.0 for i0 < 10:
// CHECK-NEXT:    yield [[ROWS]][i0]
func.func @main(%x: tensor<10x64xf32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<10x64xf32>) outs(%zero : tensor<f32>) dimensions = [0, 1]
  return %y : tensor<f32>
}

// -----

// Near miss: the rows are too short.
// CHECK-LABEL: input x0 = f32[10, 63]
// CHECK:       reduce addf from 0.0 for i0 < 10, i1 < 63:
func.func @main(%x: tensor<10x63xf32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<10x63xf32>) outs(%zero : tensor<f32>) dimensions = [0, 1]
  return %y : tensor<f32>
}

// -----

// Near miss: each row would add the initial value again.
// CHECK-LABEL: input x0 = f32[11, 64]
// CHECK:       reduce addf from 1.0 for i0 < 11, i1 < 64:
func.func @main(%x: tensor<11x64xf32>) -> tensor<f32> {
  %one = arith.constant dense<1.0> : tensor<f32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<11x64xf32>) outs(%one : tensor<f32>) dimensions = [0, 1]
  return %y : tensor<f32>
}
