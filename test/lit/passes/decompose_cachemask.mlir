// RUN: quantir-opt %s --decompose-cachemask | FileCheck %s

#i8 = {storage = "i8"}

// CHECK-LABEL: @mask_unused(
func.func @mask_unused(%x: tensor<4x8xf32>, %s: tensor<4x1xf32>, %z: tensor<4x1xi8>) -> tensor<4x8xf32> {
  // CHECK: "quantir.fake_quantize"(%arg0, %arg1, %arg2) {block = array<i64: 1, 0>
  // CHECK-NOT: cachemask
  %y, %mask = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = #i8, block = array<i64: 1, 0>}
      : (tensor<4x8xf32>, tensor<4x1xf32>, tensor<4x1xi8>) -> (tensor<4x8xf32>, tensor<4x8xi1>)
  return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @mask_used(
func.func @mask_used(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) -> (tensor<4x8xf32>, tensor<4x8xi1>) {
  // CHECK: "quantir.fake_quantize_cachemask"
  %y, %mask = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> (tensor<4x8xf32>, tensor<4x8xi1>)
  return %y, %mask : tensor<4x8xf32>, tensor<4x8xi1>
}

// CHECK-LABEL: @mask_only_cast(
func.func @mask_only_cast(%x: tensor<4xf32>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<4xf32> {
  // CHECK: "quantir.fake_quantize"
  // CHECK-NOT: cachemask
  %y, %mask = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0>}
      : (tensor<4xf32>, tensor<f32>, tensor<i8>) -> (tensor<4xf32>, tensor<4xi1>)
  %any = tensor.cast %mask : tensor<4xi1> to tensor<?xi1>
  return %y : tensor<4xf32>
}
