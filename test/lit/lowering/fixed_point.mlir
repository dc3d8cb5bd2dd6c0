// RUN: quantir-opt %s --lower-quantir --canonicalize --mlir-print-local-scope | FileCheck %s

// Only the product is 64 bits wide. No shift is positive, so the sum is not shifted left.
// CHECK-LABEL: @twice(
// CHECK: linalg.generic
// CHECK-NOT: arith.shli %in,
// CHECK: arith.muli {{.*}} : i64
// CHECK: arith.trunci {{.*}} to i32
// CHECK-NOT: i64
// CHECK: arith.maxsi
// CHECK-NEXT: arith.minsi
// CHECK-NEXT: arith.addi
// CHECK-NEXT: arith.trunci {{.*}} to i8
func.func @twice(%x: tensor<?x2xi32>, %m: tensor<1x2xi32>) -> tensor<?x2xi8> {
  %s = arith.constant dense<[[-7, 0]]> : tensor<1x2xi32>
  %q = "quantir.requantize"(%x, %m, %s) {rounding = "twice", zero_point = 5, low = 5, high = 255}
      : (tensor<?x2xi32>, tensor<1x2xi32>, tensor<1x2xi32>) -> tensor<?x2xi8>
  return %q : tensor<?x2xi8>
}

// Near miss: a shift that is not known may be positive. The whole range of i32 needs no clamp.
// CHECK-LABEL: @unknown_shift(
// CHECK: arith.shli %in,
// CHECK-NOT: arith.minsi
// CHECK: linalg.yield
func.func @unknown_shift(%x: tensor<4xi32>, %m: tensor<i32>, %s: tensor<i32>) -> tensor<4xi32> {
  %q = "quantir.requantize"(%x, %m, %s) {rounding = "twice", zero_point = 0, low = -2147483648, high = 2147483647}
      : (tensor<4xi32>, tensor<i32>, tensor<i32>) -> tensor<4xi32>
  return %q : tensor<4xi32>
}

// A 64-bit sum is clamped before it is narrowed.
// CHECK-LABEL: @once(
// CHECK: arith.muli %in, {{.*}} : i64
// CHECK: arith.shrsi
// CHECK-NEXT: arith.maxsi {{.*}} : i64
// CHECK-NEXT: arith.minsi {{.*}} : i64
func.func @once(%x: tensor<4xi64>, %m: tensor<i32>, %s: tensor<i32>) -> tensor<4xi16> {
  %q = "quantir.requantize"(%x, %m, %s) {rounding = "once", zero_point = 0, low = -32768, high = 32767}
      : (tensor<4xi64>, tensor<i32>, tensor<i32>) -> tensor<4xi16>
  return %q : tensor<4xi16>
}

// CHECK-LABEL: @float64(
// CHECK: arith.sitofp {{.*}} to f64
// CHECK-NEXT: arith.mulf
// CHECK: math.round %
func.func @float64(%x: tensor<4xi32>, %m: tensor<f64>) -> tensor<4xi8> {
  %q = "quantir.requantize"(%x, %m) {rounding = "float64", zero_point = -5, low = -128, high = 127}
      : (tensor<4xi32>, tensor<f64>) -> tensor<4xi8>
  return %q : tensor<4xi8>
}
