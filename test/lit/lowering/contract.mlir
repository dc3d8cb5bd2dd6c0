// RUN: quantir-opt %s --split-input-file --verify-diagnostics --check-contract

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}

// -----

func.func @main(%x: tensor<2xf32>) -> tensor<f32> {
  // expected-error @below {{quantir.matmul is left}}
  %y = "quantir.matmul"(%x, %x) {transpose_rhs = false, why = ""} : (tensor<2xf32>, tensor<2xf32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// expected-error @below {{may not take or return tensor<2xi4>}}
func.func @main(%x: tensor<2xi4>) {
  return
}

// -----

func.func @main(%x: tensor<2xf32>) {
  // expected-error @below {{arith.truncf makes tensor<2xf8E4M3FN>}}
  %y = arith.truncf %x : tensor<2xf32> to tensor<2xf8E4M3FN>
  return
}

// -----

func.func @main(%x: tensor<2xf32>) {
  // expected-error @below {{is marked as a contraction but is none}}
  %y = linalg.copy {quantir.contraction = {op = "matmul"}} ins(%x : tensor<2xf32>) outs(%x : tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

// expected-error @below {{must hold one function, @main}}
func.func @other() {
  return
}
