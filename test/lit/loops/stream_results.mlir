// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=stream-results | FileCheck %s

// CHECK-LABEL: input x0 = f32[1024, 2048]
// CHECK:       streaming vector
func.func @main(%x: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %y = arith.negf %x : tensor<1024x2048xf32>
  return %y : tensor<1024x2048xf32>
}

// -----

// Near miss: the result fits the cache, where its reader will want it.
// CHECK-LABEL: input x0 = f32[512, 2048]
// CHECK-NOT:   streaming
func.func @main(%x: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %y = arith.negf %x : tensor<512x2048xf32>
  return %y : tensor<512x2048xf32>
}
