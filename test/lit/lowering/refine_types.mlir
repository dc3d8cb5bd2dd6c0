// RUN: quantir-opt %s --refine-types | FileCheck %s

#i8 = {storage = "i8"}

// CHECK-LABEL: @sizes_travel(
// CHECK: %[[Y:.+]]:2 = "quantir.fake_quantize_cachemask"(%arg0, {{.*}} -> (tensor<4x8xf32>, tensor<4x8xi1>)
// CHECK: %[[P:.+]] = "quantir.matmul"(%[[Y]]#0, {{.*}} -> tensor<4x2xf32>
// CHECK: tensor.cast %[[P]] : tensor<4x2xf32> to tensor<?x?xf32>
func.func @sizes_travel(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>, %w: tensor<8x2xf32>) -> tensor<?x?xf32> {
  %a = tensor.cast %x : tensor<4x8xf32> to tensor<?x8xf32>
  %y:2 = "quantir.fake_quantize_cachemask"(%a, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<?x8xf32>, tensor<f32>, tensor<i8>) -> (tensor<?x?xf32>, tensor<?x?xi1>)
  %p = "quantir.matmul"(%y#0, %w) {transpose_rhs = false, why = ""} : (tensor<?x?xf32>, tensor<8x2xf32>) -> tensor<?x?xf32>
  return %p : tensor<?x?xf32>
}

// A cast that adds knowledge stays, and so does a size that the rule cannot see.
// CHECK-LABEL: @nothing_is_forgotten(
// CHECK: %[[A:.+]] = tensor.cast
// CHECK-NEXT: "quantir.quantize"(%[[A]], {{.*}} -> tensor<4x8xi8>
// CHECK-NEXT: return
func.func @nothing_is_forgotten(%x: tensor<?x?xf32>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<4x8xi8> {
  %a = tensor.cast %x : tensor<?x?xf32> to tensor<4x?xf32>
  %q = "quantir.quantize"(%a, %s, %z) {scheme = #i8, block = array<i64: 0, 0>}
      : (tensor<4x?xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return %q : tensor<4x8xi8>
}
