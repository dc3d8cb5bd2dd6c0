// RUN: quantir-opt %s --move-quantization | FileCheck %s

#i4 = {storage = "i4"}
#i8 = {storage = "i8"}
#u8 = {storage = "u8"}
#ones = array<i64: 1, 1, 1, 1>

// CHECK-LABEL: @transpose_takes_its_scales(
func.func @transpose_takes_its_scales(%q: tensor<?x3xi8>, %s: tensor<?x1xf32>, %z: tensor<i8>) -> tensor<3x?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %q, %c0 : tensor<?x3xi8>
  // CHECK: %[[CODES:.*]] = linalg.transpose ins(%arg0 : tensor<?x3xi8>)
  // CHECK: "quantir.dequantize"(%[[CODES]], {{.*}}block = array<i64: 0, 1>{{.*}}tensor<1x?xf32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 1, 0>}
      : (tensor<?x3xi8>, tensor<?x1xf32>, tensor<i8>) -> tensor<?x3xf32>
  %empty = tensor.empty(%n) : tensor<3x?xf32>
  %y = linalg.transpose ins(%real : tensor<?x3xf32>) outs(%empty : tensor<3x?xf32>) permutation = [1, 0]
  return %y : tensor<3x?xf32>
}

// CHECK-LABEL: @flatten_makes_blocks(
func.func @flatten_makes_blocks(%q: tensor<2x3x4xi8>, %s: tensor<1x3x1xf32>, %z: tensor<i8>) -> tensor<2x12xf32> {
  // CHECK: "quantir.dequantize"({{.*}}block = array<i64: 0, 4>{{.*}}(tensor<2x12xi8>, tensor<1x3xf32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 1, 0>}
      : (tensor<2x3x4xi8>, tensor<1x3x1xf32>, tensor<i8>) -> tensor<2x3x4xf32>
  %y = tensor.collapse_shape %real [[0], [1, 2]] : tensor<2x3x4xf32> into tensor<2x12xf32>
  return %y : tensor<2x12xf32>
}

// CHECK-LABEL: @flatten_repeats_known_scales(
func.func @flatten_repeats_known_scales(%q: tensor<3x2xi8>, %z: tensor<i8>) -> tensor<6xf32> {
  // CHECK: dense<[1.000000e+00, 2.000000e+00, 1.000000e+00, 2.000000e+00, 1.000000e+00, 2.000000e+00]>
  // CHECK: "quantir.dequantize"({{.*}}block = array<i64: 1>
  %s = arith.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 1>}
      : (tensor<3x2xi8>, tensor<1x2xf32>, tensor<i8>) -> tensor<3x2xf32>
  %y = tensor.collapse_shape %real [[0, 1]] : tensor<3x2xf32> into tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @split_along_blocks(
func.func @split_along_blocks(%q: tensor<2x12xi8>, %s: tensor<2x3xf32>, %z: tensor<i8>) -> tensor<2x6x2xf32> {
  // CHECK: "quantir.dequantize"({{.*}}block = array<i64: 1, 2, 0>{{.*}}(tensor<2x6x2xi8>, tensor<2x3x1xf32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 1, 4>}
      : (tensor<2x12xi8>, tensor<2x3xf32>, tensor<i8>) -> tensor<2x12xf32>
  %y = tensor.expand_shape %real [[0], [1, 2]] output_shape [2, 6, 2] : tensor<2x12xf32> into tensor<2x6x2xf32>
  return %y : tensor<2x6x2xf32>
}

// CHECK-LABEL: @split_across_blocks(
func.func @split_across_blocks(%q: tensor<2x12xi8>, %s: tensor<2x3xf32>, %z: tensor<i8>) -> tensor<2x2x6xf32> {
  // CHECK: "quantir.dequantize"(%arg0,
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 1, 4>}
      : (tensor<2x12xi8>, tensor<2x3xf32>, tensor<i8>) -> tensor<2x12xf32>
  %y = tensor.expand_shape %real [[0], [1, 2]] output_shape [2, 2, 6] : tensor<2x12xf32> into tensor<2x2x6xf32>
  return %y : tensor<2x2x6xf32>
}

