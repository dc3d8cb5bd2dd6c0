// RUN: quantir-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{must have shape [4, 8]}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x9xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{must hold int16}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "u16"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xi32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{the input is int32}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xi32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<8xf32>, %z: tensor<i8>) {
  // expected-error @+1 {{the scale has rank 1}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 1>}
      : (tensor<4x8xf32>, tensor<8xf32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<1x2xf32>, %z: tensor<i8>) {
  // expected-error @+1 {{the scale has 2 entries on axis 1, but the input [4, 8] needs 3}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 3>}
      : (tensor<4x8xf32>, tensor<1x2xf32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{for each of 2 axes}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{the range [-8, 8] does not fit in int4}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i4", quant_max = 8}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{is not a scheme}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8", colour = "red"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> tensor<4x8xi8>
  return
}

// -----

func.func @f(%x: tensor<4x8xi16>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{the input is int16}}
  %y = "quantir.dequantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xi16>, tensor<f32>, tensor<i8>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf16>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{must hold float16}}
  %y = "quantir.fake_quantize"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf16>, tensor<f32>, tensor<i8>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{must hold bool}}
  %y:2 = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> (tensor<4x8xf32>, tensor<4x8xi8>)
  return
}

// -----

func.func @f(%x: tensor<4x8xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{must have shape [4, 8]}}
  %y:2 = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = {storage = "i8"}, block = array<i64: 0, 0>}
      : (tensor<4x8xf32>, tensor<f32>, tensor<i8>) -> (tensor<4x8xf32>, tensor<8xi1>)
  return
}

// -----

func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{has 8 features, but the right operand expects 2}}
  %y = "quantir.matmul"(%a, %b) {transpose_rhs = true, why = ""}
      : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @f(%a: tensor<4x8xi8>, %b: tensor<8x2xi8>, %c: tensor<i8>, %d: tensor<i8>) {
  // expected-error @+1 {{the result is int16}}
  %y = "quantir.int_matmul"(%a, %b, %c, %d) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<4x8xi8>, tensor<8x2xi8>, tensor<i8>, tensor<i8>) -> tensor<4x2xi16>
  return
}

// -----

func.func @f(%a: tensor<4x8xi8>, %b: tensor<8x2xi8>, %c: tensor<4xi8>, %d: tensor<i8>) {
  // expected-error @+1 {{left zero point has shape [4]}}
  %y = "quantir.int_matmul"(%a, %b, %c, %d) {lhs_signed = true, rhs_signed = true, transpose_rhs = false}
      : (tensor<4x8xi8>, tensor<8x2xi8>, tensor<4xi8>, tensor<i8>) -> tensor<4x2xi32>
  return
}

// -----

func.func @f(%a: tensor<1x5x4xf32>, %b: tensor<6x3x4xf32>) {
  // expected-error @+1 {{has 4 channels, but the weight expects 8}}
  %y = "quantir.conv"(%a, %b) {window = {groups = 2}, why = ""}
      : (tensor<1x5x4xf32>, tensor<6x3x4xf32>) -> tensor<1x3x6xf32>
  return
}

// -----

func.func @f(%a: tensor<1x5x4xf32>, %b: tensor<6x3x4xf32>) {
  // expected-error @+1 {{must be positive}}
  %y = "quantir.conv"(%a, %b) {window = {strides = array<i64: 0>}, why = ""}
      : (tensor<1x5x4xf32>, tensor<6x3x4xf32>) -> tensor<1x3x6xf32>
  return
}

// -----

func.func @f(%a: tensor<1x5x4xi8>, %b: tensor<6x3x4xi8>, %c: tensor<4xi8>, %d: tensor<i8>) {
  // expected-error @+1 {{must have rank 0}}
  %y = "quantir.int_conv"(%a, %b, %c, %d) {input_signed = true, weight_signed = true, window = {}}
      : (tensor<1x5x4xi8>, tensor<6x3x4xi8>, tensor<4xi8>, tensor<i8>) -> tensor<1x3x6xi32>
  return
}

// -----

func.func @f(%a: tensor<4xi32>) {
  // expected-error @+1 {{the clamp [1.0, 0.0] is empty}}
  %y = "quantir.rescale"(%a) {low = 1.0 : f32, high = 0.0 : f32, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>}
      : (tensor<4xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @pool_window(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{its window needs an entry for each of 2 axes}}
  %y = "quantir.pool"(%x) {function = "maximum", kernel = array<i64: 2>, strides = array<i64: 1>, dilations = array<i64: 1>,
      pad_low = array<i64: 0>, pad_high = array<i64: 0>, unsigned = false} : (tensor<4x4xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @comparison_gives_booleans(%x: tensor<4xf32>) {
  // expected-error @+1 {{must hold bool}}
  %y = "quantir.elementwise"(%x, %x) {function = "less", unsigned = false} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @epsilon_is_a_float(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected base attribute 'builtin.float'}}
  %y = "quantir.rms_norm"(%x) {axes = array<i64: 0>, epsilon = "small", divides = false} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @a_table_only_dequantizes(%x: tensor<4xf32>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{a scheme with a table or an offset can only dequantize}}
  %y = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "u8", table = array<f32: -1.0, 1.0>}, block = array<i64: 0>}
      : (tensor<4xf32>, tensor<f32>, tensor<i8>) -> tensor<4xi8>
  return
}

// -----

func.func @table_of_three(%q: tensor<4xi8>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{a table needs unsigned codes, and 2, 4, 8 and so on up to 256 entries}}
  %y = "quantir.dequantize"(%q, %s, %z) {scheme = {storage = "u8", table = array<f32: -1.0, 0.0, 1.0>}, block = array<i64: 0>}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  return
}

// -----

func.func @an_offset_is_a_float(%q: tensor<4xi8>, %s: tensor<f32>, %z: tensor<i8>) {
  // expected-error @+1 {{the offset is int8}}
  %y = "quantir.dequantize"(%q, %s, %z) {scheme = {storage = "u8", offset = true}, block = array<i64: 0>}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  return
}
