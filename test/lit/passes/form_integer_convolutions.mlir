// RUN: quantir-opt %s --form-integer-contractions | FileCheck %s

#i8 = {storage = "i8"}
#u8 = {storage = "u8"}

// CHECK-LABEL: @padded(
func.func @padded(%q: tensor<?x5x4xi8>, %w: tensor<2x3x4xi8>, %s: tensor<f32>, %z: tensor<i8>, %ws: tensor<2x1x1xf32>, %wz: tensor<2x1x1xi8>)
    -> tensor<?x5x2xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %q, %c0 : tensor<?x5x4xi8>
  // CHECK: "quantir.int_conv"(%arg0, %arg1, %arg3, %arg5) {input_signed = false, weight_signed = true
  // CHECK: "quantir.rescale"{{.*}}(tensor<?x5x2xi32>, tensor<f32>, tensor<1x1x2xf32>)
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0>}
      : (tensor<?x5x4xi8>, tensor<f32>, tensor<i8>) -> tensor<?x5x4xf32>
  %b = "quantir.dequantize"(%w, %ws, %wz) {scheme = #i8, block = array<i64: 1, 0, 0>}
      : (tensor<2x3x4xi8>, tensor<2x1x1xf32>, tensor<2x1x1xi8>) -> tensor<2x3x4xf32>
  %y = "quantir.conv"(%a, %b) {window = {pad_low = array<i64: 1>, pad_high = array<i64: 1>}, why = ""}
      : (tensor<?x5x4xf32>, tensor<2x3x4xf32>) -> tensor<?x5x2xf32>
  return %y : tensor<?x5x2xf32>
}

// CHECK-LABEL: @depthwise_with_input_scales(
func.func @depthwise_with_input_scales(%q: tensor<1x5x4xi8>, %w: tensor<4x3x1xi8>, %s: tensor<1x1x4xf32>, %ws: tensor<f32>, %z: tensor<i8>)
    -> tensor<1x3x4xf32> {
  // CHECK: "quantir.int_conv"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 1>}
      : (tensor<1x5x4xi8>, tensor<1x1x4xf32>, tensor<i8>) -> tensor<1x5x4xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #i8, block = array<i64: 0, 0, 0>}
      : (tensor<4x3x1xi8>, tensor<f32>, tensor<i8>) -> tensor<4x3x1xf32>
  %y = "quantir.conv"(%a, %b) {window = {groups = 4}, why = ""}
      : (tensor<1x5x4xf32>, tensor<4x3x1xf32>) -> tensor<1x3x4xf32>
  return %y : tensor<1x3x4xf32>
}

// CHECK-LABEL: @dense_with_input_scales(
func.func @dense_with_input_scales(%q: tensor<1x5x4xi8>, %w: tensor<4x3x4xi8>, %s: tensor<1x1x4xf32>, %ws: tensor<f32>, %z: tensor<i8>)
    -> tensor<1x3x4xf32> {
  // CHECK: why = "the input's scales vary along its channels, which are summed"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 1>}
      : (tensor<1x5x4xi8>, tensor<1x1x4xf32>, tensor<i8>) -> tensor<1x5x4xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #i8, block = array<i64: 0, 0, 0>}
      : (tensor<4x3x4xi8>, tensor<f32>, tensor<i8>) -> tensor<4x3x4xf32>
  %y = "quantir.conv"(%a, %b) {window = {}, why = ""}
      : (tensor<1x5x4xf32>, tensor<4x3x4xf32>) -> tensor<1x3x4xf32>
  return %y : tensor<1x3x4xf32>
}

// CHECK-LABEL: @weight_scales_by_input_channel(
func.func @weight_scales_by_input_channel(%q: tensor<1x5x4xi8>, %w: tensor<4x3x4xi8>, %s: tensor<f32>, %ws: tensor<1x1x4xf32>, %z: tensor<i8>)
    -> tensor<1x3x4xf32> {
  // CHECK: why = "the weight's scales vary along a summed axis, not only by output channel"
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 0>}
      : (tensor<1x5x4xi8>, tensor<f32>, tensor<i8>) -> tensor<1x5x4xf32>
  %b = "quantir.dequantize"(%w, %ws, %z) {scheme = #i8, block = array<i64: 0, 0, 1>}
      : (tensor<4x3x4xi8>, tensor<1x1x4xf32>, tensor<i8>) -> tensor<4x3x4xf32>
  %y = "quantir.conv"(%a, %b) {window = {}, why = ""}
      : (tensor<1x5x4xf32>, tensor<4x3x4xf32>) -> tensor<1x3x4xf32>
  return %y : tensor<1x3x4xf32>
}

// CHECK-LABEL: @no_code_for_padding(
func.func @no_code_for_padding(%q: tensor<1x5x4xi8>, %w: tensor<2x3x4xi8>, %s: tensor<f32>, %wz: tensor<i8>)
    -> tensor<1x5x2xf32> {
  // CHECK: why = "the input's zero point may lie outside its codes, so no code can stand for padding"
  %z = arith.constant dense<300> : tensor<i32>
  %a = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0>}
      : (tensor<1x5x4xi8>, tensor<f32>, tensor<i32>) -> tensor<1x5x4xf32>
  %b = "quantir.dequantize"(%w, %s, %wz) {scheme = #i8, block = array<i64: 0, 0, 0>}
      : (tensor<2x3x4xi8>, tensor<f32>, tensor<i8>) -> tensor<2x3x4xf32>
  %y = "quantir.conv"(%a, %b) {window = {pad_low = array<i64: 1>, pad_high = array<i64: 1>}, why = ""}
      : (tensor<1x5x4xf32>, tensor<2x3x4xf32>) -> tensor<1x5x2xf32>
  return %y : tensor<1x5x2xf32>
}
