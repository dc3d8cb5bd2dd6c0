// RUN: quantir-opt %s --raise-quantizers | FileCheck %s

!x = tensor<4x16xf32>
!n = tensor<f32>
!rows = tensor<4x1xf32>
!out = tensor<4x4xf32>

// CHECK-LABEL: @with_an_estimator(
func.func @with_an_estimator(%x: !x, %w: !x) -> !out {
  // CHECK-NOT: elementwise
  // CHECK: %[[CODES:.*]] = "quantir.quantize"(%arg0, {{.*}}storage = "i4"
  // CHECK-NEXT: %[[Y:.*]] = "quantir.dequantize"(%[[CODES]]
  // CHECK-NEXT: "quantir.matmul"(%[[Y]], %arg1)
  %scale = arith.constant dense<0.25> : !n
  %low = arith.constant dense<-8.0> : !n
  %high = arith.constant dense<7.0> : !n
  %scaled = "quantir.elementwise"(%x, %scale) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %rounded = "quantir.elementwise"(%scaled) {function = "round", unsigned = false} : (!x) -> !x
  %raised = "quantir.elementwise"(%rounded, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %codes = "quantir.elementwise"(%raised, %high) {function = "minimum", unsigned = false} : (!x, !n) -> !x
  %real = "quantir.elementwise"(%codes, %scale) {function = "multiply", unsigned = false} : (!x, !n) -> !x
  %error = "quantir.elementwise"(%real, %x) {function = "subtract", unsigned = false} : (!x, !x) -> !x
  %y = "quantir.elementwise"(%x, %error) {function = "add", unsigned = false} : (!x, !x) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// CHECK-LABEL: @zero_point_first_and_where(
func.func @zero_point_first_and_where(%x: !x, %w: !x) -> !out {
  // CHECK-NOT: select
  // CHECK: "quantir.quantize"(%arg0, {{.*}}scaling = "multiply", storage = "u4", zero_point_first = true
  // CHECK-NEXT: "quantir.dequantize"{{.*}}scaling = "multiply"
  %factor = arith.constant dense<4.0> : !n
  %zero = arith.constant dense<3.0> : !n
  %low = arith.constant dense<0.0> : !n
  %high = arith.constant dense<15.0> : !n
  %scaled = "quantir.elementwise"(%factor, %x) {function = "multiply", unsigned = false} : (!n, !x) -> !x
  %shifted = "quantir.elementwise"(%scaled, %zero) {function = "add", unsigned = false} : (!x, !n) -> !x
  %rounded = "quantir.elementwise"(%shifted) {function = "round", unsigned = false} : (!x) -> !x
  %above = "quantir.elementwise"(%rounded, %high) {function = "greater", unsigned = false} : (!x, !n) -> tensor<4x16xi1>
  %cut = "quantir.select"(%above, %high, %rounded) : (tensor<4x16xi1>, !n, !x) -> !x
  %codes = "quantir.elementwise"(%cut, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %centred = "quantir.elementwise"(%codes, %zero) {function = "subtract", unsigned = false} : (!x, !n) -> !x
  %y = "quantir.elementwise"(%centred, %factor) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// The scale bounds the codes, so no clamp is needed.
// CHECK-LABEL: @own_abs_max(
func.func @own_abs_max(%x: !x, %w: !x) -> !out {
  // CHECK: "quantir.quantize"(%arg0, {{.*}}block = array<i64: 1, 0>{{.*}}quant_min = -127
  %limit = arith.constant dense<127.0> : !n
  %sizes = "quantir.elementwise"(%x) {function = "abs", unsigned = false} : (!x) -> !x
  %peak = "quantir.reduce"(%sizes) {axes = array<i64: 1>, function = "maximum", unsigned = false} : (!x) -> !rows
  %step = "quantir.elementwise"(%peak, %limit) {function = "divide", unsigned = false} : (!rows, !n) -> !rows
  %scaled = "quantir.elementwise"(%x, %step) {function = "divide", unsigned = false} : (!x, !rows) -> !x
  %codes = "quantir.elementwise"(%scaled) {function = "round", unsigned = false} : (!x) -> !x
  %y = "quantir.elementwise"(%codes, %step) {function = "multiply", unsigned = false} : (!x, !rows) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// The op has no such rounding, so it only converts the result.
// CHECK-LABEL: @floor(
func.func @floor(%x: !x, %w: !x) -> !out {
  // CHECK: %[[WHOLE:.*]] = "quantir.elementwise"{{.*}}"minimum"
  // CHECK-NEXT: "quantir.quantize"(%[[WHOLE]]
  %scale = arith.constant dense<0.25> : !n
  %low = arith.constant dense<-8.0> : !n
  %high = arith.constant dense<7.0> : !n
  %scaled = "quantir.elementwise"(%x, %scale) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %rounded = "quantir.elementwise"(%scaled) {function = "floor", unsigned = false} : (!x) -> !x
  %raised = "quantir.elementwise"(%rounded, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %codes = "quantir.elementwise"(%raised, %high) {function = "minimum", unsigned = false} : (!x, !n) -> !x
  %y = "quantir.elementwise"(%codes, %scale) {function = "multiply", unsigned = false} : (!x, !n) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// CHECK-LABEL: @abs_max_of_another(
func.func @abs_max_of_another(%x: !x, %w: !x) -> !out {
  // CHECK-NOT: quantize"
  // CHECK: why = "the input is quantized by hand, but nothing is known to bound its codes
  %limit = arith.constant dense<127.0> : !n
  %sizes = "quantir.elementwise"(%w) {function = "abs", unsigned = false} : (!x) -> !x
  %peak = "quantir.reduce"(%sizes) {axes = array<i64: 1>, function = "maximum", unsigned = false} : (!x) -> !rows
  %step = "quantir.elementwise"(%peak, %limit) {function = "divide", unsigned = false} : (!rows, !n) -> !rows
  %scaled = "quantir.elementwise"(%x, %step) {function = "divide", unsigned = false} : (!x, !rows) -> !x
  %codes = "quantir.elementwise"(%scaled) {function = "round", unsigned = false} : (!x) -> !x
  %y = "quantir.elementwise"(%codes, %step) {function = "multiply", unsigned = false} : (!x, !rows) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// CHECK-LABEL: @bound_that_is_not_whole(
func.func @bound_that_is_not_whole(%x: !x, %w: !x) -> !out {
  // CHECK-NOT: quantize"
  // CHECK: return
  %scale = arith.constant dense<0.25> : !n
  %low = arith.constant dense<-2.5> : !n
  %high = arith.constant dense<7.0> : !n
  %scaled = "quantir.elementwise"(%x, %scale) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %rounded = "quantir.elementwise"(%scaled) {function = "round", unsigned = false} : (!x) -> !x
  %raised = "quantir.elementwise"(%rounded, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %codes = "quantir.elementwise"(%raised, %high) {function = "minimum", unsigned = false} : (!x, !n) -> !x
  %y = "quantir.elementwise"(%codes, %scale) {function = "multiply", unsigned = false} : (!x, !n) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// CHECK-LABEL: @not_rounded(
func.func @not_rounded(%x: !x, %w: !x) -> !out {
  // CHECK-NOT: quantize"
  // CHECK: why = ""
  %scale = arith.constant dense<0.25> : !n
  %low = arith.constant dense<-8.0> : !n
  %high = arith.constant dense<7.0> : !n
  %scaled = "quantir.elementwise"(%x, %scale) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %raised = "quantir.elementwise"(%scaled, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %codes = "quantir.elementwise"(%raised, %high) {function = "minimum", unsigned = false} : (!x, !n) -> !x
  %y = "quantir.elementwise"(%codes, %scale) {function = "multiply", unsigned = false} : (!x, !n) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}

// What is added and subtracted is not the quantizer's input.
// CHECK-LABEL: @not_an_estimator(
func.func @not_an_estimator(%x: !x, %w: !x) -> !out {
  // CHECK: "subtract"
  // CHECK: "add"
  %scale = arith.constant dense<0.25> : !n
  %low = arith.constant dense<-8.0> : !n
  %high = arith.constant dense<7.0> : !n
  %scaled = "quantir.elementwise"(%x, %scale) {function = "divide", unsigned = false} : (!x, !n) -> !x
  %rounded = "quantir.elementwise"(%scaled) {function = "round", unsigned = false} : (!x) -> !x
  %raised = "quantir.elementwise"(%rounded, %low) {function = "maximum", unsigned = false} : (!x, !n) -> !x
  %codes = "quantir.elementwise"(%raised, %high) {function = "minimum", unsigned = false} : (!x, !n) -> !x
  %real = "quantir.elementwise"(%codes, %scale) {function = "multiply", unsigned = false} : (!x, !n) -> !x
  %error = "quantir.elementwise"(%real, %w) {function = "subtract", unsigned = false} : (!x, !x) -> !x
  %y = "quantir.elementwise"(%w, %error) {function = "add", unsigned = false} : (!x, !x) -> !x
  %out = "quantir.matmul"(%y, %w) {transpose_rhs = true, why = ""} : (!x, !x) -> !out
  return %out : !out
}
