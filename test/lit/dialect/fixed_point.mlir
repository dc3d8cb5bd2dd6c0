// RUN: quantir-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4xi64>, %m: tensor<i32>) {
  // expected-error @+1 {{there is no rounding 'twice' of int64, int32, int32}}
  %q = "quantir.requantize"(%x, %m, %m) {rounding = "twice", zero_point = 0, low = -128, high = 127}
      : (tensor<4xi64>, tensor<i32>, tensor<i32>) -> tensor<4xi8>
  return
}

// -----

func.func @f(%x: tensor<4xi32>, %m: tensor<i32>) {
  // expected-error @+1 {{the clamp [-128, 255] is empty, or does not fit its result}}
  %q = "quantir.requantize"(%x, %m, %m) {rounding = "twice", zero_point = 0, low = -128, high = 255}
      : (tensor<4xi32>, tensor<i32>, tensor<i32>) -> tensor<4xi8>
  return
}
