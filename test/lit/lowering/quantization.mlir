// RUN: quantir-opt %s --lower-quantir --canonicalize --mlir-print-local-scope | FileCheck %s

// A constant scale is inverted now, and stays an operand. A zero point of zero is left out.
// CHECK-LABEL: @constant_reciprocal(
// CHECK: %[[INVERSE:.+]] = arith.constant dense<4.000000e+00> : tensor<f32>
// CHECK: linalg.generic {{.*}} ins(%arg0, %[[INVERSE]] :
// CHECK-NOT: arith.divf
// CHECK: arith.mulf
// CHECK-NEXT: math.roundeven
// CHECK-NEXT: arith.cmpf ogt
// CHECK: arith.fptosi {{.*}} to i32
// CHECK-NEXT: arith.trunci {{.*}} to i8
func.func @constant_reciprocal(%x: tensor<?xf32>) -> tensor<?xi8> {
  %s = arith.constant dense<0.25> : tensor<f64>
  %z = arith.constant dense<0> : tensor<i8>
  %q = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "i8", scaling = "reciprocal"}, block = array<i64: 0>}
      : (tensor<?xf32>, tensor<f64>, tensor<i8>) -> tensor<?xi8>
  return %q : tensor<?xi8>
}

// A division stays a division, even by a constant.
// CHECK-LABEL: @divide(
// CHECK: arith.divf
// CHECK-NEXT: math.roundeven
// CHECK-NEXT: arith.uitofp
// CHECK-NEXT: arith.addf
func.func @divide(%x: tensor<4xf32>, %z: tensor<i8>) -> tensor<4xi8> {
  %s = arith.constant dense<0.1> : tensor<f32>
  %q = "quantir.quantize"(%x, %s, %z) {scheme = {storage = "u8"}, block = array<i64: 0>}
      : (tensor<4xf32>, tensor<f32>, tensor<i8>) -> tensor<4xi8>
  return %q : tensor<4xi8>
}

// CHECK-LABEL: @blocks(
// CHECK: affine_map<(d0, d1) -> (d0, d1 floordiv 32)>
// CHECK: arith.subi
// CHECK-NEXT: arith.sitofp
func.func @blocks(%q: tensor<4x70xi8>, %s: tensor<4x3xf32>, %z: tensor<i8>) -> tensor<4x70xf32> {
  %y = "quantir.dequantize"(%q, %s, %z) {scheme = {storage = "u4"}, block = array<i64: 1, 32>}
      : (tensor<4x70xi8>, tensor<4x3xf32>, tensor<i8>) -> tensor<4x70xf32>
  return %y : tensor<4x70xf32>
}

// The value and the mask come from one loop, and float8 needs no float8 type.
// CHECK-LABEL: @cachemask(
// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<4xf32>, tensor<4xi1>)
// CHECK-NOT: f8E4M3
// CHECK-NOT: linalg.generic
func.func @cachemask(%x: tensor<4xf32>, %s: tensor<f32>, %z: tensor<i8>) -> (tensor<4xf32>, tensor<4xi1>) {
  %y:2 = "quantir.fake_quantize_cachemask"(%x, %s, %z) {scheme = {storage = "e4m3fn"}, block = array<i64: 0>}
      : (tensor<4xf32>, tensor<f32>, tensor<i8>) -> (tensor<4xf32>, tensor<4xi1>)
  return %y#0, %y#1 : tensor<4xf32>, tensor<4xi1>
}
