// RUN: quantir-opt %s --propagate-layout | FileCheck %s

#i8 = {storage = "i8"}
#ones = array<i64: 1, 1, 1, 1>

// CHECK-LABEL: @residual_block(
func.func @residual_block(%x: tensor<?x4x5x3xf32>, %w: tensor<3x1x1x3xf32>, %gain: tensor<1x3x1x1xf32>, %s: tensor<1x3x1x1xf32>, %z: tensor<i8>)
    -> tensor<?x4x5x3xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x4x5x3xf32>
  // CHECK-NOT: linalg.transpose ins({{.*}}?x
  // CHECK: "quantir.fake_quantize"({{.*}}block = array<i64: 0, 0, 0, 1>
  // CHECK-NOT: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<?x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<?x4x5x3xf32>
  %empty = tensor.empty(%n) : tensor<?x3x4x5xf32>
  %first = linalg.transpose ins(%a : tensor<?x4x5x3xf32>) outs(%empty : tensor<?x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %b = "quantir.conv"(%a, %w) {window = {}, why = ""}
      : (tensor<?x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<?x4x5x3xf32>
  %second = linalg.transpose ins(%b : tensor<?x4x5x3xf32>) outs(%empty : tensor<?x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %normed = "quantir.elementwise"(%second, %gain) {function = "multiply", unsigned = false}
      : (tensor<?x3x4x5xf32>, tensor<1x3x1x1xf32>) -> tensor<?x3x4x5xf32>
  %joined = "quantir.elementwise"(%normed, %first) {function = "add", unsigned = false}
      : (tensor<?x3x4x5xf32>, tensor<?x3x4x5xf32>) -> tensor<?x3x4x5xf32>
  %fake = "quantir.fake_quantize"(%joined, %s, %z) {scheme = #i8, block = array<i64: 0, 1, 0, 0>}
      : (tensor<?x3x4x5xf32>, tensor<1x3x1x1xf32>, tensor<i8>) -> tensor<?x3x4x5xf32>
  %empty1 = tensor.empty(%n) : tensor<?x4x5x3xf32>
  %next = linalg.transpose ins(%fake : tensor<?x3x4x5xf32>) outs(%empty1 : tensor<?x4x5x3xf32>) permutation = [0, 2, 3, 1]
  %y = "quantir.conv"(%next, %w) {window = {}, why = ""}
      : (tensor<?x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<?x4x5x3xf32>
  return %y : tensor<?x4x5x3xf32>
}

// CHECK-LABEL: @pad_pool_concat_and_slice(
func.func @pad_pool_concat_and_slice(%x: tensor<1x4x5x3xf32>, %w: tensor<3x1x1x3xf32>) -> tensor<1x5x8x3xf32> {
  // CHECK-NOT: linalg.transpose
  // CHECK: tensor.pad %{{.*}} low[0, 1, 2, 0]
  // CHECK: "quantir.pool"{{.*}}kernel = array<i64: 1, 2, 2, 1>
  // CHECK: tensor.concat dim(3)
  // CHECK: tensor.extract_slice %{{.*}}[0, 0, 0, 1] [1, 5, 8, 3] [1, 1, 1, 2]
  // CHECK-NOT: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<1x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<1x4x5x3xf32>
  %empty = tensor.empty() : tensor<1x3x4x5xf32>
  %nchw = linalg.transpose ins(%a : tensor<1x4x5x3xf32>) outs(%empty : tensor<1x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %filler = arith.constant 0.0 : f32
  %padded = tensor.pad %nchw low[0, 0, 1, 2] high[0, 0, 1, 2] {
  ^bb0(%i: index, %j: index, %k: index, %l: index):
    tensor.yield %filler : f32
  } : tensor<1x3x4x5xf32> to tensor<1x3x6x9xf32>
  %pooled = "quantir.pool"(%padded) {function = "maximum", kernel = array<i64: 1, 1, 2, 2>, strides = #ones, dilations = #ones,
      pad_low = array<i64: 0, 0, 0, 0>, pad_high = array<i64: 0, 0, 0, 0>, unsigned = false} : (tensor<1x3x6x9xf32>) -> tensor<1x3x5x8xf32>
  %twice = tensor.concat dim(1) %pooled, %pooled : (tensor<1x3x5x8xf32>, tensor<1x3x5x8xf32>) -> tensor<1x6x5x8xf32>
  %odd = tensor.extract_slice %twice[0, 1, 0, 0] [1, 3, 5, 8] [1, 2, 1, 1] : tensor<1x6x5x8xf32> to tensor<1x3x5x8xf32>
  %empty2 = tensor.empty() : tensor<1x5x8x3xf32>
  %next = linalg.transpose ins(%odd : tensor<1x3x5x8xf32>) outs(%empty2 : tensor<1x5x8x3xf32>) permutation = [0, 2, 3, 1]
  %y = "quantir.conv"(%next, %w) {window = {}, why = ""}
      : (tensor<1x5x8x3xf32>, tensor<3x1x1x3xf32>) -> tensor<1x5x8x3xf32>
  return %y : tensor<1x5x8x3xf32>
}

// CHECK-LABEL: @global_pool_and_flatten(
func.func @global_pool_and_flatten(%x: tensor<2x4x5x3xf32>, %w: tensor<3x1x1x3xf32>) -> tensor<2x3xf32> {
  // CHECK-NOT: linalg.transpose
  // CHECK: tensor.collapse_shape {{.*}} tensor<2x1x1x3xf32> into tensor<2x3xf32>
  // CHECK-NEXT: return
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<2x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<2x4x5x3xf32>
  %empty = tensor.empty() : tensor<2x3x4x5xf32>
  %nchw = linalg.transpose ins(%a : tensor<2x4x5x3xf32>) outs(%empty : tensor<2x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %total = "quantir.reduce"(%nchw) {function = "add", axes = array<i64: 2, 3>, unsigned = false}
      : (tensor<2x3x4x5xf32>) -> tensor<2x3x1x1xf32>
  %y = tensor.collapse_shape %total [[0], [1, 2, 3]] : tensor<2x3x1x1xf32> into tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @nearest_resize(
func.func @nearest_resize(%x: tensor<1x4x5x3xf32>, %w: tensor<3x1x1x3xf32>) -> tensor<1x4x10x3xf32> {
  // CHECK-NOT: linalg.transpose
  // CHECK: "quantir.gather"{{.*}}first = 2 : i64, follows = array<i64: 0, 1, -1, 3>
  // CHECK-NOT: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<1x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<1x4x5x3xf32>
  %empty = tensor.empty() : tensor<1x3x4x5xf32>
  %nchw = linalg.transpose ins(%a : tensor<1x4x5x3xf32>) outs(%empty : tensor<1x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %columns = arith.constant dense<[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]> : tensor<10xi64>
  %wide = "quantir.gather"(%nchw, %columns) {follows = array<i64: 0, 1, 2, -1>, first = 3}
      : (tensor<1x3x4x5xf32>, tensor<10xi64>) -> tensor<1x3x4x10xf32>
  %empty2 = tensor.empty() : tensor<1x4x10x3xf32>
  %y = linalg.transpose ins(%wide : tensor<1x3x4x10xf32>) outs(%empty2 : tensor<1x4x10x3xf32>) permutation = [0, 2, 3, 1]
  return %y : tensor<1x4x10x3xf32>
}

// CHECK-LABEL: @patches_to_tokens(
func.func @patches_to_tokens(%x: tensor<2x4x5x3xf32>, %w: tensor<3x1x1x3xf32>) -> tensor<2x20x3xf32> {
  // CHECK-NOT: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<2x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<2x4x5x3xf32>
  %empty = tensor.empty() : tensor<2x3x4x5xf32>
  %nchw = linalg.transpose ins(%a : tensor<2x4x5x3xf32>) outs(%empty : tensor<2x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %flat = tensor.collapse_shape %nchw [[0], [1], [2, 3]] : tensor<2x3x4x5xf32> into tensor<2x3x20xf32>
  %empty1 = tensor.empty() : tensor<2x20x3xf32>
  %y = linalg.transpose ins(%flat : tensor<2x3x20xf32>) outs(%empty1 : tensor<2x20x3xf32>) permutation = [0, 2, 1]
  return %y : tensor<2x20x3xf32>
}

// CHECK-LABEL: @flatten_reorders_the_weight(
func.func @flatten_reorders_the_weight(%x: tensor<2x1x2x3xf32>, %w: tensor<2x1x1x3xf32>, %s: tensor<f32>, %z: tensor<i8>)
    -> tensor<2x1xi32> {
  // CHECK: arith.constant dense<{{\[\[}}1], [3], [2], [4]]>
  // CHECK-NOT: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<2x1x2x3xf32>, tensor<2x1x1x3xf32>) -> tensor<2x1x2x2xf32>
  %empty = tensor.empty() : tensor<2x2x1x2xf32>
  %nchw = linalg.transpose ins(%a : tensor<2x1x2x2xf32>) outs(%empty : tensor<2x2x1x2xf32>) permutation = [0, 3, 1, 2]
  %codes = "quantir.quantize"(%nchw, %s, %z) {scheme = #i8, block = array<i64: 0, 0, 0, 0>}
      : (tensor<2x2x1x2xf32>, tensor<f32>, tensor<i8>) -> tensor<2x2x1x2xi8>
  %flat = tensor.collapse_shape %codes [[0], [1, 2, 3]] : tensor<2x2x1x2xi8> into tensor<2x4xi8>
  %head = arith.constant dense<[[1], [2], [3], [4]]> : tensor<4x1xi8>
  %y = "quantir.int_matmul"(%flat, %head, %z, %z) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<2x4xi8>, tensor<4x1xi8>, tensor<i8>, tensor<i8>) -> tensor<2x1xi32>
  return %y : tensor<2x1xi32>
}

// CHECK-LABEL: @flatten_needs_the_model_layout(
func.func @flatten_needs_the_model_layout(%x: tensor<2x4x5x3xf32>, %w: tensor<3x1x1x3xf32>) -> tensor<2x60xf32> {
  // CHECK: linalg.transpose
  %a = "quantir.conv"(%x, %w) {window = {}, why = ""}
      : (tensor<2x4x5x3xf32>, tensor<3x1x1x3xf32>) -> tensor<2x4x5x3xf32>
  %empty = tensor.empty() : tensor<2x3x4x5xf32>
  %nchw = linalg.transpose ins(%a : tensor<2x4x5x3xf32>) outs(%empty : tensor<2x3x4x5xf32>) permutation = [0, 3, 1, 2]
  %y = tensor.collapse_shape %nchw [[0], [1, 2, 3]] : tensor<2x3x4x5xf32> into tensor<2x60xf32>
  return %y : tensor<2x60xf32>
}

// CHECK-LABEL: @single_channel(
func.func @single_channel(%x: tensor<?x1x4x5xf32>, %w: tensor<3x1x1x1xf32>) -> tensor<?x4x5x3xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x1x4x5xf32>
  // CHECK-NOT: linalg.transpose
  %empty = tensor.empty(%n) : tensor<?x4x5x1xf32>
  %nhwc = linalg.transpose ins(%x : tensor<?x1x4x5xf32>) outs(%empty : tensor<?x4x5x1xf32>) permutation = [0, 2, 3, 1]
  %y = "quantir.conv"(%nhwc, %w) {window = {}, why = ""}
      : (tensor<?x4x5x1xf32>, tensor<3x1x1x1xf32>) -> tensor<?x4x5x3xf32>
  return %y : tensor<?x4x5x3xf32>
}

// CHECK-LABEL: @transpose_without_a_convolution(
func.func @transpose_without_a_convolution(%x: tensor<2x3xf32>) -> tensor<3x2xf32> {
  // CHECK: linalg.transpose
  // CHECK: "quantir.elementwise"
  %empty = tensor.empty() : tensor<3x2xf32>
  %t = linalg.transpose ins(%x : tensor<2x3xf32>) outs(%empty : tensor<3x2xf32>) permutation = [1, 0]
  %bound = arith.constant dense<0.0> : tensor<f32>
  %y = "quantir.elementwise"(%t, %bound) {function = "maximum", unsigned = false}
      : (tensor<3x2xf32>, tensor<f32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}
