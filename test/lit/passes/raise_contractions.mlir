// RUN: quantir-opt %s --raise-contractions | FileCheck %s

!x = !torch.vtensor<[?,4,8],f32>

// CHECK-LABEL: @linear(
func.func @linear(%x: !x, %w: !torch.vtensor<[8,8],f32>, %bias: !torch.vtensor<[8],f32>) -> !x {
  // CHECK: "quantir.matmul"({{.*}}transpose_rhs = true{{.*}} -> tensor<?x4x8xf32>
  // CHECK: function = "add"
  %y = torch.aten.linear %x, %w, %bias : !x, !torch.vtensor<[8,8],f32>, !torch.vtensor<[8],f32> -> !x
  return %y : !x
}

!half = !torch.vtensor<[8,8],bf16>

// CHECK-LABEL: @half_addmm_rounds_once(
func.func @half_addmm_rounds_once(%a: !half) -> !half {
  // CHECK: "quantir.matmul"({{.*}} -> tensor<8x8xf32>
  // CHECK: function = "multiply"
  // CHECK: function = "add"{{.*}} -> tensor<8x8xf32>
  // CHECK: "quantir.cast"
  %beta = torch.constant.int 1
  %alpha = torch.constant.float 0.5
  %y = torch.aten.addmm %a, %a, %a, %beta, %alpha : !half, !half, !half, !torch.int, !torch.float -> !half
  return %y : !half
}

// CHECK-LABEL: @vector(
func.func @vector(%x: !x, %v: !torch.vtensor<[8],f32>) -> !torch.vtensor<[?,4],f32> {
  // CHECK: "quantir.matmul"({{.*}} -> tensor<?x4xf32>
  %y = torch.aten.matmul %x, %v : !x, !torch.vtensor<[8],f32> -> !torch.vtensor<[?,4],f32>
  return %y : !torch.vtensor<[?,4],f32>
}

!integers = !torch.vtensor<[8,8],si32>

// CHECK-LABEL: @integers(
func.func @integers(%a: !integers) -> !integers {
  // CHECK: "quantir.int_matmul"({{.*}} -> tensor<8x8xi32>
  %y = torch.aten.mm %a, %a : !integers, !integers -> !integers
  return %y : !integers
}

!complex = !torch.vtensor<[8,8],complex<f32>>

// CHECK-LABEL: @complex(
func.func @complex(%a: !complex) -> !complex {
  // CHECK: torch.aten.mm
  %y = torch.aten.mm %a, %a : !complex, !complex -> !complex
  return %y : !complex
}

!list = !torch.list<int>
!w = !torch.vtensor<[4,3,2],f32>
!y = !torch.vtensor<[?,6,15],f32>

// CHECK-LABEL: @grouped_transposed_convolution(
func.func @grouped_transposed_convolution(%x: !x, %w: !w) -> !y {
  // CHECK: "quantir.conv"({{.*}}groups = 2 : i64, output_padding = array<i64: 1>, pad_high = array<i64: 1>
  // CHECK-SAME: strides = array<i64: 2>, transposed = true
  // CHECK-SAME: (tensor<?x8x4xf32>, tensor<6x2x2xf32>) -> tensor<?x15x6xf32>
  // CHECK: linalg.transpose {{.*}} permutation = [0, 2, 1]
  %none = torch.constant.none
  %true = torch.constant.bool true
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !list
  %twos = torch.prim.ListConstruct %two : (!torch.int) -> !list
  %y = torch.aten.convolution %x, %w, %none, %twos, %ones, %ones, %true, %ones, %two
      : !x, !w, !torch.none, !list, !list, !list, !torch.bool, !list, !torch.int -> !y
  return %y : !y
}

!even = !torch.vtensor<[4,4,2],f32>

// CHECK-LABEL: @same_padding(
func.func @same_padding(%x: !x, %w: !even) -> !x {
  // CHECK: "quantir.conv"({{.*}}window = {pad_high = array<i64: 1>}
  %none = torch.constant.none
  %same = torch.constant.str "same"
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !list
  %y = torch.aten.conv1d.padding %x, %w, %none, %ones, %same, %ones, %one
      : !x, !even, !torch.none, !list, !torch.str, !list, !torch.int -> !x
  return %y : !x
}

// CHECK-LABEL: @padding_chosen_at_run_time(
func.func @padding_chosen_at_run_time(%x: !x, %w: !even, %padding: !list) -> !x {
  // CHECK: torch.aten.conv1d
  %none = torch.constant.none
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !list
  %y = torch.aten.conv1d %x, %w, %none, %ones, %padding, %ones, %one
      : !x, !even, !torch.none, !list, !list, !list, !torch.int -> !x
  return %y : !x
}