// CHECK-LABEL: @slice_on_a_block_edge(
func.func @slice_on_a_block_edge(%q: tensor<12xi8>, %s: tensor<3xf32>, %z: tensor<i8>) -> tensor<6xf32> {
  // CHECK: tensor.extract_slice %arg0[4] [6] [1]
  // CHECK: tensor.extract_slice %arg1[1] [2] [1]
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 4>}
      : (tensor<12xi8>, tensor<3xf32>, tensor<i8>) -> tensor<12xf32>
  %y = tensor.extract_slice %real[4] [6] [1] : tensor<12xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @slice_inside_a_block(
func.func @slice_inside_a_block(%q: tensor<12xi8>, %s: tensor<3xf32>, %z: tensor<i8>) -> tensor<6xf32> {
  // CHECK: "quantir.dequantize"(%arg0,
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 4>}
      : (tensor<12xi8>, tensor<3xf32>, tensor<i8>) -> tensor<12xf32>
  %y = tensor.extract_slice %real[3] [6] [1] : tensor<12xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @gather(
func.func @gather(%flags: tensor<3xi1>, %q: tensor<2xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<3xf32> {
  // CHECK: "quantir.gather"(%arg1,
  // CHECK: "quantir.dequantize"
  %table = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0>}
      : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  %ids = "quantir.cast"(%flags) {unsigned = true, unsigned_result = false} : (tensor<3xi1>) -> tensor<3xi64>
  %y = "quantir.gather"(%table, %ids) {follows = array<i64: -1>, first = 0}
      : (tensor<2xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// CHECK-LABEL: @pad_with_zero(
func.func @pad_with_zero(%q: tensor<4xi8>) -> tensor<6xf32> {
  // CHECK: %[[ZERO_POINT:.*]] = arith.constant -85 : i8
  // CHECK: tensor.yield %[[ZERO_POINT]]
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<171> : tensor<i32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<4xi8>, tensor<f32>, tensor<i32>) -> tensor<4xf32>
  %filler = arith.constant 0.0 : f32
  %y = tensor.pad %real low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %filler : f32
  } : tensor<4xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @pad_with_another_value(
func.func @pad_with_another_value(%q: tensor<4xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<6xf32> {
  // CHECK: "quantir.dequantize"(%arg0,
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  %filler = arith.constant 0.5 : f32
  %y = tensor.pad %real low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %filler : f32
  } : tensor<4xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @concat_of_equal_parameters(
func.func @concat_of_equal_parameters(%a: tensor<2xi8>, %b: tensor<3xi8>, %s: tensor<f32>, %z: tensor<i8>)
    -> tensor<5xf32> {
  // CHECK: tensor.concat dim(0) %arg0, %arg1
  %first = "quantir.dequantize"(%a, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  %second = "quantir.dequantize"(%b, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<3xi8>, tensor<f32>, tensor<i8>) -> tensor<3xf32>
  %y = tensor.concat dim(0) %first, %second : (tensor<2xf32>, tensor<3xf32>) -> tensor<5xf32>
  return %y : tensor<5xf32>
}

// CHECK-LABEL: @concat_of_weights(
func.func @concat_of_weights(%x: tensor<f32>) -> tensor<3x2xf32> {
  // CHECK-DAG: dense<{{\[\[}}5.000000e-01], [2.000000e+00], [3.000000e+00]]>
  // CHECK-DAG: dense<{{\[\[}}200], [1], [1]]>
  // CHECK: "quantir.dequantize"({{.*}}block = array<i64: 1, 0>
  // CHECK-NEXT: return
  %a = arith.constant dense<[[1, -2]]> : tensor<1x2xi8>
  %b = arith.constant dense<[[3, 4], [5, -6]]> : tensor<2x2xi8>
  %s = arith.constant dense<0.5> : tensor<f32>
  %t = arith.constant dense<[[2.0], [3.0]]> : tensor<2x1xf32>
  %y = arith.constant dense<-56> : tensor<i8>
  %z = arith.constant dense<1> : tensor<i32>
  %first = "quantir.dequantize"(%a, %s, %y) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<1x2xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2xf32>
  %second = "quantir.dequantize"(%b, %t, %z) {scheme = #u8, block = array<i64: 1, 0>}
      : (tensor<2x2xi8>, tensor<2x1xf32>, tensor<i32>) -> tensor<2x2xf32>
  %joined = tensor.concat dim(0) %first, %second : (tensor<1x2xf32>, tensor<2x2xf32>) -> tensor<3x2xf32>
  return %joined : tensor<3x2xf32>
}

// CHECK-LABEL: @concat_is_requantized_by_piece(
func.func @concat_is_requantized_by_piece(%a: tensor<2xi8>, %b: tensor<3xi8>) -> tensor<5xi8> {
  // CHECK: %[[OTHER:.*]] = "quantir.quantize"
  // CHECK: tensor.concat dim(0) %arg0, %[[OTHER]]
  %s = arith.constant dense<0.1> : tensor<f32>
  %t = arith.constant dense<0.3> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %first = "quantir.dequantize"(%a, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<2xi8>, tensor<f32>, tensor<i8>) -> tensor<2xf32>
  %second = "quantir.dequantize"(%b, %t, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<3xi8>, tensor<f32>, tensor<i8>) -> tensor<3xf32>
  %joined = tensor.concat dim(0) %first, %second : (tensor<2xf32>, tensor<3xf32>) -> tensor<5xf32>
  %y = "quantir.quantize"(%joined, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<5xf32>, tensor<f32>, tensor<i8>) -> tensor<5xi8>
  return %y : tensor<5xi8>
}

// CHECK-LABEL: @max_pool(
func.func @max_pool(%q: tensor<?x2x4x4xi8>) -> tensor<?x2x5x5xi8> {
  // CHECK-NOT: quantize
  // CHECK: "quantir.pool"(%arg0) {{.*}}function = "maximum"{{.*}}unsigned = true
  // CHECK-NOT: quantize
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<?x2x4x4xi8>, tensor<f32>, tensor<i8>) -> tensor<?x2x4x4xf32>
  %pooled = "quantir.pool"(%real) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 1, 1>, pad_high = array<i64: 0, 0, 1, 1>, unsigned = false} : (tensor<?x2x4x4xf32>) -> tensor<?x2x5x5xf32>
  %y = "quantir.quantize"(%pooled, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<?x2x5x5xf32>, tensor<f32>, tensor<i8>) -> tensor<?x2x5x5xi8>
  return %y : tensor<?x2x5x5xi8>
}

// CHECK-LABEL: @max_pool_with_negative_scale(
func.func @max_pool_with_negative_scale(%q: tensor<1x2x4x4xi8>) -> tensor<1x2x3x3xf32> {
  // CHECK: "quantir.pool"(%arg0) {{.*}}function = "minimum"{{.*}}unsigned = false
  %s = arith.constant dense<-0.1> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x4x4xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2x4x4xf32>
  %y = "quantir.pool"(%real) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 0, 0>, pad_high = array<i64: 0, 0, 0, 0>, unsigned = false} : (tensor<1x2x4x4xf32>) -> tensor<1x2x3x3xf32>
  return %y : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @max_pool_with_unknown_scale(
func.func @max_pool_with_unknown_scale(%q: tensor<1x2x4x4xi8>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<1x2x3x3xf32> {
  // CHECK: "quantir.pool"{{.*}}xf32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x4x4xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2x4x4xf32>
  %y = "quantir.pool"(%real) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 0, 0>, pad_high = array<i64: 0, 0, 0, 0>, unsigned = false} : (tensor<1x2x4x4xf32>) -> tensor<1x2x3x3xf32>
  return %y : tensor<1x2x3x3xf32>
}

// CHECK-LABEL: @max_pool_with_a_window_of_padding(
func.func @max_pool_with_a_window_of_padding(%q: tensor<1x2x4x4xi8>) -> tensor<1x2x7x7xf32> {
  // CHECK: "quantir.pool"{{.*}}xf32>
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x4x4xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2x4x4xf32>
  %y = "quantir.pool"(%real) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 2, 2>, pad_high = array<i64: 0, 0, 2, 2>, unsigned = false} : (tensor<1x2x4x4xf32>) -> tensor<1x2x7x7xf32>
  return %y : tensor<1x2x7x7xf32>
}

// CHECK-LABEL: @quantize_before_max_pool(
func.func @quantize_before_max_pool(%q: tensor<1x2x4x4xi8>) -> tensor<1x2x3x3xi8> {
  // CHECK: "quantir.quantize"
  // CHECK: "quantir.pool"{{.*}}unsigned = true
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x4x4xi8>, tensor<f32>, tensor<i8>) -> tensor<1x2x4x4xf32>
  %square = "quantir.elementwise"(%real, %real) {function = "multiply", unsigned = false}
      : (tensor<1x2x4x4xf32>, tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  %pooled = "quantir.pool"(%square) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 0, 0>, pad_high = array<i64: 0, 0, 0, 0>, unsigned = false} : (tensor<1x2x4x4xf32>) -> tensor<1x2x3x3xf32>
  %y = "quantir.quantize"(%pooled, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x3x3xf32>, tensor<f32>, tensor<i8>) -> tensor<1x2x3x3xi8>
  return %y : tensor<1x2x3x3xi8>
}

// CHECK-LABEL: @max_pool_that_may_see_nan(
func.func @max_pool_that_may_see_nan(%x: tensor<1x2x4x4xf32>) -> tensor<1x2x3x3xi8> {
  // CHECK: "quantir.pool"{{.*}}xf32>
  // CHECK: "quantir.quantize"
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<5> : tensor<i8>
  %pooled = "quantir.pool"(%x) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 0, 0>, pad_high = array<i64: 0, 0, 0, 0>, unsigned = false} : (tensor<1x2x4x4xf32>) -> tensor<1x2x3x3xf32>
  %y = "quantir.quantize"(%pooled, %s, %z) {scheme = #u8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<1x2x3x3xf32>, tensor<f32>, tensor<i8>) -> tensor<1x2x3x3xi8>
  return %y : tensor<1x2x3x3xi8>
}

// CHECK-LABEL: @relu(
func.func @relu(%q: tensor<64xi8>, %z: tensor<i8>) -> tensor<64xf32> {
  // CHECK: "quantir.elementwise"(%arg0, %arg1) {function = "maximum", unsigned = true}
  // CHECK: "quantir.dequantize"
  %s = arith.constant dense<0.1> : tensor<f32>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xi8>, tensor<f32>, tensor<i8>) -> tensor<64xf32>
  %bound = arith.constant dense<0.0> : tensor<f32>
  %y = "quantir.elementwise"(%real, %bound) {function = "maximum", unsigned = false}
      : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// CHECK-LABEL: @round_trip_that_clamps(
func.func @round_trip_that_clamps(%q: tensor<64xi8>) -> tensor<64xi8> {
  // CHECK: "quantir.quantize"
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #i8, block = array<i64: 0>}
      : (tensor<64xi8>, tensor<f32>, tensor<i8>) -> tensor<64xf32>
  %y = "quantir.quantize"(%real, %s, %z) {scheme = #i4, block = array<i64: 0>}
      : (tensor<64xf32>, tensor<f32>, tensor<i8>) -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// The parameters are the same, but bfloat16 cannot tell all the values apart.
// CHECK-LABEL: @round_trip_through_bfloat16(
func.func @round_trip_through_bfloat16(%q: tensor<64xi8>) -> tensor<64xi8> {
  // CHECK: "quantir.quantize"
  %s = arith.constant dense<0.1> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %real = "quantir.dequantize"(%q, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xi8>, tensor<f32>, tensor<i8>) -> tensor<64xbf16>
  %y = "quantir.quantize"(%real, %s, %z) {scheme = #u8, block = array<i64: 0>}
      : (tensor<64xbf16>, tensor<f32>, tensor<i8>) -> tensor<64xi8>
  return %y : tensor<64xi8>
}

// CHECK-LABEL: @quantize_before_views(
func.func @quantize_before_views(%x: tensor<2x3x4xf32>, %s: tensor<f32>, %z: tensor<i8>) -> tensor<2x12xi8> {
  // CHECK: "quantir.quantize"(%arg0,
  %empty = tensor.empty() : tensor<2x4x3xf32>
  %t = linalg.transpose ins(%x : tensor<2x3x4xf32>) outs(%empty : tensor<2x4x3xf32>) permutation = [0, 2, 1]
  %flat = tensor.collapse_shape %t [[0], [1, 2]] : tensor<2x4x3xf32> into tensor<2x12xf32>
  %y = "quantir.quantize"(%flat, %s, %z) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<2x12xf32>, tensor<f32>, tensor<i8>) -> tensor<2x12xi8>
  return %y : tensor<2x12xi8>
}

// CHECK-LABEL: @view_with_another_reader(
func.func @view_with_another_reader(%x: tensor<2x3xf32>, %s: tensor<f32>, %z: tensor<i8>)
    -> (tensor<3x2xi8>, tensor<3x2xf32>) {
  // CHECK: %[[VIEW:.*]] = linalg.transpose
  // CHECK: "quantir.quantize"(%[[VIEW]],
  %empty = tensor.empty() : tensor<3x2xf32>
  %t = linalg.transpose ins(%x : tensor<2x3xf32>) outs(%empty : tensor<3x2xf32>) permutation = [1, 0]
  %y = "quantir.quantize"(%t, %s, %z) {scheme = #u8, block = array<i64: 0, 0>}
      : (tensor<3x2xf32>, tensor<f32>, tensor<i8>) -> tensor<3x2xi8>
  return %y, %t : tensor<3x2xi8>, tensor<3x2xf32>
}

// CHECK-LABEL: @small_floats_cast_to_half(
func.func @small_floats_cast_to_half(%codes: tensor<4xi8>, %scale: tensor<f32>) -> tensor<4xf16> {
  // CHECK: "quantir.dequantize"(%arg0, {{.*}} -> tensor<4xf16>
  // CHECK-NEXT: return
  %zero = arith.constant dense<0> : tensor<i8>
  %real = "quantir.dequantize"(%codes, %scale, %zero) {block = array<i64: 0>, scheme = {storage = "e4m3fn"}}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  %half = "quantir.cast"(%real) {unsigned = false, unsigned_result = false} : (tensor<4xf32>) -> tensor<4xf16>
  return %half : tensor<4xf16>
}
