// RUN: quantir-opt %s --split-input-file --verify-diagnostics --lower-torch | FileCheck %s

// A quantir op between torch ops stays, and the casts around it go.
// CHECK-LABEL: @main(%arg0: tensor<4xf32>
// CHECK: %[[RELU:.+]] = linalg.generic
// CHECK: %[[Y:.+]] = "quantir.matmul"(%[[RELU]], %[[RELU]])
// CHECK-NEXT: return %[[Y]]
func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[],f32> {
  %relu = torch.aten.relu %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  %a = torch_c.to_builtin_tensor %relu : !torch.vtensor<[4],f32> -> tensor<4xf32>
  %y = "quantir.matmul"(%a, %a) {transpose_rhs = false, why = ""} : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  %result = torch_c.from_builtin_tensor %y : tensor<f32> -> !torch.vtensor<[],f32>
  return %result : !torch.vtensor<[],f32>
}

// -----

// CHECK-LABEL: @merge_dynamic_axes(
// CHECK-NEXT: %[[Y:.+]] = tensor.collapse_shape %arg0 {{\[\[}}0, 1], [2]]
// CHECK-NEXT: return %[[Y]]
func.func @merge_dynamic_axes(%x: !torch.vtensor<[?,?,4],f32>) -> !torch.vtensor<[?,4],f32> {
  %rest = torch.constant.int -1
  %four = torch.constant.int 4
  %sizes = torch.prim.ListConstruct %rest, %four : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.view %x, %sizes : !torch.vtensor<[?,?,4],f32>, !torch.list<int> -> !torch.vtensor<[?,4],f32>
  return %y : !torch.vtensor<[?,4],f32>
}

// -----

// CHECK-LABEL: @half_rounds_once(
// CHECK: arith.extf {{.*}} bf16 to f32
// CHECK: math.exp {{.*}} : f32
// CHECK: arith.truncf {{.*}} f32 to bf16
// CHECK: arith.negf
func.func @half_rounds_once(%x: !torch.vtensor<[4],bf16>) -> !torch.vtensor<[4],bf16> {
  %0 = torch.aten.exp %x : !torch.vtensor<[4],bf16> -> !torch.vtensor<[4],bf16>
  %1 = torch.aten.neg %0 : !torch.vtensor<[4],bf16> -> !torch.vtensor<[4],bf16>
  return %1 : !torch.vtensor<[4],bf16>
}

// -----

func.func @unsupported(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  // expected-error @below {{aten.special_zeta: `zeta` at model.py:12}}
  %y = torch.operator "torch.aten.special_zeta"(%x, %x)
      : (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> loc("zeta"("model.py":12:0))
  return %y : !torch.vtensor<[4],f32>
}

// -----

// An op of the graph is kept even if lowering gives it other operands, as merging these constants does.
// CHECK-LABEL: func @keeps_the_graphs_ops
// CHECK-COUNT-2: quantir.dequantize
func.func @keeps_the_graphs_ops(%x: tensor<4xi8>, %y: tensor<4xi8>) -> !torch.vtensor<[8],f32> {
  %s = arith.constant dense<0.5> : tensor<f32>
  %t = arith.constant dense<0.5> : tensor<f32>
  %z = arith.constant dense<0> : tensor<i8>
  %0 = "quantir.dequantize"(%x, %s, %z) {block = array<i64: 0>, scheme = {storage = "i8"}}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  %1 = "quantir.dequantize"(%y, %t, %z) {block = array<i64: 0>, scheme = {storage = "i8"}}
      : (tensor<4xi8>, tensor<f32>, tensor<i8>) -> tensor<4xf32>
  %2 = torch_c.from_builtin_tensor %0 : tensor<4xf32> -> !torch.vtensor<[4],f32>
  %3 = torch_c.from_builtin_tensor %1 : tensor<4xf32> -> !torch.vtensor<[4],f32>
  %list = torch.prim.ListConstruct %2, %3 : (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %4 = torch.aten.cat %list, %int0 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[8],f32>
  return %4 : !torch.vtensor<[8],f32>
}
