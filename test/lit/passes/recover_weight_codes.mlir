// RUN: quantir-opt %s --recover-weight-codes | FileCheck %s

!x = tensor<3x4xf32>
!w = tensor<2x4xf32>
!y = tensor<3x2xf32>

// CHECK-LABEL: @a_step_for_each_channel(
func.func @a_step_for_each_channel(%codes: tensor<3x4xi8>) -> !y {
  // CHECK: dense<{{..}}1, -3, 2, 0], [1, -2, 7, 3]]> : tensor<2x4xi8>
  // CHECK: "quantir.dequantize"{{.*}}block = array<i64: 1, 0>
  %w = arith.constant dense<[[0.25, -0.75, 0.5, 0.0], [100.0, -200.0, 700.0, 300.0]]> : !w
  %scale = arith.constant dense<0.5> : tensor<f32>
  %zero = arith.constant dense<0> : tensor<i8>
  %x = "quantir.dequantize"(%codes, %scale, %zero) {block = array<i64: 0, 0>, scheme = {storage = "i8"}}
      : (tensor<3x4xi8>, tensor<f32>, tensor<i8>) -> !x
  %y = "quantir.matmul"(%x, %w) {transpose_rhs = true, why = ""} : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @off_the_grid(
func.func @off_the_grid(%codes: tensor<3x4xi8>) -> !y {
  // CHECK-NOT: 2x4xi8
  // CHECK: return
  %w = arith.constant dense<[[0.25, -0.75, 0.5, 0.0], [100.01, -200.0, 700.0, 300.0]]> : !w
  %scale = arith.constant dense<0.5> : tensor<f32>
  %zero = arith.constant dense<0> : tensor<i8>
  %x = "quantir.dequantize"(%codes, %scale, %zero) {block = array<i64: 0, 0>, scheme = {storage = "i8"}}
      : (tensor<3x4xi8>, tensor<f32>, tensor<i8>) -> !x
  %y = "quantir.matmul"(%x, %w) {transpose_rhs = true, why = ""} : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @float_input(
func.func @float_input(%x: !x) -> !y {
  // CHECK-NOT: 2x4xi8
  // CHECK: return
  %w = arith.constant dense<[[0.25, -0.75, 0.5, 0.0], [100.0, -200.0, 700.0, 300.0]]> : !w
  %y = "quantir.matmul"(%x, %w) {transpose_rhs = true, why = ""} : (!x, !w) -> !y
  return %y : !y
}
