// RUN: quantir-opt %s --split-input-file --target=x86-64-v3 --to-loops=form-kernels | FileCheck %s

// Nests that work row by row share a kernel, and their temporary shrinks to one row.
// CHECK-LABEL: input x0 = f32[512, 256]
// CHECK-NEXT:  kernel t0 = f32[512, 256]:
// CHECK-NEXT:    scratch t1 = f32[1]
// CHECK-NEXT:    parallel i0 < 512 by {{[0-9]+}}:
// CHECK-NEXT:      %0 = reduce addf from 0.0 for i1 < 256:
// CHECK-NEXT:        yield x0[256*i0 + i1]
// CHECK-NEXT:      t1[0] = %0
// CHECK-NEXT:      vector i2 < 256:
// CHECK-NEXT:        t0[256*i0 + i2] = divf(x0[256*i0 + i2], t1[0])
// CHECK-NEXT:  output t0
func.func @main(%x: tensor<512x256xf32>) -> tensor<512x256xf32> {
  %zero = arith.constant dense<0.0> : tensor<512xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<512x256xf32>) outs(%zero : tensor<512xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%sums : tensor<512xf32>) outs(%x : tensor<512x256xf32>) dimensions = [1]
  %y = arith.divf %x, %spread : tensor<512x256xf32>
  return %y : tensor<512x256xf32>
}

// -----

// Near miss: each row needs the sums of all columns.
// CHECK-LABEL: input x0 = f32[256, 256]
// CHECK-NEXT:  kernel t0 = f32[256]:
// CHECK-NOT:   scratch
// CHECK:       kernel t1 = f32[256, 256]:
func.func @main(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %zero = arith.constant dense<0.0> : tensor<256xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<256x256xf32>) outs(%zero : tensor<256xf32>) dimensions = [0]
  %spread = linalg.broadcast ins(%sums : tensor<256xf32>) outs(%x : tensor<256x256xf32>) dimensions = [0]
  %y = arith.divf %x, %spread : tensor<256x256xf32>
  return %y : tensor<256x256xf32>
}

// -----

// Contiguous loops merge, a long one is shared out in blocks, and an op that a CPU lacks is rewritten.
// CHECK-LABEL: input x0 = f32[64, 128]
// CHECK:       parallel i0 < 4 by
// CHECK-NEXT:    vector i1 < 2048:
// CHECK-NEXT:      t0[2048*i0 + i1] = divf(1.0, sqrt(x0[2048*i0 + i1]))
func.func @main(%x: tensor<64x128xf32>) -> tensor<64x128xf32> {
  %y = math.rsqrt %x : tensor<64x128xf32>
  return %y : tensor<64x128xf32>
}
