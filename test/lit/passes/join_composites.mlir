// RUN: quantir-opt %s --join-composites | FileCheck %s

!x = tensor<2x4x8xf32>
!scores = tensor<2x4x4xf32>
!rows = tensor<?x8xf32>
!column = tensor<?x1xf32>

// CHECK-LABEL: @scaled_and_masked(
func.func @scaled_and_masked(%q: !x, %k: !x, %v: !x, %mask: tensor<2x1x4xf32>) -> !x {
  // CHECK-NEXT: "quantir.attention"(%arg0, %arg1, %arg2, %arg3) {{.*}}divides = true{{.*}}scale = 3.000000e+00
  // CHECK-NEXT: return
  %three = arith.constant dense<3.0> : tensor<f32>
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %scaled = "quantir.elementwise"(%scores, %three) {function = "divide", unsigned = false}
      : (!scores, tensor<f32>) -> !scores
  %masked = "quantir.elementwise"(%mask, %scaled) {function = "add", unsigned = false}
      : (tensor<2x1x4xf32>, !scores) -> !scores
  %weights = "quantir.softmax"(%masked) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @masked_fill(
func.func @masked_fill(%q: !x, %k: !x, %v: !x, %padding: tensor<2x1x4xi1>) -> !x {
  // CHECK: %[[VISIBLE:.*]] = "quantir.elementwise"(%arg3) {function = "not"
  // CHECK: "quantir.attention"(%arg0, %arg1, %arg2, %[[VISIBLE]]) {{.*}}hidden = -1.000000e+04
  %low = arith.constant dense<-1.0e4> : tensor<f32>
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %masked = "quantir.select"(%padding, %low, %scores) : (tensor<2x1x4xi1>, tensor<f32>, !scores) -> !scores
  %weights = "quantir.softmax"(%masked) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @soft_cap(
func.func @soft_cap(%q: !x, %k: !x, %v: !x) -> !x {
  // CHECK-NEXT: "quantir.attention"(%arg0, %arg1, %arg2) {{.*}}softcap = 5.000000e+01
  %divisor = arith.constant dense<50.0> : tensor<f32>
  %cap = arith.constant dense<50.0> : tensor<f32>
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %shrunk = "quantir.elementwise"(%scores, %divisor) {function = "divide", unsigned = false}
      : (!scores, tensor<f32>) -> !scores
  %bounded = "quantir.elementwise"(%shrunk) {function = "tanh", unsigned = false} : (!scores) -> !scores
  %capped = "quantir.elementwise"(%bounded, %cap) {function = "multiply", unsigned = false}
      : (!scores, tensor<f32>) -> !scores
  %weights = "quantir.softmax"(%capped) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @cap_of_another_size(
func.func @cap_of_another_size(%q: !x, %k: !x, %v: !x) -> !x {
  // CHECK-NOT: quantir.attention
  %divisor = arith.constant dense<50.0> : tensor<f32>
  %cap = arith.constant dense<30.0> : tensor<f32>
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %shrunk = "quantir.elementwise"(%scores, %divisor) {function = "divide", unsigned = false}
      : (!scores, tensor<f32>) -> !scores
  %bounded = "quantir.elementwise"(%shrunk) {function = "tanh", unsigned = false} : (!scores) -> !scores
  %capped = "quantir.elementwise"(%bounded, %cap) {function = "multiply", unsigned = false}
      : (!scores, tensor<f32>) -> !scores
  %weights = "quantir.softmax"(%capped) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @weights_are_a_result(
func.func @weights_are_a_result(%q: !x, %k: !x, %v: !x) -> (!x, !scores) {
  // CHECK-NOT: quantir.attention
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %weights = "quantir.softmax"(%scores) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y, %weights : !x, !scores
}

// CHECK-LABEL: @quantized_keys(
func.func @quantized_keys(%q: !x, %k: !x, %v: !x) -> !x {
  // CHECK-NOT: quantir.attention
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = "the left operand is not quantized"}
      : (!x, !x) -> !scores
  %weights = "quantir.softmax"(%scores) {axes = array<i64: 2>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @softmax_over_queries(
func.func @softmax_over_queries(%q: !x, %k: !x, %v: !x) -> !x {
  // CHECK-NOT: quantir.attention
  %scores = "quantir.matmul"(%q, %k) {transpose_rhs = true, why = ""}
      : (!x, !x) -> !scores
  %weights = "quantir.softmax"(%scores) {axes = array<i64: 1>} : (!scores) -> !scores
  %y = "quantir.matmul"(%weights, %v) {transpose_rhs = false, why = ""}
      : (!scores, !x) -> !x
  return %y : !x
}

// CHECK-LABEL: @layer_norm(
func.func @layer_norm(%x: !rows) -> !rows {
  // CHECK-NEXT: "quantir.layer_norm"(%arg0) {axes = array<i64: 1>, divides = true, epsilon = 5.000000e-01
  // CHECK-NEXT: return
  %mean = "quantir.mean"(%x) {axes = array<i64: 1>} : (!rows) -> !column
  %centred = "quantir.elementwise"(%x, %mean) {function = "subtract", unsigned = false}
      : (!rows, !column) -> !rows
  %epsilon = arith.constant dense<0.5> : tensor<f32>
  %square = "quantir.elementwise"(%centred, %centred) {function = "multiply", unsigned = false}
      : (!rows, !rows) -> !rows
  %variance = "quantir.mean"(%square) {axes = array<i64: 1>} : (!rows) -> !column
  %shifted = "quantir.elementwise"(%variance, %epsilon) {function = "add", unsigned = false}
      : (!column, tensor<f32>) -> !column
  %deviation = "quantir.elementwise"(%shifted) {function = "sqrt", unsigned = false}
      : (!column) -> !column
  %y = "quantir.elementwise"(%centred, %deviation) {function = "divide", unsigned = false}
      : (!rows, !column) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @rms_norm(
func.func @rms_norm(%x: !rows) -> !rows {
  // CHECK-NEXT: "quantir.rms_norm"(%arg0)
  // CHECK-NEXT: return
  %epsilon = arith.constant dense<0.5> : tensor<f32>
  %square = "quantir.elementwise"(%x, %x) {function = "multiply", unsigned = false}
      : (!rows, !rows) -> !rows
  %variance = "quantir.mean"(%square) {axes = array<i64: 1>} : (!rows) -> !column
  %shifted = "quantir.elementwise"(%variance, %epsilon) {function = "add", unsigned = false}
      : (!column, tensor<f32>) -> !column
  %deviation = "quantir.elementwise"(%shifted) {function = "sqrt", unsigned = false}
      : (!column) -> !column
  %y = "quantir.elementwise"(%x, %deviation) {function = "divide", unsigned = false}
      : (!rows, !column) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @divides_another_tensor(
func.func @divides_another_tensor(%x: !rows) -> !rows {
  // CHECK-NOT: _norm"
  %mean = "quantir.mean"(%x) {axes = array<i64: 1>} : (!rows) -> !column
  %centred = "quantir.elementwise"(%x, %mean) {function = "subtract", unsigned = false}
      : (!rows, !column) -> !rows
  %epsilon = arith.constant dense<0.5> : tensor<f32>
  %square = "quantir.elementwise"(%centred, %centred) {function = "multiply", unsigned = false}
      : (!rows, !rows) -> !rows
  %variance = "quantir.mean"(%square) {axes = array<i64: 1>} : (!rows) -> !column
  %shifted = "quantir.elementwise"(%variance, %epsilon) {function = "add", unsigned = false}
      : (!column, tensor<f32>) -> !column
  %deviation = "quantir.elementwise"(%shifted) {function = "sqrt", unsigned = false}
      : (!column) -> !column
  %y = "quantir.elementwise"(%x, %deviation) {function = "divide", unsigned = false}
      : (!rows, !column) -> !rows
  return %y : !rows
}
