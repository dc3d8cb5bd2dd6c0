// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=inline-stages | FileCheck %s

// A chain becomes one stage, a reshape and its inverse cancel, and what nothing reads is dropped.
// CHECK-LABEL: input x0 = f32[4, 6]
// CHECK-NEXT:  stored stage t0 = f32[4, 6]:
// CHECK-NEXT:    for i0 < 4, i1 < 6:
// CHECK-NEXT:      t0[i0, i1] = tanh(exp(x0[i0, i1]))
// CHECK-NEXT:  output t0
func.func @main(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %unused = math.sin %x : tensor<4x6xf32>
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  %e = math.exp %flat : tensor<24xf32>
  %back = tensor.expand_shape %e [[0, 1]] output_shape [4, 6] : tensor<24xf32> into tensor<4x6xf32>
  %y = math.tanh %back : tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// -----

// Near miss: a broadcast would compute each exponential four times.
// CHECK-LABEL: input x0 = f32[7]
// CHECK:       t0[i0] = exp(x0[i0])
// CHECK:       t1[i0, i1] = t0[i1]
func.func @main(%x: tensor<7xf32>) -> tensor<4x7xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x7xf32>
  %e = math.exp %x : tensor<7xf32>
  %y = linalg.broadcast ins(%e : tensor<7xf32>) outs(%zero : tensor<4x7xf32>) dimensions = [0]
  return %y : tensor<4x7xf32>
}

// -----

// Near miss: two stored stages read it.
// CHECK-LABEL: input x0 = f32[8]
// CHECK:       t0[i0] = exp(x0[i0])
// CHECK:       t1[i0] = sin(t0[i0])
// CHECK:       t2[i0] = cos(t0[i0])
func.func @main(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %e = math.exp %x : tensor<8xf32>
  %y = math.sin %e : tensor<8xf32>
  %z = math.cos %e : tensor<8xf32>
  return %y, %z : tensor<8xf32>, tensor<8xf32>
}
