// RUN: quantir-opt %s --raise-linalg-matmuls | FileCheck %s

// CHECK-LABEL: @batched(
func.func @batched(%a: tensor<?x3x4xf32>, %b: tensor<?x4x5xf32>) -> tensor<?x3x5xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %a, %c0 : tensor<?x3x4xf32>
  // CHECK: "quantir.matmul"(%arg0, %arg1) {transpose_rhs = false
  %empty = tensor.empty(%n) : tensor<?x3x5xf32>
  %start = arith.constant 0.0 : f32
  %init = linalg.fill ins(%start : f32) outs(%empty : tensor<?x3x5xf32>) -> tensor<?x3x5xf32>
  %y = linalg.batch_matmul ins(%a, %b : tensor<?x3x4xf32>, tensor<?x4x5xf32>) outs(%init : tensor<?x3x5xf32>) -> tensor<?x3x5xf32>
  return %y : tensor<?x3x5xf32>
}

// CHECK-LABEL: @transposed_matrix(
func.func @transposed_matrix(%x: tensor<3x4xf32>, %w: tensor<5x4xf32>) -> tensor<3x5xf32> {
  // CHECK: "quantir.matmul"(%arg0, %arg1) {transpose_rhs = true
  %empty = tensor.empty() : tensor<4x5xf32>
  %t = linalg.transpose ins(%w : tensor<5x4xf32>) outs(%empty : tensor<4x5xf32>) permutation = [1, 0]
  %empty1 = tensor.empty() : tensor<3x5xf32>
  %start = arith.constant 0.0 : f32
  %init = linalg.fill ins(%start : f32) outs(%empty1 : tensor<3x5xf32>) -> tensor<3x5xf32>
  %y = linalg.matmul ins(%x, %t : tensor<3x4xf32>, tensor<4x5xf32>) outs(%init : tensor<3x5xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

// CHECK-LABEL: @bytes_wrap(
func.func @bytes_wrap(%a: tensor<3x4xi8>, %b: tensor<4x5xi8>) -> tensor<3x5xi8> {
  // CHECK: "quantir.int_matmul"(%arg0, %arg1, {{.*}} -> tensor<3x5xi32>
  // CHECK: "quantir.cast"
  %empty = tensor.empty() : tensor<3x5xi8>
  %start = arith.constant 0 : i8
  %init = linalg.fill ins(%start : i8) outs(%empty : tensor<3x5xi8>) -> tensor<3x5xi8>
  %y = linalg.matmul ins(%a, %b : tensor<3x4xi8>, tensor<4x5xi8>) outs(%init : tensor<3x5xi8>) -> tensor<3x5xi8>
  return %y : tensor<3x5xi8>
}

// CHECK-LABEL: @sum_starts_from_one(
func.func @sum_starts_from_one(%a: tensor<3x4xf32>, %b: tensor<4xf32>) -> tensor<3xf32> {
  // CHECK: linalg.matvec
  %empty = tensor.empty() : tensor<3xf32>
  %start = arith.constant 1.0 : f32
  %init = linalg.fill ins(%start : f32) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  %y = linalg.matvec ins(%a, %b : tensor<3x4xf32>, tensor<4xf32>) outs(%init : tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// CHECK-LABEL: @quantized_with_a_start(
func.func @quantized_with_a_start(%a: tensor<3x4xi8>, %b: tensor<4x5xi8>, %init: tensor<3x5xi32>) -> tensor<3x5xi32> {
  // CHECK: %[[SUM:.*]] = "quantir.int_matmul"(%arg0, %arg1,
  // CHECK: "quantir.elementwise"(%[[SUM]], %arg2) {function = "add"
  %za = arith.constant -3 : i32
  %zb = arith.constant 200 : i32
  %y = linalg.quantized_matmul ins(%a, %b, %za, %zb : tensor<3x4xi8>, tensor<4x5xi8>, i32, i32) outs(%init : tensor<3x5xi32>) -> tensor<3x5xi32>
  return %y : tensor<3x5xi32>
}

// CHECK-LABEL: @unsigned_operands_stay(
func.func @unsigned_operands_stay(%a: tensor<3x4xi8>, %b: tensor<4x5xi8>, %init: tensor<3x5xi32>) -> tensor<3x5xi32> {
  // CHECK: linalg.matmul
  %y = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<3x4xi8>, tensor<4x5xi8>) outs(%init : tensor<3x5xi32>) -> tensor<3x5xi32>
  return %y : tensor<3x5xi32>
}

// CHECK-LABEL: @grouped_channels_first(
func.func @grouped_channels_first(%x: tensor<1x2x3x8x7xi8>, %w: tensor<2x4x3x2x3xi8>, %init: tensor<1x2x4x3x3xi32>) -> tensor<1x2x4x3x3xi32> {
  // CHECK: "quantir.int_conv"
  // CHECK-SAME: groups = 2
  %zx = arith.constant 5 : i32
  %zw = arith.constant 0 : i32
  %y = linalg.conv_2d_ngchw_gfchw_q {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}
      ins(%x, %w, %zx, %zw : tensor<1x2x3x8x7xi8>, tensor<2x4x3x2x3xi8>, i32, i32) outs(%init : tensor<1x2x4x3x3xi32>) -> tensor<1x2x4x3x3xi32>
  return %y : tensor<1x2x4x3x3xi32>
}

// CHECK-LABEL: @depthwise_with_a_multiplier(
func.func @depthwise_with_a_multiplier(%x: tensor<1x5x5x3xf32>, %w: tensor<2x2x3x2xf32>, %init: tensor<1x4x4x3x2xf32>) -> tensor<1x4x4x3x2xf32> {
  // CHECK: "quantir.conv"
  // CHECK-SAME: groups = 3
  %y = linalg.depthwise_conv_2d_nhwc_hwcm {strides = dense<1> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}
      ins(%x, %w : tensor<1x5x5x3xf32>, tensor<2x2x3x2xf32>) outs(%init : tensor<1x4x4x3x2xf32>) -> tensor<1x4x4x3x2xf32>
  return %y : tensor<1x4x4x3x2xf32>
}
